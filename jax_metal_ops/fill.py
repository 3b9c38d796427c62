"""Fills, which compute each element of an array from its flat index in C order.

Every function takes `implementation`, which is one of `implementations()`, or None to let the
package choose.
"""

from typing import Any, Literal

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_metal_ops._src import arguments as _arguments
from jax_metal_ops._src.ops import fill as _fill
from jax_metal_ops._src.sharding import Placement as _Placement
from jax_metal_ops._src.typing import Implementation

__all__ = ["full", "ones", "sequence", "sparsify", "trig", "zeros"]


def full(
    shape: Any,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: Any = None,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns an array that holds `fill_value` everywhere, as `jax.numpy.full` does.

    >>> print(full((2, 2), 7))
    [[7 7]
     [7 7]]
    """
    return _fill.full(shape, fill_value, dtype, _Placement(device, out_sharding), implementation)


def zeros(
    shape: Any,
    dtype: DTypeLike | None = None,
    *,
    device: Any = None,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns an array of zeros, as `jax.numpy.zeros` does."""
    dtype = _arguments.static_dtype(dtype, float)
    return _fill.full(shape, 0, dtype, _Placement(device, out_sharding), implementation)


def ones(
    shape: Any,
    dtype: DTypeLike | None = None,
    *,
    device: Any = None,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns an array of ones, as `jax.numpy.ones` does."""
    dtype = _arguments.static_dtype(dtype, float)
    return _fill.full(shape, 1, dtype, _Placement(device, out_sharding), implementation)


def sequence(
    shape: Any,
    start: ArrayLike = 0,
    step: ArrayLike = 1,
    *,
    stop: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns an array that holds `start + i * step` at each flat index `i`.

    A float result is rounded only once, and an integer result wraps on overflow.

    Args:
      shape: The shape of the result.
      start: The first value, a real scalar. Like `step` and `stop`, it may be traced.
      step: A real scalar of any sign. It must be a whole number if the dtype is an integer.
      stop: If it is given, the sequence begins again at `start` whenever it would pass this value.
        A value that passes it only through the rounding of the arguments is kept, so three steps
        of 0.1 reach a stop of 0.3.
      dtype: The dtype of the result, which by default is that of `start + step`.
      implementation: One of `implementations()`, or None to let the package choose.

    >>> print(sequence(7, 3, -1, stop=1))
    [3 2 1 3 2 1 3]
    """
    return _fill.SEQUENCE.apply(shape, start, step, stop, dtype, implementation)


def trig(
    shape: Any,
    fn: Literal["cos", "sin"] = "cos",
    *,
    absolute: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns an array that holds `cos(i)` or `sin(i)` at each flat index `i`.

    With `absolute`, it holds their magnitudes. The result is accurate however large `i` is.

    >>> print(trig(3, "sin", dtype="float16"))
    [0.     0.8413 0.909 ]
    """
    return _fill.TRIG.apply(_fill.checked_output(shape, dtype, implementation), fn, absolute)


def sparsify(
    x: ArrayLike, *, start: ArrayLike = 0, implementation: Implementation | None = None
) -> Array:
    """Applies a 2:4 sparsity pattern to `x`. A dropped element becomes 0, even if it is NaN.

    Successive groups of four elements keep the positions {2, 3}, {1, 3}, {1, 2}, {0, 3}, {0, 2},
    {0, 1}, {3}, {2}, {1} and {0}, and then the cycle repeats. `start` is added to each flat index,
    so it shifts the pattern.

    >>> print(sparsify(sequence((3, 4), 1)))
    [[ 0  0  3  4]
     [ 0  6  0  8]
     [ 0 10 11  0]]
    """
    return _fill.SPARSIFY.apply(x, start, implementation)
