"""Replacements for the reductions of `jax.numpy`, and for `jax.lax.top_k`.

`max_with_index` and `min_with_index`, which JAX lacks, give a value and its index from one pass.
Every function also takes `implementation`, which is one of `implementations()`, or None to let the
package choose. All but `prod`, `var` and `std` also take the result of `pairwise`.
"""

from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_metal_ops._src.ops import pairwise as _pairwise
from jax_metal_ops._src.ops import reduce as _reduce
from jax_metal_ops._src.ops import top_k as _top_k
from jax_metal_ops._src.ops.pairwise import PairwiseArray
from jax_metal_ops._src.ops.pairwise import suiting as _suiting
from jax_metal_ops._src.typing import Axis, Implementation

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "max",
    "max_with_index",
    "mean",
    "min",
    "min_with_index",
    "prod",
    "std",
    "sum",
    "top_k",
    "var",
]


def sum(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.sum`. f16 and bf16 accumulate in f32, even if `dtype` names them.

    >>> import jax.numpy as jnp
    >>> print(sum(jnp.ones((2, 3)), axis=1))
    [3. 3.]
    """
    options = {"out_sharding": out_sharding, "reduction_order": reduction_order}
    options |= {"dtype": dtype, "promote_integers": promote_integers}
    return _suiting(_reduce.SUM, a).apply(
        a, axis, out, keepdims, where, implementation, initial, **options
    )


def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.prod`. f16 and bf16 accumulate in f32, even if `dtype` names them."""
    options: dict[str, Any] = {"dtype": dtype, "promote_integers": promote_integers}
    return _reduce.PROD.apply(a, axis, out, keepdims, where, implementation, initial, **options)


def max(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.max`. The result is NaN if any of the reduced entries is NaN."""
    options = {"out_sharding": out_sharding, "reduction_order": reduction_order}
    return _suiting(_reduce.MAX, a).apply(
        a, axis, out, keepdims, where, implementation, initial, **options
    )


def min(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.min`. The result is NaN if any of the reduced entries is NaN."""
    return _suiting(_reduce.MIN, a).apply(a, axis, out, keepdims, where, implementation, initial)


def any(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.any`."""
    return _suiting(_reduce.ANY, a).apply(a, axis, out, keepdims, where, implementation)


def all(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.all`."""
    return _suiting(_reduce.ALL, a).apply(a, axis, out, keepdims, where, implementation)


def mean(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.mean`."""
    return _suiting(_reduce.MEAN, a).apply(
        a, axis, out, keepdims, where, implementation, dtype=dtype
    )


def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: int | float | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.var`, and stays accurate when the values are far from zero.

    The kernel reads `a` only once.

    >>> import jax.numpy as jnp
    >>> print(var(jnp.array([1e7, 1e7 + 1])))
    0.25
    """
    fixed, traced = _reduce.choose_correction(ddof, correction)
    return _reduce.VAR.apply(
        a, axis, out, keepdims, where, implementation, mean, traced, dtype=dtype, fixed=fixed
    )


def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: int | float | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.std`. It takes the square root of `var` before rounding to the dtype."""
    fixed, traced = _reduce.choose_correction(ddof, correction)
    return _reduce.STD.apply(
        a, axis, out, keepdims, where, implementation, mean, traced, dtype=dtype, fixed=fixed
    )


def argmax(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    out: None = None,
    keepdims: bool | None = None,
    *,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.argmax`, and also takes a tuple of axes and a mask.

    Over several axes, the index counts through the reduced axes in C order. If entries tie, the
    first one wins, and the first NaN wins over every number. The index is -1 if `where` masks all
    of the reduced entries.

    >>> import jax.numpy as jnp
    >>> print(argmax(jnp.array([5, 1, 1]), where=jnp.array([False, True, True])))
    1
    """
    return _suiting(_reduce.ARGMAX, a).apply(a, axis, out, keepdims, where, implementation)


def argmin(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    out: None = None,
    keepdims: bool | None = None,
    *,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `jax.numpy.argmin`. It treats axes, masks, ties and NaN as `argmax` does."""
    return _suiting(_reduce.ARGMIN, a).apply(a, axis, out, keepdims, where, implementation)


def max_with_index(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Returns both `max` and `argmax`, from one pass over `a`.

    If `where` masks all of the reduced entries, the index is -1. The value is then -inf, or the
    lowest value of a dtype that has no infinity.

    >>> import jax.numpy as jnp
    >>> print(*max_with_index(jnp.array([1.0, 7.0, 7.0])))
    7.0 1
    """
    return _suiting(_reduce.MAX_WITH_INDEX, a).apply(a, axis, None, keepdims, where, implementation)


def min_with_index(
    a: ArrayLike | PairwiseArray,
    axis: Axis = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Returns both `min` and `argmin`, from one pass over `a`.

    If `where` masks all of the reduced entries, the index is -1. The value is then inf, or the
    highest value of a dtype that has no infinity.
    """
    return _suiting(_reduce.MIN_WITH_INDEX, a).apply(a, axis, None, keepdims, where, implementation)


def top_k(
    operand: ArrayLike | PairwiseArray,
    k: int,
    *,
    axis: int = -1,
    is_stable: bool = True,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Computes `jax.lax.top_k`: the k largest entries along an axis, and their int32 indices.

    The largest entry comes first, and equal entries keep their order, whatever `is_stable` says.
    Floats are ranked in IEEE's total order, so a NaN is above inf, or below -inf if its sign bit
    is set.

    >>> import jax.numpy as jnp
    >>> print(*top_k(jnp.array([1.0, 7.0, 3.0, 7.0]), 3))
    [7. 7. 3.] [1 3 2]
    """
    if isinstance(operand, PairwiseArray):
        return _pairwise.top_k(operand, k, axis, implementation)
    return _top_k.top_k(operand, k, axis, implementation)
