"""`full` as a linear primitive. The fill that it lowers to takes bits, which have no transpose."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_metal_ops._src.core import compat
from jax_metal_ops._src.primitives.fill_primitive import fill

Shape = tuple[Any, ...]


def _kernel(value: Array, *, shape: Shape, byte: int, implementation: str | None) -> Array:
    weak_type = compat.typeof(value).weak_type
    return fill(
        "full", shape, value.dtype, [0, value], implementation, weak_type=weak_type, byte=byte
    )


def _abstract_eval(value: Any, *, shape: Shape, **_: Any) -> Any:
    spec = (None,) * (len(shape) - value.ndim) + compat.explicit_spec(value)
    return compat.retyped(value, spec, shape=shape)


def _jvp(tangent: Array, _: Array, *, shape: Shape, **__: Any) -> Array:
    return jnp.broadcast_to(tangent, shape)


def _transpose(cotangent: Any, value: Any, *, shape: Shape, **_: Any) -> Sequence[Array]:
    broadcast = functools.partial(jnp.broadcast_to, shape=shape)
    cotangent = ad.instantiate_zeros(cotangent)
    return jax.linear_transpose(broadcast, compat.type_to_transpose(value, cotangent))(cotangent)


def _batch(
    values: Sequence[Array], dims: Sequence[int], *, shape: Shape, **params: Any
) -> tuple[Array, int]:
    value = jnp.moveaxis(values[0], dims[0], 0)
    value = jnp.expand_dims(value, range(1, len(shape) + 2 - value.ndim))
    return full_p.bind(value, shape=(value.shape[0], *shape), **params), 0


full_p = Primitive("jax_metal_ops_full")
compat.register_for_shard_map(full_p)
full_p.def_impl(_kernel)
full_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(full_p, mlir.lower_fun(_kernel, multiple_results=False))
ad.defjvp(full_p, _jvp)
ad.primitive_transposes[full_p] = _transpose
batching.primitive_batchers[full_p] = _batch
