"""`logsumexp`, `softmax` and `log_softmax` of a pairwise array."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes, formulas, numerics
from jax_metal_ops._src.typing import ArrayLike, Axes, Axis, Choice

from .array import PairwiseArray, beside, places, wrapped
from .grid import combined
from .lines import Lines, checked
from .ops import Statistics, merged_statistics


def _as_floats(name: str, lines: Lines, dtype: np.dtype) -> Lines:
    if dtypes.is_complex(dtype):
        raise TypeError(f"{name} of a pairwise array does not accept dtype {dtype}")
    return lines.map(lambda x: x.astype(dtypes.arithmetic(dtype)))


def _statistics(lines: Lines) -> tuple[Array, Array]:
    """Gives each line's max, and its sum of exponentials, with the reduced axes kept."""
    if lines.length == 0:
        zeros = jnp.zeros(lines.kept_shape, lines.pairs.entry.dtype)
        return zeros - np.inf, zeros
    line_max, total = lines.filled(-np.inf).run(Statistics())
    if lines.other_axes:
        line_max, total = merged_statistics(line_max, total, lines.other_axes)
    return lax.stop_gradient(line_max), total


def logsumexp(
    lines: Lines, b: Array | PairwiseArray | None, *, return_sign: bool
) -> Array | tuple[Array, Array]:
    weights = [] if b is None else [b if isinstance(b, Array) else b.dtype]
    dtype = dtypes.inexact(np.dtype(jnp.result_type(lines.array.dtype, *weights)))
    lines = _as_floats("logsumexp", lines, dtype)
    if b is None:
        line_max, total = _statistics(lines)
        shift, total = numerics.finite(line_max), numerics.masked(line_max != np.inf, total, np.inf)
    else:
        shift, total = _weighted_statistics(lines, b)
    if return_sign:
        return (jnp.log(abs(total)) + shift).astype(dtype), jnp.sign(total).astype(dtype)
    return (jnp.log(total) + shift).astype(dtype)


def _weighted_statistics(lines: Lines, b: Array | PairwiseArray) -> tuple[Array, Array]:
    """As in JAX, an entry with no weight counts as -inf, however large it is."""
    weights = beside("logsumexp: b", b, lines.array)
    live = lines.map(lambda x, w: jnp.where(w != 0, x, -np.inf), weights)
    line_max, _ = _statistics(live.map(lax.stop_gradient))
    shift = numerics.finite(line_max)

    def term(x: Array, w: Array, shift: Array) -> Array:
        below = jnp.where(x == np.inf, x, formulas.below_max(x, jnp.broadcast_to(shift, x.shape)))
        # An entry with no weight still gives that weight a gradient, unless it would overflow.
        is_in_range = x - shift < math.floor(math.log(jnp.finfo(x.dtype).max))
        weightless = numerics.masked(is_in_range, x - shift, -np.inf)
        return jnp.exp(jnp.where(w == 0, weightless, below)) * w.astype(x.dtype)

    sums = lines.map(term, weights, shift).filled(0).partial_sums()
    return shift, numerics.fenced_sum(sums, lines.other_axes, keepdims=True)


@arguments.allows_scalar_transfers
def softmax(
    x: PairwiseArray,
    axis: Axis,
    where: ArrayLike | PairwiseArray | None,
    scale: ArrayLike | None,
    is_causal: bool,
    implementation: Choice,
    *,
    log: bool,
) -> PairwiseArray:
    arguments.check_implementation(implementation)
    name = "log_softmax" if log else "softmax"
    axes = arguments.resolve_axes(arguments.static_axis(axis), x.ndim)
    arrays = checked(name, where), arguments.optional_array(name, arguments.real(scale))
    return _softmax(name, axes, bool(is_causal), implementation, x, *arrays)


@compat.inlined_jit(static_argnums=range(4))
def _softmax(
    name: str, axes: Axes, is_causal: bool, implementation: Choice, *arrays: object
) -> PairwiseArray:
    x, where, scale = jax.tree.map(jnp.asarray, arrays)
    if x.dtype == np.bool_:
        raise TypeError(f"{name} does not accept dtype bool")
    dtype = dtypes.inexact(x.dtype)
    lines = _as_floats(name, Lines.of(name, x, axes, where, implementation), dtype)
    if scale is not None:
        if scale.shape != () or dtypes.is_complex(scale.dtype):
            raise ValueError(f"{name}: scale must be a real scalar; got {scale.dtype}{scale.shape}")
        lines = lines.map(jnp.multiply, scale.astype(lines.pairs.entry.dtype).reshape(1, 1))
    if is_causal:
        if x.ndim != 2 or axes != (1,):
            raise ValueError(f"{name}: is_causal needs axis 1 of a pairwise array of scalars")
        live = lines.of_mask(np.dtype(np.bool_)).pairs
        lines = lines._replace(mask=combined(lambda m, i, j: m & (j <= i), live, *places(x.shape)))
    line_max, total = _statistics(lines)
    is_log = name == "log_softmax"

    def normalized(x: Array, shift: Array, scale: Array) -> Array:
        below = formulas.below_max(x, jnp.broadcast_to(shift, x.shape))
        return below - scale if is_log else jnp.exp(below) * scale

    hidden = -np.inf if is_log else 0
    per_line = numerics.finite(line_max), jnp.log(total) if is_log else 1 / total
    result = lines.filled(-np.inf).map(normalized, *per_line).filled(hidden)
    return wrapped(result.pairs, dtype, lines.implementation)
