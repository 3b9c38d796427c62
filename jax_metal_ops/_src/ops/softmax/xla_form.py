"""Softmax in plain JAX, which both it and its tangent maps use where no kernel runs."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes, numerics, sharding
from jax_metal_ops._src.numerics import fenced_sum, masked, minus_max, nan_unless, spread, widened
from jax_metal_ops._src.ops.reduce import STATISTICS, Lines, one_pass, statistics_across
from jax_metal_ops._src.primitives import LineParams
from jax_metal_ops._src.typing import Axes

from .operands import Arrays, live_entries


def softmax(x: Arrays, axes: Axes, log: bool = False, for_derivative: bool = False) -> Array:
    """Computes in f32 at least. For a derivative, it keeps masked entries out of every step."""
    live, scale = live_entries(x), x.scale
    hidden = functools.partial(masked, live if for_derivative else None)
    z = hidden(widened(x.input))
    if scale is not None:
        # As in the kernels, only an exact power of two is applied before the max is subtracted.
        mantissa = jnp.where(scale == 0, 1, 2 * abs(jnp.frexp(scale)[0]))
        z = z * (scale / mantissa).astype(z.dtype)
    z = masked(live, z, -np.inf)
    line_max = jnp.max(lax.stop_gradient(z), axes, keepdims=True, initial=-np.inf)
    if for_derivative and one_pass.is_fused_by_xla(z.shape, axes):
        # If XLA saw the forward pass's max here, it would fully fuse neither pass on a GPU.
        anew = -jnp.min(-lax.stop_gradient(z), axes, keepdims=True, initial=np.inf)
        line_max = jnp.where(numerics.when_lowered(numerics.is_on_cuda, z), anew, line_max)
    z = hidden(minus_max(z, line_max))
    if scale is not None:
        z = z * mantissa.astype(z.dtype)
    terms = hidden(jnp.exp(z))
    # Only a derivative turns this into a sum of products. Without one, it is the same sum of
    # exponentials as in JAX's own softmax, and a fence would halve its speed over short rows.
    total = (fenced_sum if for_derivative else jnp.sum)(terms, axes, keepdims=True)
    if log:
        return masked(live, z - spread(jnp.log(total), z), -np.inf)
    return masked(live, terms / spread(total, z))


def suits_early_max(x: Arrays, axes: Axes) -> bool:
    is_plain = x.input.dtype.itemsize == 2 and x.scale is None
    return is_plain and one_pass.fills_registers(x.input.shape, axes)


def with_early_max(x: Arrays, axes: Axes, log: bool = False) -> Array:
    """Computes the same as `softmax`, but finds the max before it widens the row. A GPU holds the
    row in registers while it finds the max, and in half precision that takes half as many."""
    live = live_entries(x)
    z = masked(live, x.input, -np.inf)
    line_max = widened(jnp.max(z, axes, keepdims=True))
    total = jnp.sum(jnp.exp(minus_max(z, line_max)), axes, keepdims=True)
    return _normalized(z, live, line_max, total, log)


def suits_two_passes(x: Arrays, axes: Axes) -> bool:
    is_plain = dtypes.is_float(x.input.dtype) and x.scale is None
    return is_plain and one_pass.suits_softmax(x.input.shape, axes)


def in_two_passes(x: Arrays, axes: Axes, log: bool = False) -> Array:
    """Computes the same as `softmax`, but reads the input twice where that reads it three times."""
    live = live_entries(x)
    z = masked(live, widened(x.input), -np.inf)
    line_max, total = one_pass.statistics(z, axes)
    return _normalized(z, live, line_max, nan_unless(jnp.isfinite(line_max), total), log)


def _normalized(z: Array, live: Array | None, line_max: Array, total: Array, log: bool) -> Array:
    z = minus_max(z, line_max)
    return masked(live, z - jnp.log(total), -np.inf) if log else masked(live, jnp.exp(z) / total)


def merged(shard: sharding.Shard, x: Arrays, params: LineParams, log: bool = False) -> Array:
    """Computes a shard of a softmax whose lines are split over devices. `x` comes from `within`.

    A kernel finds each shard's statistics, the devices merge them, and XLA does the rest.
    """
    z = x.input if x.scale is None else widened(x.input) * x.scale
    lines = Lines(z, x.mask, params.axes, params.implementation)
    statistics = lines.reduce(STATISTICS, dtypes.arithmetic(x.input.dtype))
    whole = statistics_across(statistics, shard.mesh_axes(params.axes))
    line_max, total = (jnp.expand_dims(v, params.axes) for v in whole)
    return _normalized(z, x.mask, line_max, total, log)
