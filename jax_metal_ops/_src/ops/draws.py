"""Random draws with the bits of `jax.random`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import fields, keys
from jax_metal_ops._src.core import arguments, compat, dtypes, placement, transfers
from jax_metal_ops._src.core.implementations import (
    KERNEL_DTYPES,
    check_implementation,
    refuse_kernels,
)
from jax_metal_ops._src.core.rounding import widened
from jax_metal_ops._src.primitives.fill_primitive import differentiated_as, fill, is_elementwise

Shape = tuple[Any, ...]


def _check_broadcast(name: str, shape: Shape, *operands: Array) -> None:
    if not all(arguments.broadcasts_to(x.shape, shape) for x in operands):
        raise ValueError(
            f"{name} parameter shapes must be broadcast-compatible with shape argument; got "
            f"{' and '.join(str(x.shape) for x in operands)} for shape argument {shape}"
        )


def _with_own_key(function: Callable[..., Array]) -> Callable[..., Array]:
    """Takes a Threefry key's data. A derivative makes the same draw again, which is no reuse."""
    return lambda data, *rest: function(jax.random.wrap_key_data(data, impl="threefry2x32"), *rest)


def _draw(
    plain: Callable[..., Array],
    kernel: Callable[..., Array],
    key: Array,
    operands: tuple[Array, Array],
    dtype: np.dtype,
    implementation: str | None,
) -> Array:
    """Both functions take the key and the operands. `plain` calls `jax.random`."""
    if not keys.is_threefry(key):
        refuse_kernels(implementation, keys.OTHER_KEYS)
    elif dtype not in KERNEL_DTYPES["cpu"]:
        refuse_kernels(implementation, str(dtype))
    elif implementation is not None or not is_elementwise(*operands):
        if not dtypes.is_float(dtype):
            return kernel(key, *operands)
        keys.mark_used(key)
        draw = differentiated_as(_with_own_key(plain), _with_own_key(kernel))
        return draw(jax.random.key_data(key), *operands)
    return plain(key, *operands)


@transfers.of_numbers_allowed
def float_draw(
    op: str,
    key: Any,
    shape: Any,
    dtype: Any,
    a: Any,
    b: Any,
    integer_valued: bool,
    implementation: str | None,
    out_sharding: Any = None,
) -> Array:
    """`a` and `b` are the bounds for "uniform", and the mean and deviation for "normal"."""
    check_implementation(implementation)
    key, dtype = keys.typed(op, key), arguments.static_dtype(dtype, float)
    if not (dtypes.is_float(dtype) or (op == "normal" and dtypes.is_complex(dtype))):
        kinds = "float or complex" if op == "normal" else "float"
        raise ValueError(f"dtype argument to `{op}` must be a {kinds} dtype, got {dtype}")
    work = dtype if op == "uniform" else dtypes.arithmetic(dtype)
    a, b = (lax.convert_element_type(arguments.array(op, x), work) for x in (a, b))
    shape = arguments.static_shape(shape)
    static = op, shape, dtype, bool(integer_valued), implementation
    return placement.make(_float_draw, (key, a, b), static, out_sharding=out_sharding)


def _float_draw(
    key: Array,
    a: Array,
    b: Array,
    op: str,
    shape: Shape,
    dtype: np.dtype,
    whole: bool,
    implementation: str | None,
) -> Array:
    def plain(key: Array, a: Array, b: Array) -> Array:
        if op == "uniform":
            values = jax.random.uniform(key, shape, dtype, a, b)
        else:
            values = (jax.random.normal(key, shape, dtype).astype(b.dtype) * b + a).astype(dtype)
        return jnp.round(values) if whole else values

    def kernel(key: Array, a: Array, b: Array) -> Array:
        if op == "normal":
            own: list[fields.Field] = [a, b, whole, compat.has_accurate_erf_inv()]
        else:
            low, high = widened(a), widened(b)
            own = [low, widened((high - low).astype(dtype)), whole]
        return fill(op, shape, dtype, [0, keys.words(key), *own], implementation)

    _check_broadcast(op, shape, a, b)
    operands = lax.broadcast_to_rank(a, len(shape)), lax.broadcast_to_rank(b, len(shape))
    return _draw(plain, kernel, key, operands, dtype, implementation)


def _integers(value: Any) -> Array:
    x = jnp.asarray(arguments.array("randint", value))
    whole_bytes = jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits >= 8
    return x if whole_bytes else x.astype(int)


def _check_nibble_range(dtype: np.dtype, minval: Any, maxval: Any) -> None:
    info = jnp.iinfo(dtype)
    for bound in (minval, maxval):
        if not arguments.is_traced(bound):
            values = np.asarray(bound).astype(np.float64)
            if np.any((values < info.min) | (values > info.max + 1)):
                raise ValueError(
                    f"randint: the range [{minval}, {maxval}) does not fit {dtype}, "
                    f"which holds [{info.min}, {info.max + 1})"
                )


def randint(
    key: Any,
    shape: Any,
    minval: Any,
    maxval: Any,
    dtype: Any,
    implementation: str | None,
    out_sharding: Any = None,
) -> Array:
    check_implementation(implementation)
    key, dtype = keys.typed("randint", key), arguments.static_dtype(dtype, int)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"randint only accepts integer dtypes, got {dtype}")
    bounds = _integers(minval), _integers(maxval)
    if jnp.iinfo(dtype).bits < 8:
        _check_nibble_range(dtype, minval, maxval)
    static = arguments.static_shape(shape), dtype, implementation
    return placement.make(_randint, (key, *bounds), static, out_sharding=out_sharding)


def _saturate(x: Array, dtype: np.dtype) -> Array:
    own, other = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
    limits = np.array([max(own.min, other.min), min(own.max, other.max)], x.dtype)
    return jnp.clip(x, *limits).astype(dtype)


def _range_fields(minval: Array, maxval: Array, dtype: np.dtype) -> list[fields.Field]:
    """`least`, `span`, `multiplier` and `mask`, for a draw that is made in `dtype`."""
    info = jnp.iinfo(dtype)
    least, bound = _saturate(minval, dtype), _saturate(maxval, dtype)
    # A bound beyond the dtype lets its highest value be drawn. The span may then wrap to zero.
    beyond = maxval > np.array(min(info.max, jnp.iinfo(maxval.dtype).max), maxval.dtype)
    span = fields.bits_of(bound - least)
    span = jnp.where(bound > least, span + beyond.astype(span.dtype), 1)
    # 2^bits modulo the span, except that JAX lets this square wrap.
    root = np.array(2 ** (info.bits // 2), span.dtype) % jnp.maximum(span, 1)
    return [least, span, root * root % jnp.maximum(span, 1), 2**info.bits - 1]


def _randint(
    key: Array,
    minval: Array,
    maxval: Array,
    shape: Shape,
    dtype: np.dtype,
    implementation: str | None,
) -> Array:
    _check_broadcast("randint", shape, minval, maxval)
    info, drawn = jnp.iinfo(dtype), dtype
    if info.bits < (32 if compat.RANDINT_DRAWS_32_BITS else 8):
        drawn = np.dtype(np.int32)
        minval = jnp.clip(minval.astype(drawn), info.min, info.max)
        maxval = jnp.clip(maxval.astype(drawn), info.min, info.max + 1)
    op = "randint4" if info.bits == 4 else "randint"
    stored = dtype if info.bits >= 4 else np.dtype(np.int8)

    def plain(key: Array, minval: Array, maxval: Array) -> Array:
        return jax.random.randint(key, shape, minval, maxval, drawn)

    def kernel(key: Array, minval: Array, maxval: Array) -> Array:
        rank = len(shape)
        bounds = lax.broadcast_to_rank(minval, rank), lax.broadcast_to_rank(maxval, rank)
        settings = [0, *map(keys.words, jax.random.split(key)), *_range_fields(*bounds, drawn)]
        return fill(op, shape, stored, settings, implementation)

    return _draw(plain, kernel, key, (minval, maxval), drawn, implementation).astype(dtype)
