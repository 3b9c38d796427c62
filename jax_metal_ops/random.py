"""Replacements for functions of `jax.random`, and a function that draws distinct values.

The kernels take JAX's default Threefry keys, typed or raw. A call with any other kind of key goes
to `jax.random`. Every function also takes `implementation`, which is one of `implementations()`,
or None to let the package choose.
"""

from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_metal_ops._src.ops import fill as _fill
from jax_metal_ops._src.ops import random as _random
from jax_metal_ops._src.typing import Implementation

__all__ = ["normal", "randint", "uniform", "unique"]


def uniform(
    key: ArrayLike,
    shape: Any = (),
    dtype: DTypeLike | None = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
    *,
    integer_valued: bool = False,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """Draws the same numbers as `jax.random.uniform`, bit for bit.

    With `integer_valued`, each draw is rounded to the nearest whole number, which can be `maxval`.

    >>> import jax
    >>> print(uniform(jax.random.key(0), (4,), maxval=100, integer_valued=True))
    [95. 98. 33. 47.]
    """
    output = _fill.checked_output(shape, dtype, implementation)
    return _random.UNIFORM.apply(key, minval, maxval, output, integer_valued, out_sharding)


def normal(
    key: ArrayLike,
    shape: Any = (),
    dtype: DTypeLike | None = None,
    *,
    mode: str | None = None,
    mean: ArrayLike = 0.0,
    stddev: ArrayLike = 1.0,
    integer_valued: bool = False,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """Draws `mean + stddev * jax.random.normal(...)`, to within a few units in the last place.

    With `integer_valued`, each draw is rounded to the nearest whole number. The kernels support
    only JAX's default `mode`, which is "low". A call with another mode goes to `jax.random`.

    >>> import jax
    >>> print(normal(jax.random.key(0), (4,), mean=100, stddev=10, integer_valued=True))
    [116. 120.  96.  99.]
    """
    output = _fill.checked_output(shape, dtype, implementation)
    mode = _random.unusual_mode(mode)
    return _random.NORMAL.apply(key, mean, stddev, output, integer_valued, out_sharding, mode)


def randint(
    key: ArrayLike,
    shape: Any,
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    implementation: Implementation | None = None,
) -> Array:
    """Draws the same numbers as `jax.random.randint`, and also supports int4 and uint4.

    >>> import jax
    >>> print(randint(jax.random.key(0), (4,), -8, 8, "int4"))
    [-3 -8 0 5]
    """
    output = _fill.checked_output(shape, dtype, implementation, default=int)
    return _random.randint(key, minval, maxval, output, out_sharding)


def unique(
    key: ArrayLike,
    shape: Any,
    dtype: DTypeLike,
    minval: ArrayLike,
    maxval: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Draws distinct values of `dtype` from [minval, maxval), in random order.

    The values are spread evenly over the range, except where the dtype has too few of them. The
    bounds must not be traced. If the whole range holds too few values to fill the shape, a
    `ValueError` says how many it holds.

    >>> import jax
    >>> print(unique(jax.random.key(0), (5,), "int8", 10, 15).sort())
    [10 11 12 13 14]
    """
    return _random.unique(key, minval, maxval, _fill.checked_output(shape, dtype, implementation))
