"""Sampling in plain JAX. It sorts nothing."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.core.crossovers import LONGEST_PAIRED_ROW
from jax_metal_ops._src.core.numerics import difference_over, keep, nan_unless
from jax_metal_ops._src.core.placement import split_only
from jax_metal_ops._src.core.rounding import widened
from jax_metal_ops._src.dtypes import bits_of, unsigned
from jax_metal_ops._src.ops.reduce.extrema import best


class Filters(NamedTuple):
    """In the order in which they apply."""

    temperature: Any = 1.0
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None


def _by_bisection(x: Array, weights: Array, target: Array) -> Array:
    """The largest entry such that those at or above it weigh at least `target`, which is over 0."""
    width = 8 * x.dtype.itemsize
    sign = unsigned(x.dtype).type(1 << (width - 1))
    bits = bits_of(keep(x != 0, x))
    ordered = jnp.where(bits >= sign, ~bits, bits | sign)

    def try_bit(position: Array, found: Array) -> Array:
        trial = found | sign >> jnp.asarray(position, found.dtype)
        weight = jnp.sum(keep(ordered >= trial, weights), -1, weights.dtype, keepdims=True)
        return jnp.where(weight >= target, trial, found)

    found = lax.fori_loop(0, width, try_bit, jnp.zeros_like(jnp.max(ordered, -1, keepdims=True)))
    return jnp.where(found >= sign, found ^ sign, ~found).view(x.dtype)


def _by_pairs(x: Array, weights: Array, target: Array) -> Array:
    """The same, for short rows."""
    is_above = x[..., None, :] >= split_only(x, range(x.ndim - 1))[..., None]
    weight = jnp.sum(keep(is_above, weights[..., None, :]), -1, weights.dtype)
    return jnp.max(keep(weight >= target, x, -np.inf), -1, keepdims=True)


def draw(x: Array, noise: Array, filters: Filters, platform: str = "cpu") -> list[Array]:
    """The peaks and cutoffs, and the positions. The filters keep the last axis."""
    temperature, top_k, top_p, min_p = filters
    is_short = isinstance(x.shape[-1], int) and x.shape[-1] <= LONGEST_PAIRED_ROW[platform]
    search = _by_pairs if is_short else _by_bisection
    x = widened(x)
    last = x.ndim - 1
    peak = best(x, None, (last,))
    scores = keep(x != peak, difference_over(x, peak, temperature))
    valid = (peak > -np.inf) & (temperature >= 0) & (temperature < np.inf)

    cutoff = jnp.full_like(peak, jnp.finfo(x.dtype).min)
    if top_k is not None:
        live = (x > -np.inf).astype(top_k.dtype)
        cuts = (top_k > 0) & (top_k < jnp.sum(live, -1, live.dtype, keepdims=True))
        cutoff = jnp.where(cuts, search(x, live, top_k), cutoff)
    if top_p is not None:
        masses = keep(x >= cutoff, jnp.exp(scores))
        # The peak's own mass is 1, so a smaller target would change nothing.
        target = jnp.maximum(top_p * jnp.sum(masses, -1, keepdims=True), 0.5)
        cutoff = jnp.where(top_p < 1, jnp.maximum(cutoff, search(x, masses, target)), cutoff)
        valid = valid & (top_p == top_p)
    if min_p is not None:
        is_likely = scores >= jnp.log(jnp.clip(min_p, jnp.finfo(x.dtype).tiny, 1))
        least = jnp.min(jnp.where(is_likely, x, peak), -1, keepdims=True)
        cutoff = jnp.where(min_p > 0, jnp.maximum(cutoff, least), cutoff)
        valid = valid & (min_p == min_p)
    cutoff = nan_unless(valid, jnp.where(temperature == 0, peak, cutoff))

    noisy = scores + keep(temperature != 0, noise.astype(x.dtype))
    position = lax.argmax(keep(x >= cutoff, noisy, -np.inf), last, np.int32)
    return [jnp.concatenate([peak, cutoff], -1), keep(valid[..., 0], position, -1)]
