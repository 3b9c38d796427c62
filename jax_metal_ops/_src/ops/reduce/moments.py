"""mean, var and std."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src import compat, dtypes
from jax_metal_ops._src.core import late, shards, sums
from jax_metal_ops._src.core.derivatives import identity_primitive
from jax_metal_ops._src.core.numerics import keep, nan_unless
from jax_metal_ops._src.core.rounding import less_peak, widened
from jax_metal_ops._src.ops.reduce import one_pass
from jax_metal_ops._src.ops.reduce.accumulations import SUM, as_float
from jax_metal_ops._src.ops.reduce.family import Lines, Plain, Reduction, terms

_SHRINK = 2.0**-32


def plain_mean(lines: Lines, x: Array) -> Array:
    """The lines keep their dimensions."""
    return sums.total(keep(lines.mask, x), lines.axes, keepdims=True) / lines.live_count(x.dtype)


def mean_across(means: Array, counts: Array, names: shards.Names) -> Array:
    return lax.psum(keep(counts > 0, means) * (counts / lax.psum(counts, names)), names)


class Mean(Reduction):
    def compose(self, lines: Lines, *, dtype: Any) -> Array:
        return self.in_dtype(lines, lines.dtype_from(jnp.mean, dtype=dtype))

    def in_dtype(self, lines: Lines, dtype: np.dtype) -> Array:
        if dtypes.is_inexact(dtype):
            return lines.of(as_float(lines.x, dtype)).reduce(self, dtype)
        return lax.div(*jnp.broadcast_arrays(SUM.unrounded(lines, dtype), lines.live_count(dtype)))

    def plain(self, lines: Lines) -> list[Array]:
        return [plain_mean(lines, terms(lines.x, lines.dtypes[0]))]

    def merge(self, lines: Lines, shard: shards.Shard) -> list[Array]:
        means = lines.wide(self)
        return [mean_across(means, lines.live_count(means.dtype), shard.across(lines.axes))]


def choose_correction(ddof: Any, correction: Any) -> tuple[float, Any]:
    """The correction as a number that the kernel can take, or else as an operand."""
    if correction is None:
        correction = ddof
    elif not isinstance(ddof, int) or ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return (float(correction), None) if isinstance(correction, numbers.Real) else (0, correction)


def _variance(
    lines: Lines, mean: Any, traced: Any, dtype: Any, correction: float, rounded: Any = None
) -> Array:
    """`traced` replaces the correction. Entries of the dtype `rounded` may give that dtype."""
    named = dtypes.inexact(lines.x.dtype) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    work = dtypes.arithmetic(named)
    x = as_float(lines.x, work)
    lines, fused = lines.of(x), mean is None and dtypes.is_float(work)
    # A negative correction gives even an empty line a variance, which the kernels do not.
    if fused and traced is None and correction >= 0:
        rounds = rounded is not None and x.dtype == rounded
        return lines._replace(correction=correction).reduce(VAR, rounded if rounds else work)
    if fused:
        count = lines.live_count(work)
        squares = jnp.where(count > 0, lines.reduce(VAR, work), 0) * count
    else:
        centre = MEAN.in_dtype(lines.kept(), work) if mean is None else mean
        deviations = lax.sub(*(lax.convert_element_type(v, work) for v in (x, centre)))
        deviations = keep(lines.mask, deviations)
        each = jnp.real(deviations * jnp.conj(deviations))
        squares = SUM.unrounded(lines.of(each), each.dtype)
    offset = correction if traced is None else traced
    divisor = lines.live_count(squares.dtype) - jnp.asarray(offset).astype(squares.dtype)
    result = lax.div(*jnp.broadcast_arrays(squares, divisor))
    return nan_unless(divisor > 0, result)


def _pivot(lines: Lines, x: Array) -> Array:
    """An entry of each line. The first is cheapest, but would break a GPU's one pass over rows."""
    largest = jnp.max(x, lines.axes, keepdims=True, initial=jnp.finfo(x.dtype).min)
    is_split = any(compat.explicit_spec(compat.typeof(x))[axis] for axis in lines.axes)
    if lines.mask is not None or is_split or lines.is_empty():
        return largest
    first = x[tuple(slice(1 if axis in lines.axes else None) for axis in range(x.ndim))]
    if not late.may_take_one_pass(x.shape, lines.axes):
        return first
    return jnp.where(late.ask(late.on_cuda, x), largest, first)


def _deviations(lines: Lines) -> Array:
    """Measured from an entry of its own line, the mean loses no digits far from zero."""
    x = terms(widened(lines.x), lines.dtypes[0])
    x = keep(lines.mask, x, jnp.finfo(x.dtype).min)
    x = keep(lines.mask, less_peak(x, _pivot(lines, lax.stop_gradient(x))))
    return keep(lines.mask, x - sums.spread(plain_mean(lines, x), x))


def _deviations_of_halves(lines: Lines) -> Array:
    """Good enough for a result of their dtype, in as few passes as JAX takes. The mean's last bits
    are dropped, so that equal entries give their own value. The scale keeps their sum finite."""
    x = widened(lines.x)
    mean = plain_mean(lines, x * _SHRINK) / _SHRINK
    return keep(lines.mask, x - lax.reduce_precision(mean, 8, jnp.finfo(lines.x.dtype).nmant + 11))


# The identity, for a term that would cancel but for rounding. The deviations add up to zero, so
# the tangent's mean only saves digits, and a gradient need not spend a pass on it.
_cancelling_p = identity_primitive("jax_metal_ops_cancelling", lambda _, x: [ad.Zero(x.aval)])


class Var(Reduction):
    def compose(self, lines: Lines, mean: Any, traced: Any, *, dtype: Any, fixed: float) -> Array:
        result_dtype = lines.dtype_from(jnp.var, dtype=dtype)
        return _variance(lines, mean, traced, dtype, fixed, result_dtype).astype(result_dtype)

    def plain(self, lines: Lines) -> list[Array]:
        is_half = lines.x.dtype == lines.dtypes[0] and lines.x.dtype.itemsize == 2
        x = _deviations_of_halves(lines) if is_half else _deviations(lines)
        divisor = lines.live_count(x.dtype) - lines.correction
        return [nan_unless(divisor > 0, sums.total(x * x, lines.axes, keepdims=True) / divisor)]

    def plain_on_cuda(self, lines: Lines) -> Plain | None:
        def plain(lines: Lines) -> list[Array]:
            [axis], x = lines.axes, terms(widened(lines.x), lines.dtypes[0])
            length = x.shape[axis]
            return [one_pass.variance(x, axis) * (length / (length - lines.correction))]

        suits = one_pass.suits_variance(lines.x.shape, lines.axes, lines.dtypes[0])
        if suits and lines.mask is None and lines.correction < lines.x.shape[lines.axes[0]]:
            return plain
        return None

    def derivative(self, lines: Lines, x_dot: Array) -> tuple[list[Array], Array]:
        x, x_dot = _deviations(lines.kept()), x_dot.astype(dtypes.arithmetic(lines.dtypes[0]))
        centred = keep(lines.mask, x_dot - _cancelling_p.bind(plain_mean(lines.kept(), x_dot)))
        divisor = lines.live_count(x.dtype) - lines.correction
        products = sums.total(x * centred, lines.axes)
        return lines.results(self, *lines.dtypes), keep(divisor > 0, 2 * products / divisor)

    def merge(self, lines: Lines, shard: shards.Shard) -> list[Array]:
        axes, names, means = lines.axes, shard.across(lines.axes), lines.wide(MEAN)
        counts = lines.live_count(means.dtype)
        count, mean = lax.psum(counts, names), mean_across(means, counts, names)
        x = keep(lines.mask, widened(lines.x).astype(mean.dtype) - jnp.expand_dims(mean, axes))
        # The deviations' own sum makes up for the rounding of the mean.
        drift, squares = lax.psum((x.sum(axes), (x * x).sum(axes)), names)
        squares = jnp.maximum(squares - drift * (drift / count), 0)
        return [keep(count > lines.correction, squares / (count - lines.correction), np.nan)]


def _std(lines: Lines, mean: Any, traced: Any, *, dtype: Any, fixed: float) -> Array:
    result_dtype = lines.dtype_from(jnp.std, dtype=dtype)
    return jnp.sqrt(_variance(lines, mean, traced, dtype, fixed)).astype(result_dtype)


MEAN = Mean("mean", is_linear=True, costs_like="sum")
VAR = Var("var", costs_like="var")
# It runs as var, and so has no rules of its own.
STD = Reduction("std", compose=_std)
