"""Constants and fixed patterns: full, trig and sparsify."""

import functools
import operator
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src.core import arguments, dtypes, placement, transfers
from jax_metal_ops._src.core.implementations import (
    KERNEL_DTYPES,
    check_implementation,
    refuse_kernels,
)
from jax_metal_ops._src.lowering.portable_fill import SPARSITY_PERIOD
from jax_metal_ops._src.primitives.fill_primitive import fill, is_elementwise
from jax_metal_ops._src.primitives.full_primitive import full_p


def _repeated_byte(value: Any, dtype: np.dtype) -> int:
    """The byte that a plain number repeats in that dtype, or -1."""
    if not isinstance(value, int | float | np.generic) or not abs(complex(value)) < 2**63:
        return -1
    with np.errstate(all="ignore"):
        cast = np.array(value).astype(dtype)
    distinct = set(cast.tobytes())
    # Where the cast changes the value, JAX's and NumPy's may differ.
    return distinct.pop() if len(distinct) == 1 and cast.item() == value else -1


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any,
    device: Any,
    out_sharding: Any,
    implementation: str | None,
) -> Array:
    check_implementation(implementation)
    shape = arguments.static_shape(shape)
    fill_value = arguments.array("full", fill_value)
    value = jnp.full(np.shape(fill_value), fill_value, dtype)
    if value.dtype not in KERNEL_DTYPES["cpu"]:
        refuse_kernels(implementation, str(value.dtype))
        return placement.make(jnp.broadcast_to, (value,), (shape,), device, out_sharding)
    static = shape, _repeated_byte(fill_value, value.dtype), implementation
    return placement.make(_full, (value,), static, device, out_sharding)


def _full(value: Array, shape: tuple[Any, ...], byte: int, implementation: str | None) -> Array:
    plain = jnp.broadcast_to(value, shape)  # It also checks the value's shape.
    if implementation is None and is_elementwise(value):
        return plain
    return full_p.bind(value, shape=shape, byte=byte, implementation=implementation)


def trig(shape: Any, fn: str, absolute: bool, dtype: Any, implementation: str | None) -> Array:
    check_implementation(implementation)
    if fn not in ("cos", "sin"):
        raise ValueError(f"trig: fn must be 'cos' or 'sin'; got {fn!r}")
    dtype = arguments.static_dtype(dtype, float)
    if not dtypes.is_float(dtype):
        raise ValueError(f"trig: dtype must be a float dtype; got {dtype}")
    return _trig(arguments.static_shape(shape), fn == "sin", bool(absolute), dtype, implementation)


@functools.partial(jax.jit, static_argnums=range(5), inline=True)
def _trig(
    shape: tuple[Any, ...], sine: bool, absolute: bool, dtype: np.dtype, implementation: str | None
) -> Array:
    return fill("trig", shape, dtype, [0, sine, absolute], implementation)


@transfers.of_numbers_allowed
def sparsify(x: Any, start: Any, implementation: str | None) -> Array:
    check_implementation(implementation)
    if jax.export.is_symbolic_dim(start):
        start = jnp.asarray(start)
    elif not isinstance(start, Array):
        start = operator.index(start) % SPARSITY_PERIOD
    elif start.shape or not jnp.issubdtype(start.dtype, jnp.integer):
        raise TypeError(f"sparsify: start must be an integer; got {start.dtype}{list(start.shape)}")
    return _sparsify(arguments.array("sparsify", x), start, implementation)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _sparsify(x: Array, start: Array, implementation: str | None) -> Array:
    x, first = jnp.asarray(x), jnp.asarray(start % SPARSITY_PERIOD).astype(np.uint32)
    return fill("sparsify", x.shape, x.dtype, [first], implementation, x=x)
