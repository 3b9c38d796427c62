"""Softmax in plain JAX, which both it and its tangent maps use where no kernel runs."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes, numerics, sharding
from jax_metal_ops._src.numerics import fenced_sum, masked, minus_max, nan_unless, spread, widened
from jax_metal_ops._src.ops.reduce import STATISTICS, Lines, one_pass, statistics_across
from jax_metal_ops._src.primitives import LineParams
from jax_metal_ops._src.typing import Aval, Axes

from .operands import Modifiers


def softmax(
    x: Array, modifiers: Modifiers, axes: Axes, log: bool = False, for_derivative: bool = False
) -> Array:
    """Computes in f32 at least. For a derivative, it keeps masked entries out of every step."""
    live, scale = modifiers.live(x.shape), modifiers.scale
    hidden = functools.partial(masked, live if for_derivative else None)
    z = hidden(widened(x))
    if scale is not None:
        # As in the kernels, only an exact power of two is applied before the max is subtracted.
        mantissa = jnp.where(scale == 0, 1, 2 * abs(jnp.frexp(scale)[0]))
        z = z * (scale / mantissa).astype(z.dtype)
    z = masked(live, z, -np.inf)
    line_max = jnp.max(lax.stop_gradient(z), axes, keepdims=True, initial=-np.inf)
    if for_derivative and one_pass.is_fused_by_xla(x.shape, axes):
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


def suits_two_passes(x: Aval, scale: Aval | None, axes: Axes) -> bool:
    return dtypes.is_float(x.dtype) and scale is None and one_pass.suits_softmax(x.shape, axes)


def in_two_passes(x: Array, modifiers: Modifiers, axes: Axes, log: bool = False) -> Array:
    """Computes the same as `softmax`, which reads its input three times."""
    live = modifiers.live(x.shape)
    z = masked(live, widened(x), -np.inf)
    line_max, total = one_pass.statistics(z, axes)
    return _normalized(z, live, line_max, nan_unless(jnp.isfinite(line_max), total), log)


def _normalized(z: Array, live: Array | None, line_max: Array, total: Array, log: bool) -> Array:
    z = minus_max(z, line_max)
    return masked(live, z - jnp.log(total), -np.inf) if log else masked(live, jnp.exp(z) / total)


def merged(
    shard: sharding.Shard, x: Array, own: Modifiers, params: LineParams, log: bool = False
) -> Array:
    """Computes a shard of a softmax whose lines are split over devices.

    A kernel finds each shard's statistics, the devices merge them, and XLA does the rest.
    """
    axes, implementation = params.axes, params.implementation
    z = x if own.scale is None else widened(x) * own.scale
    statistics = Lines(z, own.mask, axes, implementation).reduce(
        STATISTICS, dtypes.arithmetic(x.dtype)
    )
    whole = statistics_across(statistics, shard.mesh_axes(axes))
    line_max, total = (jnp.expand_dims(v, axes) for v in whole)
    return _normalized(z, own.mask, line_max, total, log)
