"""The ops behind `mean`, `var` and `std`."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src import compat, dtypes, numerics, primitives, sharding
from jax_metal_ops._src.numerics import fenced_sum, masked, minus_max, nan_unless, spread, widened
from jax_metal_ops._src.typing import ArrayLike, Aval, DTypeLike

from . import crossovers, one_pass
from .accumulations import SUM, as_float
from .family import InXla, Lines, Operands, ReduceParams, Reduction, terms

_SHRINK = 2.0**-32


def mean_in_xla(lines: Lines, x: Array) -> Array:
    """Averages the live entries of `x`. The lines must be ones that keep their reduced axes."""
    return fenced_sum(masked(lines.mask, x), lines.axes, keepdims=True) / lines.live_count(x.dtype)


def mean_across(means: Array, counts: Array, names: sharding.MeshAxes) -> Array:
    return lax.psum(masked(counts > 0, means) * (counts / lax.psum(counts, names)), names)


class Mean(Reduction):
    def public_function(self, lines: Lines, *, dtype: DTypeLike | None) -> Array:
        return self.in_dtype(lines, lines.dtype_from(jnp.mean, dtype=dtype))

    def in_dtype(self, lines: Lines, dtype: np.dtype) -> Array:
        if dtypes.is_inexact(dtype):
            return lines.of(as_float(lines.x, dtype)).reduce(self, dtype)
        return lax.div(*jnp.broadcast_arrays(SUM.unrounded(lines, dtype), lines.live_count(dtype)))

    def in_xla(self, lines: Lines) -> list[Array]:
        return [mean_in_xla(lines, terms(lines.x, lines.dtypes[0]))]

    def merge(self, lines: Lines, shard: sharding.Shard) -> list[Array]:
        means = lines.wide(self)
        return [mean_across(means, lines.live_count(means.dtype), shard.mesh_axes(lines.axes))]


def choose_correction(
    ddof: ArrayLike, correction: ArrayLike | None
) -> tuple[float, ArrayLike | None]:
    """Gives the correction as a number that the kernel can take, or else as an operand."""
    if correction is None:
        correction = ddof
    elif not isinstance(ddof, int) or ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return (float(correction), None) if isinstance(correction, numbers.Real) else (0, correction)


def _variance(
    lines: Lines,
    mean: Array | None,
    traced: Array | None,
    dtype: DTypeLike | None,
    correction: float,
    rounded: np.dtype | None = None,
) -> Array:
    """Computes the variance in f32 at least, with `traced` as the correction if it is given.

    If the entries have the dtype `rounded`, the kernel may round its result to that dtype itself.
    """
    named = dtypes.inexact(lines.x.dtype) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    work = dtypes.arithmetic(named)
    x = as_float(lines.x, work)
    lines, fused = lines.of(x), mean is None and dtypes.is_float(work)
    # A negative correction gives even an empty line a variance, which the kernels do not.
    if fused and traced is None and correction >= 0:
        rounds = rounded is not None and x.dtype == rounded
        return lines._replace(correction=correction).reduce(VAR, x.dtype if rounds else work)
    if fused:
        count = lines.live_count(work)
        squares = jnp.where(count > 0, lines.reduce(VAR, work), 0) * count
    else:
        centre = MEAN.in_dtype(lines.kept(), work) if mean is None else mean
        deviations = lax.sub(*(lax.convert_element_type(v, work) for v in (x, centre)))
        deviations = masked(lines.mask, deviations)
        each = jnp.real(deviations * jnp.conj(deviations))
        squares = SUM.unrounded(lines.of(each), each.dtype)
    offset = correction if traced is None else traced
    divisor = lines.live_count(squares.dtype) - jnp.asarray(offset).astype(squares.dtype)
    result = lax.div(*jnp.broadcast_arrays(squares, divisor))
    return nan_unless(divisor > 0, result)


def _pivot(lines: Lines, x: Array) -> Array:
    """Picks an entry of each line to measure the others from.

    The first entry is the cheapest, but on a GPU it would keep XLA from fusing rows into one pass.
    """
    largest = jnp.max(x, lines.axes, keepdims=True, initial=jnp.finfo(x.dtype).min)
    is_split = any(compat.explicit_spec(compat.typeof(x))[axis] for axis in lines.axes)
    if lines.mask is not None or is_split or lines.is_empty():
        return largest
    first = x[tuple(slice(1 if axis in lines.axes else None) for axis in range(x.ndim))]
    if not one_pass.is_fused_by_xla(x.shape, lines.axes):
        return first
    return jnp.where(numerics.when_lowered(numerics.is_on_cuda, x), largest, first)


def _deviations(lines: Lines) -> Array:
    """Gives each entry less its line's mean. The mean is measured from an entry of the line, so it
    loses no digits if the line lies far from zero."""
    x = terms(widened(lines.x), lines.dtypes[0])
    x = masked(lines.mask, x, jnp.finfo(x.dtype).min)
    x = masked(lines.mask, minus_max(x, _pivot(lines, lax.stop_gradient(x))))
    return masked(lines.mask, x - spread(mean_in_xla(lines, x), x))


def _deviations_in_half_precision(lines: Lines) -> Array:
    """Gives deviations that suffice for an f16 or bf16 result, in as few passes as JAX takes.

    The mean's last bits are dropped, so that the mean of equal entries is exactly their value. The
    entries are scaled down first, to keep their sum finite.
    """
    x = widened(lines.x)
    mean = mean_in_xla(lines, x * _SHRINK) / _SHRINK
    return masked(
        lines.mask, x - lax.reduce_precision(mean, 8, jnp.finfo(lines.x.dtype).nmant + 11)
    )


# This marks a term that would cancel if there were no rounding, and drops it from the transpose.
# The deviations add up to zero, so subtracting the tangent's mean only saves digits. A gradient
# need not spend a pass on it.
_cancelling_p = primitives.identity_primitive("cancelling", lambda _, x: [ad.Zero(x.aval)])


class Var(Reduction):
    def public_function(
        self,
        lines: Lines,
        mean: Array | None,
        traced: Array | None,
        *,
        dtype: DTypeLike | None,
        fixed: float,
    ) -> Array:
        result_dtype = lines.dtype_from(jnp.var, dtype=dtype)
        return _variance(lines, mean, traced, dtype, fixed, result_dtype).astype(result_dtype)

    def in_xla(self, lines: Lines) -> list[Array]:
        is_half = lines.x.dtype == lines.dtypes[0] and lines.x.dtype.itemsize == 2
        x = _deviations_in_half_precision(lines) if is_half else _deviations(lines)
        divisor = lines.live_count(x.dtype) - lines.correction
        return [nan_unless(divisor > 0, fenced_sum(x * x, lines.axes, keepdims=True) / divisor)]

    def in_xla_on_cuda(self, x: Operands[Aval], params: ReduceParams) -> InXla | None:
        def in_one_pass(lines: Lines) -> list[Array]:
            [axis], x = lines.axes, terms(widened(lines.x), lines.dtypes[0])
            length = x.shape[axis]
            return [one_pass.variance(x, axis) * (length / (length - lines.correction))]

        suits = one_pass.suits_variance(x.input.shape, params.axes, params.dtypes[0])
        if suits and x.mask is None and params.correction < x.input.shape[params.axes[0]]:
            return in_one_pass
        return None

    def derivative(self, lines: Lines, x_dot: Array) -> tuple[list[Array], Array]:
        x, x_dot = _deviations(lines.kept()), x_dot.astype(dtypes.arithmetic(lines.dtypes[0]))
        centred = masked(lines.mask, x_dot - _cancelling_p.bind(mean_in_xla(lines.kept(), x_dot)))
        divisor = lines.live_count(x.dtype) - lines.correction
        products = fenced_sum(x * centred, lines.axes)
        return lines.results(self, *lines.dtypes), masked(divisor > 0, 2 * products / divisor)

    def merge(self, lines: Lines, shard: sharding.Shard) -> list[Array]:
        axes, names, means = lines.axes, shard.mesh_axes(lines.axes), lines.wide(MEAN)
        counts = lines.live_count(means.dtype)
        count, mean = lax.psum(counts, names), mean_across(means, counts, names)
        x = masked(lines.mask, widened(lines.x).astype(mean.dtype) - jnp.expand_dims(mean, axes))
        # The deviations' own sum makes up for the rounding of the mean.
        drift, squares = lax.psum((x.sum(axes), (x * x).sum(axes)), names)
        squares = jnp.maximum(squares - drift * (drift / count), 0)
        return [masked(count > lines.correction, squares / (count - lines.correction), np.nan)]


class Std(Reduction):
    """It runs as `var`, and so needs no rules of its own."""

    def public_function(
        self,
        lines: Lines,
        mean: Array | None,
        traced: Array | None,
        *,
        dtype: DTypeLike | None,
        fixed: float,
    ) -> Array:
        result_dtype = lines.dtype_from(jnp.std, dtype=dtype)
        return jnp.sqrt(_variance(lines, mean, traced, dtype, fixed)).astype(result_dtype)


MEAN = Mean("mean", crossovers.SUM, is_linear=True)
VAR = Var("var", crossovers.VAR)
STD = Std("std", crossovers.VAR)
