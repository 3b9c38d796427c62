"""Checks and normalises arguments, with JAX's errors."""

import math
import operator
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_metal_ops._src import compat, dtypes

Axis = int | Sequence[int] | None
Axes = tuple[int, ...]
Shape = tuple[Any, ...]  # a size may be symbolic

# Asking JAX about these would only slow an eager call down.
_PLAIN_DTYPES = {*map(np.dtype, "?bBhHiIef"), np.dtype(jnp.bfloat16)}


def _is_on_a_mesh(x: Array) -> bool:
    return isinstance(x.sharding, jax.sharding.NamedSharding)


def array(name: str, value: Any) -> Any:
    """Refuses lists, which jit would take for many arguments."""
    if is_traced(value) or (isinstance(value, Array) and _is_on_a_mesh(value)):
        return compat.without_partial_sums(value)
    if isinstance(value, get_args(ArrayLike)):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    raise TypeError(f"{name} requires ndarray or scalar arguments, got {type(value)}")


def optional_array(name: str, value: Any) -> Any:
    return None if value is None else array(name, value)


def real(value: Any) -> Any:
    """For one that becomes a float. jit would refuse a Python integer that int32 cannot hold."""
    return float(value) if type(value) is int else value


def logits(name: str, value: Any) -> Array:
    """Real numbers, as floats."""
    x = jnp.asarray(value)
    if x.dtype == np.bool_ or dtypes.is_complex(x.dtype):
        raise TypeError(f"{name} does not accept logits of dtype {x.dtype}")
    return x.astype(dtypes.inexact(x.dtype))


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_concrete_array(value: Any) -> bool:
    return isinstance(value, Array) and not is_traced(value)


def static_integer(name: str, value: Any) -> int:
    if is_traced(value):
        raise TypeError(f"{name} must be known statically")
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be one integer; got {value!r}") from None


def static_shape(shape: Any) -> tuple[Any, ...]:
    """`shape` in a form that jit can take as static."""
    sizes = (shape,) if type(shape) is int else shape
    if not isinstance(sizes, tuple) or not all(type(n) is int and n >= 0 for n in sizes):
        known = jax.tree.map(lambda n: np.asarray(n) if _is_concrete_array(n) else n, shape)
        sizes = jax.eval_shape(lambda: jnp.zeros(known, np.bool_)).shape
    # XLA aborts the process if a size in bytes overflows.
    if math.prod(n or 1 for n in sizes if isinstance(n, int)) >= 2**56:
        raise ValueError(f"an array of shape {sizes} is too large")
    return sizes


def static_dtype(dtype: Any, default: type) -> np.dtype:
    """As JAX reads `dtype=`, with its errors, and its warning if x64 is off."""
    if dtype is None:
        return jax.dtypes.canonicalize_dtype(default)
    if isinstance(dtype, np.dtype | type | str) and jnp.dtype(dtype) in _PLAIN_DTYPES:
        return jnp.dtype(dtype)
    return jax.eval_shape(lambda: jnp.zeros((), dtype)).dtype


def broadcasts_to(shape: tuple[Any, ...], target: tuple[Any, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def static_axis(axis: Axis) -> Axes | None:
    """`axis` in a form that jit can take as static."""

    def as_tuple(axis: Any) -> Axes | None:
        if axis is None:
            return None
        if any(isinstance(a, str) for a in (axis if isinstance(axis, tuple | list) else [axis])):
            raise NotImplementedError(f"Named reductions are not implemented; got axis={axis!r}")
        try:
            return (operator.index(axis),)
        except TypeError:
            if not np.iterable(axis):
                raise
            return tuple(map(operator.index, axis))

    return compat.concrete_or_error(as_tuple, axis, "The axis argument must be known statically.")


def resolve_axes(axis: Axes | None, ndim: int, out_of_range: type[Exception] = ValueError) -> Axes:
    """The axes, non-negative and ascending."""
    if axis is None:
        return tuple(range(ndim))
    for a in axis:
        if not -ndim <= a < ndim:
            raise out_of_range(f"axis {a} is out of bounds for array of dimension {ndim}")
    axes = sorted({a % ndim for a in axis})
    if len(axes) != len(axis):
        raise ValueError(f"duplicate value in 'axis': {axis}")
    return tuple(axes)


def with_mask(name: str, x: Array, where: Array | None) -> tuple[Array, Array | None]:
    """Gives `x` the common shape, and the mask its rank. The mask is not expanded."""
    if where is None:
        return x, None
    if where.dtype != np.bool_:
        raise ValueError(f"{name}: where must be None or a boolean array; got dtype {where.dtype}")
    try:
        shape = jnp.broadcast_shapes(x.shape, where.shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name}: Incompatible shapes for broadcasting: where has shape {where.shape}, "
            f"and the input {x.shape}"
        ) from None
    if x.shape != shape:
        x = jnp.broadcast_to(x, shape)
    return x, jax.lax.broadcast_to_rank(where, len(shape))


def refuse_out(name: str, out: object) -> None:
    if out is not None:
        raise NotImplementedError(f"The 'out' argument to {name} is not supported.")
