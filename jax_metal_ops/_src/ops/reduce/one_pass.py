"""Plain forms that read their input once where JAX's read it twice, and the shapes that gain.

Unlike a kernel, they fuse with whatever makes the input. They gain only on a GPU.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.arguments import Axes
from jax_metal_ops._src.core import late, partitioning

Statistics = tuple[Array, Array]  # a peak, and the sum of exponentials measured from it

# Measured from an entry, a variance has the error of its sums times the length of its line.
_LONGEST_VARIANCE = {"float32": 8, "float16": 512, "bfloat16": 1024}
# A thread walks a 32nd of a column, and each step that raises the peak rounds its sum again.
_RESCALED_COLUMNS = range(256, 2049)
_WARP = 32
_UNROLLED_ROWS = range(2, 9)


class _Layout(NamedTuple):
    lines: int = 0
    length: int = 0
    width: int = 0  # how many lines lie side by side


def _layout(shape: Sequence[Any], axes: Axes) -> _Layout:
    if len(axes) != 1 or not partitioning.is_static(shape) or 0 in shape:
        return _Layout()
    [axis] = axes
    return _Layout(math.prod(shape) // shape[axis], shape[axis], math.prod(shape[axis + 1 :]))


def suits_softmax(shape: Sequence[Any], axes: Axes) -> bool:
    lines, length, width = _layout(shape, axes)
    if width == 1:
        return length > late.LONGEST_FUSED_ROW
    return width >= _WARP and length in _RESCALED_COLUMNS and lines >= 1024


def suits_logsumexp(shape: Sequence[Any], axes: Axes) -> bool:
    lines, length, width = _layout(shape, axes)
    if width == 1:
        return length >= 256 or (length > 1 and lines < 4096)
    return length in _RESCALED_COLUMNS


def suits_unrolling(shape: Sequence[Any], axes: Axes) -> bool:
    _, length, width = _layout(shape, axes)
    return width == 1 and length in _UNROLLED_ROWS


def suits_variance(shape: Sequence[Any], axes: Axes, result: np.dtype) -> bool:
    _, length, width = _layout(shape, axes)
    is_exact = length <= _LONGEST_VARIANCE.get(result.name, 0)
    return is_exact and width >= (2 if length <= 16 else _WARP)


def _merge(first: Statistics, second: Statistics) -> Statistics:
    (a, a_total), (b, b_total) = first, second
    # Equal infinities have no difference.
    shrink = jnp.exp(jnp.where(a == b, 0, -abs(a - b)))
    total = jnp.where(a > b, a_total, b_total) + jnp.where(a > b, b_total, a_total) * shrink
    return jnp.maximum(a, b), total


def statistics(x: Array, axes: Axes) -> Statistics:
    """Dimensions are kept. With an infinite peak, the sum is finite and positive."""
    none = np.array(-np.inf, x.dtype), np.array(0, x.dtype)
    peak, total = lax.reduce((x, jnp.ones_like(x)), none, _merge, axes)
    return jnp.expand_dims(peak, axes), jnp.expand_dims(total, axes)


def unrolled(combine: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """A reduction as elementwise steps, which fuse with the next one. Dimensions are kept."""
    entries = (lax.slice_in_dim(x, i, i + 1, axis=axis) for i in range(x.shape[axis]))
    return functools.reduce(combine, entries)


def variance(x: Array, axis: int) -> Array:
    """Dimensions are kept."""
    length = x.shape[axis]
    offsets = x - lax.slice_in_dim(x, 0, 1, axis=axis)
    # Scaled first, these overflow no sooner than the squares of the deviations would.
    scale = 2.0 ** -(length - 1).bit_length()
    shares = offsets * scale
    mean, square = (jnp.sum(v, axis, keepdims=True) for v in (shares, shares * offsets))
    rest = 1 / (scale * length)
    # Squares that overflow give inf, and an infinite entry NaN.
    excess = jnp.minimum(mean * rest * mean, jnp.finfo(x.dtype).max) + 0 * mean
    return jnp.maximum(square - excess, 0) * rest
