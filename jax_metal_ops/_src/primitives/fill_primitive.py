"""The primitive that writes each element as a function of its index."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching

from jax_metal_ops._src import fields
from jax_metal_ops._src.core import compat
from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.primitive import Rules, bind, define
from jax_metal_ops._src.core.shards import Shard
from jax_metal_ops._src.lowering import portable_fill
from jax_metal_ops._src.sides import Sides


def _abstract_eval(
    first: Any, *_: Any, shape: tuple[Any, ...], dtype: np.dtype, weak_type: bool, **__: Any
) -> list[Any]:
    """It is sharded as the array that it reads, or else as its settings are."""
    spec = compat.explicit_spec(first)
    return [compat.retyped(first, spec, shape=shape, dtype=dtype, weak_type=weak_type)]


def _attributes(*, byte: int, **_: Any) -> dict[str, Any]:
    return {"byte": np.int64(byte)}


def _batch(
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    axes: Axes,
    shape: tuple[Any, ...],
    sides: tuple[str, ...],
    **params: Any,
) -> tuple[list[Array], list[int]]:
    """The index does not count the new axis."""
    size = next(x.shape[d] for x, d in zip(operands, dims, strict=True) if d is not None)
    *data, settings = (
        x[None] if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims, strict=True)
    )
    shape = (size, *shape)
    data = [jnp.broadcast_to(x, shape) for x in data]
    axes = tuple(axis + 1 for axis in axes)
    return bind(fill_p, data, Sides(settings=settings), axes=axes, shape=shape, **params), [0]


def _on_shard(
    kernel: Callable[..., list[Array]], shard: Shard, *operands: Any, axes: Axes, **_: Any
) -> list[Array]:
    """From the last split axis on, a shard's indices run on without a gap. Each such run gets its
    own `first`."""
    *data, sides = operands
    split = [axis for axis in axes if shard.names[axis]]
    if not split:
        return kernel(data, sides, shape=shard.shape)
    first = sides.settings[..., :1], sides.settings[..., 1:2]
    for axis in range(axes[0], split[-1] + 1):
        stride = math.prod(shard.whole[axis + 1 :])
        first = fields.add(first, fields.times(shard.number(axis), shard.shape[axis] * stride))
        if axis < split[-1]:
            places = [size if i == axis else 1 for i, size in enumerate(shard.shape)]
            first = fields.add(
                first, fields.times(lax.broadcasted_iota(np.uint32, places, axis), stride)
            )
    rest = sides.settings[..., 2:]
    parts = [jnp.broadcast_to(x, (*first[0].shape[:-1], x.shape[-1])) for x in (*first, rest)]
    settings = Sides(settings=jnp.concatenate(parts, -1))
    return kernel(data, settings, shape=shard.shape, axes=tuple(range(split[-1], len(shard.shape))))


def _sparsify(
    x: Any, settings: Array, *, op: str, sides: tuple[str, ...], **params: Any
) -> list[Any]:
    """The one fill that is linear in an array, and its own transpose. The others that can be
    differentiated go through `differentiated_as`."""
    if op != "sparsify":
        raise NotImplementedError(f"{op} has no transpose; use jax.vjp")
    return bind(fill_p, [ad.instantiate_zeros(x)], Sides(settings=settings), op=op, **params)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return fill_p.bind(*primals, **params), _sparsify(tangents[0], primals[-1], **params)


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    return [*_sparsify(cotangents[0], operands[-1], **params), None]


fill_p = define(
    "jax_metal_ops_fill",
    _abstract_eval,
    Rules(portable_fill.fill, _attributes, _on_shard, reduces=False),
)
batching.primitive_batchers[fill_p] = _batch
ad.primitive_jvps[fill_p] = _jvp
ad.primitive_transposes[fill_p] = _transpose


def fill(
    op: str,
    shape: tuple[Any, ...],
    dtype: np.dtype,
    op_fields: Sequence[fields.Field],
    implementation: str | None,
    *,
    x: Array | None = None,
    counted_from: int = 0,
    weak_type: bool = False,
    byte: int = -1,
) -> Array:
    """Runs one of the fills in docs/ffi.md. Its fields broadcast to `shape`.

    The index counts the axes from `counted_from` on. `x` is the array that the op reads, if any.
    """
    settings = lax.broadcast_to_rank(fields.pack(op_fields), len(shape) + 1)
    # The words need an axis along which nothing varies.
    padded = not shape or settings.shape[-2] != 1
    full_shape = (*shape, 1) if padded else shape
    [result] = bind(
        fill_p,
        [] if x is None else [x.reshape(full_shape)],
        Sides(settings=settings if padded else lax.squeeze(settings, [len(shape) - 1])),
        op=op,
        axes=tuple(range(counted_from, len(full_shape))),
        shape=full_shape,
        dtype=np.dtype(dtype),
        weak_type=weak_type,
        byte=byte,
        implementation=implementation,
    )
    return lax.squeeze(result, [len(shape)]) if padded else result


def differentiated_as(
    plain: Callable[..., Array], kernel: Callable[..., Array]
) -> Callable[..., Array]:
    """`kernel`, with the derivatives of `plain`. None would pass through the settings' words."""
    function = jax.custom_jvp(kernel)
    function.defjvp(
        lambda primals, tangents: (function(*primals), jax.jvp(plain, primals, tangents)[1])
    )
    return function


def is_elementwise(*operands: Array) -> bool:
    """Whether an operand varies along the last axis, which leaves a kernel nothing to vectorise."""
    return any(x.shape[-1:] not in ((), (1,)) for x in operands)
