"""The ops behind `mean`, `var` and `std`."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src import compat, dtypes, numerics, primitives, sharding
from jax_metal_ops._src.numerics import fenced_sum, masked, minus_max, nan_unless, spread, widened
from jax_metal_ops._src.typing import ArrayLike, DTypeLike

from . import crossovers, one_pass
from .accumulations import SUM, as_float
from .family import Lines, Reduction, terms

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


def _squared_deviations(lines: Lines, mean: Array | None, work: np.dtype) -> Array:
    """Sums each line's squared distances from `mean`, or else from the line's own mean."""
    if mean is None and dtypes.is_float(work):
        count = lines.live_count(work)
        return jnp.where(count > 0, lines.reduce(VAR, work), 0) * count
    centre = MEAN.in_dtype(lines.kept(), work) if mean is None else mean
    deviations = lax.sub(*(lax.convert_element_type(v, work) for v in (lines.x, centre)))
    deviations = masked(lines.mask, deviations)
    each = jnp.real(deviations * jnp.conj(deviations))
    return SUM.unrounded(lines.of(each), each.dtype)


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
    mantissa_bits = jnp.finfo(lines.x.dtype).nmant + 11
    return masked(lines.mask, x - lax.reduce_precision(mean, 8, mantissa_bits))


# This marks a term that would cancel if there were no rounding, and drops it from the transpose.
# The deviations add up to zero, so subtracting the tangent's mean only saves digits. A gradient
# need not spend a pass on it.
_cancelling_p = primitives.identity_primitive("cancelling", lambda _, x: [ad.Zero(x.aval)])


class Var(Reduction):
    takes_root: bool  # It is `std`, which runs as `var` and then takes the square root.

    def public_function(
        self,
        lines: Lines,
        mean: Array | None,
        traced: Array | None,
        *,
        dtype: DTypeLike | None,
        fixed: float,
    ) -> Array:
        """The correction is `traced` if that is given, and otherwise `fixed`."""
        result_dtype = lines.dtype_from(jnp.std if self.takes_root else jnp.var, dtype=dtype)
        given = dtypes.inexact(lines.x.dtype) if dtype is None else dtype
        work = dtypes.arithmetic(jax.dtypes.canonicalize_dtype(given))
        lines = lines.of(as_float(lines.x, work))
        # A negative correction gives even an empty line a variance, which the kernels do not.
        if mean is None and dtypes.is_float(work) and traced is None and fixed >= 0:
            rounds = lines.x.dtype == result_dtype and not self.takes_root
            result = lines._replace(correction=fixed).reduce(VAR, result_dtype if rounds else work)
        else:
            squares = _squared_deviations(lines, mean, work)
            count, correction = lines.live_count(squares.dtype), fixed if traced is None else traced
            divisor = count - jnp.asarray(correction).astype(squares.dtype)
            result = lax.div(*jnp.broadcast_arrays(squares, divisor))
            result = nan_unless(divisor > 0, result)
        return (jnp.sqrt(result) if self.takes_root else result).astype(result_dtype)

    def in_xla(self, lines: Lines) -> list[Array]:
        is_half = lines.x.dtype == lines.dtypes[0] and lines.x.dtype.itemsize == 2
        x = _deviations_in_half_precision(lines) if is_half else _deviations(lines)
        divisor = lines.live_count(x.dtype) - lines.correction
        return [nan_unless(divisor > 0, fenced_sum(x * x, lines.axes, keepdims=True) / divisor)]

    def in_xla_on_cuda(self, lines: Lines) -> list[Array]:
        shape, axes, dtype = lines.x.shape, lines.axes, lines.dtypes[0]
        suits = lines.mask is None and dtype.itemsize <= 4 and one_pass.suits_variance(shape, axes)
        if not suits or lines.correction >= (length := shape[axes[0]]):
            return self.in_xla(lines)
        variance = one_pass.variance(terms(widened(lines.x), dtype), axes[0])
        return [variance * (length / (length - lines.correction))]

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


MEAN = Mean("mean", crossovers.SUM, is_linear=True)
VAR = Var("var", crossovers.VAR, takes_root=False)
STD = Var("std", crossovers.VAR, takes_root=True)
