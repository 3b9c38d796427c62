"""Reductions of lines that are split over devices: a kernel on each part, then a merge.

Devices exchange a few numbers for each line.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import fields
from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.dtypes import arithmetic, is_float
from jax_metal_ops._src.core.rounding import widened
from jax_metal_ops._src.core.shards import Names, Shard
from jax_metal_ops._src.lowering import portable
from jax_metal_ops._src.sides import Sides, keep


def _best(values: Array, names: Names, least: bool = False) -> Array:
    exchange = lax.pmin if least else lax.pmax
    if not is_float(values.dtype):
        return exchange(values, names)
    # XLA's own max can lose NaN.
    return keep(~lax.pmax(jnp.isnan(values), names), exchange(values, names), np.nan)


def _mean(means: Array, counts: Array, names: Names) -> Array:
    return lax.psum(keep(counts > 0, means) * (counts / lax.psum(counts, names)), names)


def merge_statistics(statistics: Array, names: Names) -> tuple[Array, Array]:
    """The peak and sum of exponentials of whole lines. The sum is NaN if the peak is NaN or inf."""
    own_peak, own_total = statistics[..., 0], statistics[..., 1]
    peak = _best(own_peak, names)
    return peak, lax.psum(keep(own_peak != -np.inf, own_total * jnp.exp(own_peak - peak)), names)


def _variance(
    x: Array, mask: Array | None, axes: Axes, mean: Array, count: Array, names: Names
) -> Array:
    """Times the count. The deviations' own sum makes up for the rounding of the mean."""
    deviations = keep(mask, widened(x).astype(mean.dtype) - jnp.expand_dims(mean, axes))
    drift, squares = lax.psum((deviations.sum(axes), (deviations * deviations).sum(axes)), names)
    return jnp.maximum(squares - drift * (drift / count), 0)


def _whole_position(position: Array, shard: Shard, axes: Axes) -> Array:
    """From C order within a shard's reduced axes, to that within the whole array's."""
    result, stride = jnp.zeros_like(position), 1
    for axis in reversed(axes):
        size = position.dtype.type(shard.shape[axis])
        position, place = jnp.divmod(position, size)
        place += shard.number(axis).astype(position.dtype) * size
        result += place * position.dtype.type(stride)
        stride *= shard.whole[axis]
    return result


def _with_index(
    values: Array, position: Array, shard: Shard, axes: Axes, least: bool
) -> list[Array]:
    names = shard.across(axes)
    best = _best(values, names, least)
    wins = (position >= 0) & ((values == best) | (values != values))
    # Unsigned, the -1 of a part that has no winner comes last.
    whole = _whole_position(fields.bits_of(position), shard, axes)
    return [best, lax.pmin(keep(wins, whole, ~whole.dtype.type(0)), names).view(position.dtype)]


def reduce(
    kernel: Callable[..., list[Array]],
    shard: Shard,
    x: Array,
    sides: Sides,
    *,
    op: str,
    axes: Axes,
    dtypes: Sequence[np.dtype],
    correction: float,
    **_: object,
) -> list[Array]:
    names, least = shard.across(axes), op == "all" or "min" in op
    own = functools.partial(kernel, [x], sides)
    if not names:
        return own()
    if op in ("max", "min", "any", "all"):
        return [_best(own()[0], names, least)]
    if op in ("max_with_index", "min_with_index"):
        values, position = own()
        return _with_index(values, position, shard, axes, least)
    if op in ("argmax", "argmin"):
        values, position = own(op=f"{op[3:]}_with_index", dtypes=(x.dtype, *dtypes))
        return _with_index(values, position, shard, axes, least)[1:]

    wide = arithmetic(dtypes[0])
    [part] = own(op="mean" if op == "var" else op, dtypes=(wide,))
    counts = portable.count(x, sides.mask, axes, wide)
    counts = counts if sides.mask is None else lax.squeeze(counts, axes)
    if op == "sum":
        result = lax.psum(part, names)
    elif op == "prod":
        result = jnp.prod(lax.all_gather(part, names), 0, wide)
    elif op == "mean":
        result = _mean(part, counts, names)
    elif op == "var":
        count = lax.psum(counts, names)
        squares = _variance(x, sides.mask, axes, _mean(part, counts, names), count, names)
        result = keep(count > correction, squares / (count - correction), np.nan)
    elif op == "logsumexp":
        peak, total = merge_statistics(jnp.stack([part, jnp.ones_like(part)], -1), names)
        result = peak + keep(jnp.isfinite(peak), jnp.log(total))
    else:
        columns = [*merge_statistics(part, names)]
        if op.endswith("gap"):
            gaps = keep(part[..., 0] != -np.inf, part[..., 2]) + (columns[0] - part[..., 0])
            columns.append(_mean(gaps, counts, names))
        result = jnp.stack(columns, -1)
    return [result.astype(dtypes[0])]
