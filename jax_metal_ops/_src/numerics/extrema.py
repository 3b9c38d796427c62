"""A max or a min over lines that never loses a NaN."""

import jax.numpy as jnp
from jax import Array

from jax_metal_ops._src import compat, dtypes, sharding
from jax_metal_ops._src.typing import Axes, Context, Value

from .arithmetic import masked
from .at_lowering import when_lowered
from .sums import fenced_sum


def _may_lose_nan(ctx: Context, _: Value) -> bool:
    """XLA's own max can lose a NaN between devices, and on the CPU in some versions of jax. An
    exported program may meet either case later."""
    if sharding.may_be_partitioned(ctx) or compat.is_exported(ctx):
        return True
    is_large = compat.operand_types(ctx)[0].size >= compat.LOSES_NAN_FROM
    return compat.platforms_of(ctx) == ("cpu",) and compat.LOSES_NAN.hold and is_large


def best(x: Array, mask: Array | None, axes: Axes, least: bool = False) -> Array:
    """Finds each line's max, or its min if `least`, in plain JAX. It keeps the reduced axes."""
    identity = dtypes.extreme(x.dtype, highest=least)
    x = masked(mask, x, identity)
    found = (jnp.min if least else jnp.max)(x, axes, keepdims=True, initial=identity)
    if not dtypes.is_float(x.dtype):
        return found
    # Of all the ways to find a NaN, XLA is fastest at a sum of squares.
    squares = fenced_sum(jnp.square(x.astype(dtypes.arithmetic(x.dtype))), axes, keepdims=True)
    has_nan = when_lowered(_may_lose_nan, x) & jnp.isnan(squares)
    return jnp.where(has_nan, squares.astype(x.dtype), found)


def finite(line_max: Array) -> Array:
    """Gives the value to subtract from a line, since inf - inf would be NaN."""
    return jnp.clip(line_max, jnp.finfo(line_max.dtype).min, jnp.finfo(line_max.dtype).max)
