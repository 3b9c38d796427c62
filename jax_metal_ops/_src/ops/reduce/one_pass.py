"""XLA forms that read their input once where JAX's own read it twice, and the shapes that gain.

Unlike a kernel, these forms fuse with the op that makes their input. They gain only on a GPU.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments
from jax_metal_ops._src.typing import Axes, Shape

Statistics = tuple[Array, Array]  # A max, and the sum of the exponentials measured from it.

# A one-pass variance is measured from an entry of its line. Its error is then that of its sums
# times the length of the line, so only short lines may take that form.
_LONGEST_VARIANCE = 8
# A thread walks a 32nd of a column, and each step that raises the max rounds its sum again.
_RESCALED_COLUMNS = range(256, 2049)
_LONGEST_FUSED_ROW = 16384
_WARP = 32
_UNROLLED_ROWS = range(2, 17)


def _layout(shape: Shape, axes: Axes) -> tuple[int, int, int]:
    """Gives the number of lines, their length, and the number that lie side by side. These are all
    zero unless there is one axis, and the sizes are known."""
    if len(axes) != 1 or not arguments.is_static(shape) or 0 in shape:
        return 0, 0, 0
    [axis] = axes
    return math.prod(shape) // shape[axis], shape[axis], math.prod(shape[axis + 1 :])


def is_fused_by_xla(shape: Shape, axes: Axes) -> bool:
    """Tells whether XLA itself fuses the reductions of such lines into one pass on a GPU."""
    is_rows = axes == (len(shape) - 1,)
    return is_rows and isinstance(shape[-1], int) and shape[-1] <= _LONGEST_FUSED_ROW


def fills_registers(shape: Shape, axes: Axes) -> bool:
    """Tells whether such rows are among the longest that XLA fuses."""
    return is_fused_by_xla(shape, axes) and shape[-1] > _LONGEST_FUSED_ROW // 2


def suits_softmax(shape: Shape, axes: Axes) -> bool:
    lines, length, width = _layout(shape, axes)
    if width == 1:
        return length > _LONGEST_FUSED_ROW
    return width >= _WARP and length in _RESCALED_COLUMNS and lines >= 1024


def suits_logsumexp(shape: Shape, axes: Axes) -> bool:
    lines, length, width = _layout(shape, axes)
    if width == 1:
        return length >= 256 or (length > 1 and lines < 4096)
    return length in _RESCALED_COLUMNS and lines >= (128 if width < _WARP else 1024)


def suits_unrolling(shape: Shape, axes: Axes) -> bool:
    _, length, width = _layout(shape, axes)
    return width == 1 and length in _UNROLLED_ROWS


def suits_variance(shape: Shape, axes: Axes) -> bool:
    _, length, width = _layout(shape, axes)
    return length <= _LONGEST_VARIANCE and width >= 2


def _merge(first: Statistics, second: Statistics) -> Statistics:
    (a, a_total), (b, b_total) = first, second
    # Subtracting equal infinities would give NaN.
    shrink = jnp.exp(jnp.where(a == b, 0, -abs(a - b)))
    total = jnp.where(a > b, a_total, b_total) + jnp.where(a > b, b_total, a_total) * shrink
    return jnp.maximum(a, b), total


def statistics(x: Array, axes: Axes, weights: Array | None = None) -> Statistics:
    """Keeps the reduced axes. Without weights, a line's sum is finite and positive even if its max
    is infinite."""
    none = np.array(-np.inf, x.dtype), np.array(0, x.dtype)
    terms = jnp.ones_like(x) if weights is None else weights
    line_max, total = lax.reduce((x, terms), none, _merge, axes)
    return jnp.expand_dims(line_max, axes), jnp.expand_dims(total, axes)


def unrolled(combine: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """Writes a reduction as elementwise steps, which fuse with the next op. It keeps the axis."""
    entries = (lax.slice_in_dim(x, i, i + 1, axis=axis) for i in range(x.shape[axis]))
    return functools.reduce(combine, entries)


def variance(x: Array, axis: int) -> Array:
    """Computes the variance with no correction. It keeps the reduced axis."""
    length = x.shape[axis]
    offsets = x - lax.slice_in_dim(x, 0, 1, axis=axis)
    # Because they are scaled first, these sums overflow no sooner than the squared deviations.
    scale = 2.0 ** -(length - 1).bit_length()
    shares = offsets * scale
    mean, square = (jnp.sum(v, axis, keepdims=True) for v in (shares, shares * offsets))
    rest = 1 / (scale * length)
    # Squares that overflow give inf, and an infinite entry gives NaN.
    excess = jnp.minimum(mean * rest * mean, jnp.finfo(x.dtype).max) + 0 * mean
    return jnp.maximum(square - excess, 0) * rest
