"""Arrays whose elements follow from their flat index, in C order."""

from typing import Any, Literal

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_metal_ops._src import arguments as _arguments
from jax_metal_ops._src.backends import Implementation
from jax_metal_ops._src.ops.fill import full as _full
from jax_metal_ops._src.ops.fill import patterns as _patterns
from jax_metal_ops._src.ops.fill import sequence as _sequence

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
    """`jax.numpy.full`.

    >>> print(full((2, 2), 7))
    [[7 7]
     [7 7]]
    """
    return _full.full(shape, fill_value, dtype, device, out_sharding, implementation)


def zeros(
    shape: Any,
    dtype: DTypeLike | None = None,
    *,
    device: Any = None,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """`jax.numpy.zeros`, as `full` makes it."""
    dtype = _arguments.static_dtype(dtype, float)
    return full(
        shape, 0, dtype, device=device, out_sharding=out_sharding, implementation=implementation
    )


def ones(
    shape: Any,
    dtype: DTypeLike | None = None,
    *,
    device: Any = None,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """`jax.numpy.ones`, as `full` makes it."""
    dtype = _arguments.static_dtype(dtype, float)
    return full(
        shape, 1, dtype, device=device, out_sharding=out_sharding, implementation=implementation
    )


def sequence(
    shape: Any,
    start: ArrayLike = 0,
    step: ArrayLike = 1,
    *,
    stop: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`start + i * step` at each flat index `i`, rounded once. Integers wrap.

    Args:
      shape: The result's.
      start: A real scalar. Like `step` and `stop`, it may be traced.
      step: Of any sign. It must be whole for an integer dtype.
      stop: If given, the sequence begins again at `start` after the last value that does not pass
        this. A value that passes it only by the arguments' own rounding counts as reaching it.
      dtype: By default, that of `start + step`.
      implementation: One of `implementations()`, or None for the fastest that can run the call.

    >>> print(sequence(7, 3, -1, stop=1))
    [3 2 1 3 2 1 3]
    """
    return _sequence.SEQUENCE.apply(shape, start, step, stop, dtype, implementation)


def trig(
    shape: Any,
    fn: Literal["cos", "sin"] = "cos",
    *,
    absolute: bool = False,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`cos(i)` or `sin(i)` at each flat index `i`, or its magnitude. It is accurate for any `i`.

    >>> print(trig(3, "sin", dtype="float16"))
    [0.     0.8413 0.909 ]
    """
    return _patterns.TRIG.apply(shape, fn, absolute, dtype, implementation)


def sparsify(
    x: ArrayLike, *, start: ArrayLike = 0, implementation: Implementation | None = None
) -> Array:
    """Applies a 2:4 sparsity pattern. What it drops becomes 0, even a NaN.

    Successive groups of four elements keep the positions {2, 3}, {1, 3}, {1, 2}, {0, 3}, {0, 2},
    {0, 1}, {3}, {2}, {1} and {0}, and the cycle repeats. `start` is added to each flat index.

    >>> print(sparsify(sequence((3, 4), 1)))
    [[ 0  0  3  4]
     [ 0  6  0  8]
     [ 0 10 11  0]]
    """
    return _patterns.SPARSIFY.apply(x, start, implementation)
