"""logsumexp, and the statistics that softmax and the loss normalise by."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.core import late, origins, shards, sums
from jax_metal_ops._src.core.derivatives import identity_primitive
from jax_metal_ops._src.core.numerics import keep, nan_unless
from jax_metal_ops._src.core.rounding import less_peak, widened
from jax_metal_ops._src.ops.reduce import one_pass
from jax_metal_ops._src.ops.reduce.accumulations import SUM
from jax_metal_ops._src.ops.reduce.extrema import MAX, best_across
from jax_metal_ops._src.ops.reduce.family import Lines, Plain, Reduction, terms
from jax_metal_ops._src.ops.reduce.moments import mean_across, plain_mean

_SHRINK = 2.0**-40  # keeps a sum of gaps from overflowing


def statistics_across(statistics: Array, names: shards.Names) -> tuple[Array, Array]:
    """The peak and sum of exponentials of whole lines. The sum is NaN if the peak is NaN or inf."""
    own_peak, own_total = statistics[..., 0], statistics[..., 1]
    peak = best_across(own_peak, names)
    return peak, lax.psum(keep(own_peak != -np.inf, own_total * jnp.exp(own_peak - peak)), names)


def _shift(peak: Array) -> Array:
    return jnp.clip(peak, jnp.finfo(peak.dtype).min, jnp.finfo(peak.dtype).max)


def _powers(lines: Lines, x: Array, shift: Array) -> Array:
    """`shift` keeps its dimensions."""
    return keep(lines.mask, jnp.exp(keep(lines.mask, less_peak(x, shift))))


def _peak(lines: Lines, x: Array) -> Array:
    """It may miss a NaN, which the powers will not."""
    return jnp.max(x, lines.axes, keepdims=True, initial=-np.inf, where=lines.mask)


def _is_plain(platform: str | None, ctx: Any, statistics: Any) -> bool:
    return origins.is_joined(ctx, statistics)


def shift_for(lines: Lines, statistics: Array) -> Array:
    """What to measure each line's exponentials from. Where XLA found the statistics, this repeats
    its steps, so that it sees that it has the exponentials too."""
    again = lax.squeeze(_peak(lines, widened(lax.stop_gradient(lines.x))), lines.axes)
    peak = statistics[..., 0]
    is_plain = late.ask(_is_plain, statistics)
    return _shift(jnp.where(is_plain, again, lax.stop_gradient(peak)))


def _with_finite_gradient_at_zero(weights: Array) -> Array:
    """Where a weight is zero and its gradient overflows, that gradient becomes 0. Such a weight is
    usually a product with a mask, whose zero would turn an infinite gradient into NaN."""
    if not dtypes.is_inexact(weights.dtype):
        return weights
    return jnp.where(weights == 0, _finite_gradient_p.bind(weights), weights)


def _finite_part(cotangent: Any, _: Any) -> list[Array]:
    cotangent = ad.instantiate_zeros(cotangent)
    return [keep(jnp.isfinite(cotangent), cotangent)]


_finite_gradient_p = identity_primitive("jax_metal_ops_finite_gradient", _finite_part)


class LogSumExp(Reduction):
    def broadcast(self, a: Array, b: Array | None) -> Array:
        return a if b is None else jnp.broadcast_arrays(a, b)[0]

    def compose(self, lines: Lines, b: Array | None, *, return_sign: bool) -> Any:
        x, mask = lines.x, lines.mask
        dtype = dtypes.inexact(np.dtype(x.dtype if b is None else jnp.result_type(x, b)))
        if b is None and not return_sign and dtypes.is_float(dtype):
            return lines.reduce(self, dtype)

        work = dtypes.arithmetic(dtype)
        x = keep(mask, widened(x).astype(work))
        weights = jnp.ones((), work) if b is None else _with_finite_gradient_at_zero(b).astype(work)
        real = lax.stop_gradient(x.real)
        peak = lines.of(keep(weights != 0, real, -np.inf)).kept().reduce(MAX, real.dtype)
        shift = keep(jnp.isfinite(peak), peak).astype(work)
        # A term with no weight still gives that weight a gradient, unless its power would overflow.
        is_in_range = real - peak < math.floor(math.log(jnp.finfo(real.dtype).max))
        x = keep((weights != 0) | (jnp.isfinite(peak) & is_in_range), x, -np.inf)
        powers = keep(mask, _powers(lines, x, shift) * weights)
        summed = lines.of(powers).reduce(SUM, work)
        shift = shift if lines.keepdims else lax.squeeze(shift, lines.axes)
        if return_sign:
            magnitude = jnp.log(abs(summed)) + shift.real
            return magnitude.astype(jnp.finfo(dtype).dtype), jnp.sign(summed).astype(dtype)
        return (jnp.log(summed) + shift).astype(dtype)

    def plain(self, lines: Lines) -> list[Array]:
        x = terms(widened(lines.x), lines.dtypes[0])
        shift = _shift(_peak(lines, x))
        return [jnp.log(sums.total(_powers(lines, x, shift), lines.axes, keepdims=True)) + shift]

    def plain_on_cuda(self, lines: Lines) -> Plain | None:
        def live(lines: Lines) -> Array:
            return keep(lines.mask, terms(widened(lines.x), lines.dtypes[0]), -np.inf)

        def unrolled(lines: Lines) -> list[Array]:
            [axis], x = lines.axes, live(lines)
            shift = _shift(one_pass.unrolled(lax.max, x, axis))
            return [jnp.log(one_pass.unrolled(lax.add, jnp.exp(x - shift), axis)) + shift]

        def rescaled(lines: Lines) -> list[Array]:
            peak, total = one_pass.statistics(live(lines), lines.axes)
            return [peak + jnp.log(total)]

        if one_pass.suits_unrolling(lines.x.shape, lines.axes):
            return unrolled
        return rescaled if one_pass.suits_logsumexp(lines.x.shape, lines.axes) else None

    def merge(self, lines: Lines, shard: shards.Shard) -> list[Array]:
        part = lines.wide(self)
        statistics = jnp.stack([part, jnp.ones_like(part)], -1)
        peak, total = statistics_across(statistics, shard.across(lines.axes))
        return [peak + keep(jnp.isfinite(peak), jnp.log(total))]

    def derivative(self, lines: Lines, x_dot: Array) -> tuple[list[Array], Array]:
        statistics = lines.wide(STATISTICS)
        peak, shift = statistics[..., 0], shift_for(lines, statistics)
        total = keep(peak != np.inf, statistics[..., 1], np.inf)
        powers = _powers(lines, lines.x, jnp.expand_dims(shift, lines.axes))
        weighted = sums.total(powers * keep(lines.mask, x_dot).astype(powers.dtype), lines.axes)
        return [shift + jnp.log(total)], weighted / total


class Statistics(Reduction):
    """Each line's peak and its sum of exponentials, and perhaps its mean gap below the peak.

    Subtracting the peak only guards against overflow, so derivatives treat it as a constant.
    """

    costs_like = "logsumexp"
    derivative = Reduction.derivative_of_plain

    def portable_results(self, lines: Lines) -> list[Array]:
        x = widened(lines.x)
        largest = _peak(lines, lax.stop_gradient(x))
        # XLA fuses the sum with its readers only if all of them take it in one shape.
        total = sums.total(_powers(lines, x, _shift(largest)), lines.axes)
        peak = nan_unless(total == total, lax.squeeze(largest, lines.axes))
        columns = [peak, nan_unless(peak != np.inf, total)]
        if self.values[0] > len(columns):
            gap = plain_mean(lines.kept(), largest * _SHRINK - x * _SHRINK) / _SHRINK
            columns.append(lax.squeeze(gap, lines.axes))
        return [jnp.stack(columns, -1)]

    def merge(self, lines: Lines, shard: shards.Shard) -> list[Array]:
        names, part = shard.across(lines.axes), lines.wide(self)
        columns = [*statistics_across(part, names)]
        if self.values[0] > len(columns):
            gaps = keep(part[..., 0] != -np.inf, part[..., 2]) + (columns[0] - part[..., 0])
            columns.append(mean_across(gaps, lines.live_count(part.dtype), names))
        return [jnp.stack(columns, -1)]


LOGSUMEXP = LogSumExp("logsumexp", costs_like="logsumexp")
STATISTICS = Statistics("softmax_statistics", values=(2,))
STATISTICS_WITH_GAP = Statistics("softmax_statistics_with_gap", values=(3,))
