"""Arrays over all pairs of two sets of points, which are reduced without ever being stored."""

from collections.abc import Callable
from typing import Any

from jax.typing import ArrayLike

from jax_metal_ops._src.ops import pairwise as _pairwise
from jax_metal_ops._src.ops.pairwise import PairwiseArray
from jax_metal_ops._src.typing import Implementation

__all__ = ["PairwiseArray", "pairwise"]


def pairwise(
    f: Callable[[Any, Any], ArrayLike],
    x: Any,
    y: Any,
    *,
    implementation: Implementation | None = None,
) -> PairwiseArray:
    """Describes the array whose entry `[i, j]` is `f(x[i], y[j])`, without computing it.

    Give the result to `sum`, `mean`, `max`, `min`, `argmax`, `argmin`, `max_with_index`,
    `min_with_index`, `any`, `all`, `logsumexp`, `top_k`, `softmax` or `log_softmax`, or multiply it
    with `@`. A kernel then computes each entry as it reduces it, so the memory is linear in the
    numbers of points, for derivatives too.

    Args:
      f: An ordinary JAX function of one point from each set, which returns a scalar or a small
        array. It may close over other arrays, traced or not, and is differentiable in those too.
      x: An array, or a pytree of arrays, whose leading axes all have size N.
      y: The same, with leading axes of size M.
      implementation: One of `implementations()`, or None to let the package choose. A reduction's
        own argument overrides it.

    Returns:
      A `PairwiseArray` of shape (N, M), followed by the shape of `f`'s result.

    >>> import jax.numpy as jnp
    >>> from jax_metal_ops import argmin
    >>> x, y = jnp.array([0.0, 10.0]), jnp.array([9.0, 4.0, 1.0])
    >>> print(argmin(pairwise(lambda a, b: abs(a - b), x, y), axis=1))
    [2 0]
    """
    return _pairwise.pairwise(f, x, y, implementation)
