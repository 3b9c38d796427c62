"""Every op in plain JAX: the lowering for platforms and dtypes that have no kernel."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.dtypes import arithmetic, extreme, is_float
from jax_metal_ops._src.core.rounding import as_stored, less_peak, widened
from jax_metal_ops._src.sides import Sides, keep, nan_unless

# The reductions that give several values for each line, along one more axis.
STATISTICS = {"softmax_statistics": 2, "softmax_statistics_with_gap": 3}
_SHRINK = 2.0**-40  # keeps a sum of gaps from overflowing


def softmax(x: Array, sides: Sides, *, op: str, axes: Axes) -> list[Array]:
    live = sides.live(x.shape)
    z = keep(live, widened(x))
    if sides.scale is not None:
        # As in the kernels, only an exact power of two is applied before the peak is subtracted.
        mantissa = jnp.where(sides.scale == 0, 1, 2 * abs(jnp.frexp(sides.scale)[0]))
        z = z * (sides.scale / mantissa).astype(z.dtype)
    peak = jnp.max(lax.stop_gradient(z), axes, keepdims=True, initial=-np.inf, where=live)
    z = keep(live, less_peak(z, peak))
    if sides.scale is not None:
        z = z * mantissa.astype(z.dtype)
    terms = keep(live, jnp.exp(z))
    total = jnp.sum(terms, axes, keepdims=True)
    if op == "softmax":
        return [keep(live, terms / total).astype(x.dtype)]
    return [keep(live, z - jnp.log(total), -np.inf).astype(x.dtype)]


def softmax_tangent(x: Array, g: Array, sides: Sides, *, op: str, axes: Axes) -> list[Array]:
    """`x` is the softmax's result for "softmax_tangent", and else the logits."""
    if op != "softmax_tangent":
        [x] = softmax(widened(x), sides, op="softmax", axes=axes)
    return [tangent_at(x, g, sides, op, axes, lambda sums: sums)]


def tangent_at(
    p: Array, g: Array, sides: Sides, op: str, axes: Axes, merge: Callable[[Array], Array]
) -> Array:
    """`p` is the softmax's result. `merge` adds the sums from other devices' parts of a line."""
    live, dtype = sides.live(p.shape), g.dtype
    p, g = (keep(live, v).astype(arithmetic(dtype)) for v in (p, g))
    if op == "log_softmax_vjp":
        out = g - p * merge(jnp.sum(g, axes, keepdims=True))
    else:
        out = g - merge(jnp.sum(p * g, axes, keepdims=True))
    if op == "softmax_tangent":
        out = p * out
    if sides.scale is not None:
        out = out * sides.scale.astype(out.dtype)
    return keep(live, out).astype(dtype)


def count(x: Array, mask: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """The live entries in each line. It broadcasts against a result with kept dimensions."""
    repeats = math.prod(x.shape[axis] for axis in axes if mask is None or mask.shape[axis] == 1)
    # NumPy's cast wraps a count that an integer dtype cannot hold, as JAX's mean does.
    number = np.int64(repeats).astype(dtype) if isinstance(repeats, int) else repeats
    if mask is None:
        return jnp.asarray(number, dtype)
    return jnp.sum(mask, axes, dtype, keepdims=True) * jnp.asarray(number, dtype)


def _whole_bytes(x: Array) -> Array:
    """XLA's GPU backend fails to compile some reductions that read integers narrower than that."""
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits < 8:
        return lax.optimization_barrier(x.astype(np.int8))
    return x


def _mean(x: Array, mask: Array | None, axes: Axes) -> Array:
    return jnp.sum(keep(mask, x), axes, keepdims=True) / count(x, mask, axes, x.dtype)


def _var(x: Array, mask: Array | None, axes: Axes, correction: float) -> Array:
    # Measured from an entry of its own line, the mean loses no digits far from zero.
    lowest = jnp.finfo(x.dtype).min
    x = keep(mask, x, lowest)
    pivot = jnp.max(lax.stop_gradient(x), axes, keepdims=True, initial=lowest)
    x = keep(mask, less_peak(x, pivot))
    x = keep(mask, x - _mean(x, mask, axes))
    divisor = count(x, mask, axes, x.dtype) - correction
    return nan_unless(divisor > 0, jnp.sum(x * x, axes, keepdims=True) / divisor)


def logsumexp(x: Array, mask: Array | None, axes: Axes, near: Array) -> Array:
    """`near` is close to each line's largest entry. Dimensions are kept."""
    near = lax.stop_gradient(near)
    shift = jnp.where(jnp.isfinite(near), near, 0)
    terms = keep(mask, jnp.exp(keep(mask, as_stored(x, near + 1) - shift)))
    return jnp.log(jnp.sum(terms, axes, keepdims=True)) + shift


def best(x: Array, mask: Array | None, axes: Axes, least: bool) -> Array:
    identity = extreme(x.dtype, highest=least)
    x = keep(mask, x, identity)
    found = (jnp.min if least else jnp.max)(x, axes, keepdims=True, initial=identity)
    if not is_float(x.dtype):
        return found
    # XLA's own max can lose NaN on the CPU.
    return keep(~jnp.any(jnp.isnan(x), axes, keepdims=True), found, np.nan)


def _statistics(x: Array, mask: Array | None, axes: Axes, how_many: int) -> Array:
    peak = best(x, mask, axes, least=False)
    terms = keep(mask, jnp.exp(less_peak(x, jnp.maximum(peak, jnp.finfo(x.dtype).min))))
    gap = _mean(peak * _SHRINK - x * _SHRINK, mask, axes) / _SHRINK
    columns = [peak, jnp.sum(terms, axes, keepdims=True), gap]
    return jnp.stack([lax.squeeze(column, axes) for column in columns[:how_many]], -1)


def _position(x: Array, mask: Array | None, axes: Axes, least: bool, dtype: np.dtype) -> Array:
    x = _whole_bytes(x)
    if mask is None and len(axes) == 1:
        return jnp.expand_dims((lax.argmin if least else lax.argmax)(x, axes[0], dtype), axes)
    hits = keep(mask, (x == best(x, mask, axes, least)) | (x != x), False)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    positions = lax.iota(dtype, math.prod(shape)).reshape(shape)
    last = np.iinfo(dtype).max
    first = jnp.min(jnp.where(hits, positions, last), axes, keepdims=True, initial=last)
    return keep(jnp.any(hits, axes, keepdims=True), first, -1)


def _reduce(
    x: Array, mask: Array | None, op: str, axes: Axes, dtypes: Sequence[np.dtype], correction: float
) -> list[Array]:
    least = "min" in op
    if op in ("max", "min"):
        return [best(x, mask, axes, least)]
    if op in ("argmax", "argmin"):
        return [_position(x, mask, axes, least, dtypes[0])]
    if op in ("max_with_index", "min_with_index"):
        return [best(x, mask, axes, least), _position(x, mask, axes, least, dtypes[1])]
    if op in ("any", "all"):
        return [getattr(jnp, op)(x, axes, keepdims=True, where=mask)]
    if op in ("var", "logsumexp"):
        x = widened(x)  # their derivatives must agree with them
    x = _whole_bytes(x).astype(arithmetic(dtypes[0]))
    if op in ("sum", "prod"):
        return [getattr(jnp, op)(x, axes, x.dtype, keepdims=True, where=mask)]
    if op == "mean":
        return [_mean(x, mask, axes)]
    if op == "var":
        return [_var(x, mask, axes, correction)]
    peak = jnp.max(x, axes, keepdims=True, initial=-np.inf, where=mask)
    return [logsumexp(x, mask, axes, peak)]


def reduce(
    x: Array, sides: Sides, *, op: str, axes: Axes, dtypes: Sequence[np.dtype], correction: float
) -> list[Array]:
    if op in STATISTICS:
        return [_statistics(widened(x), sides.mask, axes, STATISTICS[op])]
    results = _reduce(x, sides.mask, op, axes, dtypes, correction)
    return [lax.squeeze(r, axes).astype(dtype) for r, dtype in zip(results, dtypes, strict=True)]
