"""Drop-ins for `jax.random`, and distinct values.

The kernels take JAX's default keys, typed or raw. Any other kind is left to XLA.
"""

from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_metal_ops._src.backends import Implementation
from jax_metal_ops._src.ops.random import floats as _floats
from jax_metal_ops._src.ops.random import integers as _integers
from jax_metal_ops._src.ops.random import unique as _unique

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
    """`jax.random.uniform`, bit for bit.

    With `integer_valued`, each draw is rounded to the nearest whole number, which can be `maxval`.

    >>> import jax
    >>> print(uniform(jax.random.key(0), (4,), maxval=100, integer_valued=True))
    [95. 98. 33. 47.]
    """
    return _floats.UNIFORM.apply(
        key, minval, maxval, shape, dtype, integer_valued, implementation, out_sharding
    )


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
    """`mean + stddev * jax.random.normal(...)`, within a few ulps.

    With `integer_valued`, each draw is rounded to the nearest whole number. The kernels draw in
    JAX's default `mode`, "low", and leave the others to `jax.random`.

    >>> import jax
    >>> print(normal(jax.random.key(0), (4,), mean=100, stddev=10, integer_valued=True))
    [116. 120.  96.  99.]
    """
    return _floats.NORMAL.apply(
        key,
        mean,
        stddev,
        shape,
        dtype,
        integer_valued,
        implementation,
        out_sharding,
        _floats.unusual_mode(mode),
    )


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
    """`jax.random.randint`, bit for bit. It also draws int4 and uint4.

    >>> import jax
    >>> print(randint(jax.random.key(0), (4,), -8, 8, "int4"))
    [-3 -8 0 5]
    """
    return _integers.randint(key, shape, minval, maxval, dtype, implementation, out_sharding)


def unique(
    key: ArrayLike,
    shape: Any,
    dtype: DTypeLike,
    minval: ArrayLike,
    maxval: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Distinct values of `dtype` in [minval, maxval), in random order.

    They are spread evenly over the range, as far as the dtype has values to give. The bounds must
    be known statically. If they hold too few values, the `ValueError` says how many.

    >>> import jax
    >>> print(unique(jax.random.key(0), (5,), "int8", 10, 15).sort())
    [10 11 12 13 14]
    """
    return _unique.unique(key, shape, dtype, minval, maxval, implementation)
