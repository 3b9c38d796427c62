"""Small pieces of arithmetic in plain JAX, which treat special values as the kernels do."""

import jax.numpy as jnp

from jax_metal_ops._src.typing import Array, ArrayLike


def masked(live: Array | None, x: Array, fill: ArrayLike = 0) -> Array:
    """Replaces the entries of `x` that are not live with `fill`. None means that all are live."""
    return x if live is None else jnp.where(live, x, jnp.asarray(fill, x.dtype))


def nan_unless(valid: Array, x: Array) -> Array:
    """Gives NaN where `valid` is false. It uses no NaN constant, at which jax_debug_nans stops."""
    return masked(valid, x) - 0 / valid.astype(x.dtype)


def difference_over(a: Array, b: Array, divisor: Array) -> Array:
    """Computes `(a - b) / divisor`, even if the divisor is huge.

    XLA may multiply by the reciprocal, which would be subnormal, and the difference may overflow.
    """
    one = jnp.ones_like(divisor)
    shrink = jnp.where(abs(divisor) > 1e30, one / 8, one)
    return (a * shrink - b * shrink) / (divisor * shrink)
