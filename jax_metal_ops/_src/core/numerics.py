"""Arithmetic in plain JAX that agrees with the kernels'.

XLA may compute an array again within each op that reads it, and skip its last rounding there. Those
values would not agree with what a kernel found from the stored ones.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.core.dtypes import is_float


def keep(live: Array | None, x: Array, otherwise: Any = 0) -> Array:
    """Replaces the dead entries."""
    return x if live is None else jnp.where(live, x, jnp.asarray(otherwise, x.dtype))


def nan_unless(valid: Array, x: Array) -> Array:
    """It makes a NaN only where it gives one. jax_debug_nans would stop at a constant."""
    return keep(valid, x) - 0 / valid.astype(x.dtype)


def widened(x: Array) -> Array:
    """A float in f32 at least. A plain cast would cancel the one that narrowed `x`."""
    if x.dtype.itemsize >= 4 or not is_float(x.dtype):
        return x
    return lax.reduce_precision(x.astype(np.float32), 8, jnp.finfo(x.dtype).nmant)


def as_stored(x: Array, bound: Array) -> Array:
    """`widened(x)`, for an `x` that `bound` does not fall short of.

    The step keeps a product that made `x` from fusing into a subtraction that follows. A minimum
    would too, but it halves the derivative at the bound, and XLA's can lose NaN.
    """
    x = widened(x)
    if not is_float(x.dtype):
        return x
    value, bound = lax.stop_gradient((x, bound))
    return x - jnp.where(value > bound, value - bound, 0)


def less_peak(x: Array, peak: Array) -> Array:
    return as_stored(x, peak) - peak


def difference_over(a: Array, b: Array, divisor: Array) -> Array:
    """`(a - b) / divisor`, even for a huge divisor.

    XLA may multiply by the reciprocal, which would be subnormal, and the difference may overflow.
    """
    one = jnp.ones_like(divisor)
    shrink = jnp.where(abs(divisor) > 1e30, one / 8, one)
    return (a * shrink - b * shrink) / (divisor * shrink)
