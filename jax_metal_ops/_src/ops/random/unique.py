"""Draws distinct random values, for `random.unique`.

The values of a dtype are numbered in order, and a value's number is its rank. We draw ranks, sort
them, push apart those that collide, and shuffle the result. Floats are drawn evenly by value, not
by rank. A collision never needs a second draw, so the program has no loop.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, dtypes
from jax_metal_ops._src.ops.fill import Output
from jax_metal_ops._src.typing import ArrayLike, Choice, Shape

from . import keys
from .floats import UNIFORM
from .integers import randint

# With this many values for each one wanted, collisions are too rare to skew the choice.
_SPARSE = 8


class _Ranks(NamedTuple):
    """The `size` values of a dtype that start at the rank `first`.

    An integer's rank is its own value. A float's rank counts the floats between it and zero, but
    leaves out the `skipped` floats that lie nearest to zero.
    """

    dtype: np.dtype
    first: int
    size: int
    skipped: int = 0

    @property
    def signed(self) -> np.dtype:
        return np.dtype(np.int64 if self.dtype.itemsize == 8 else np.int32)

    def of_floats(self, x: Array) -> Array:
        magnitude = jnp.maximum(dtypes.bits_of(abs(x)).astype(self.signed) - self.skipped, 0)
        rank = jnp.where(jnp.signbit(x), -magnitude, magnitude)
        return dtypes.bits_of(jnp.clip(rank, self.first, self.first + self.size - 1) - self.first)

    def values(self, offsets: Array) -> Array:
        rank = offsets + np.array(self.first % 2 ** (8 * offsets.dtype.itemsize), offsets.dtype)
        rank = rank.view(self.signed)
        if not dtypes.is_float(self.dtype):
            return rank.astype(self.dtype)
        magnitude = dtypes.bits_of(jnp.where(rank == 0, 0, abs(rank) + self.skipped))
        sign = (rank < 0).astype(magnitude.dtype) << (8 * self.dtype.itemsize - 1)
        return (magnitude | sign).astype(dtypes.unsigned(self.dtype)).view(self.dtype)


@np.errstate(all="ignore")
def _float_rank(bound: float, dtype: np.dtype, skipped: int) -> int:
    """Finds the rank of the least finite value that is not below `bound`, or one past the last."""
    top = float(jnp.finfo(dtype).max)
    near = np.array(min(max(bound, -top), top), np.float64).astype(dtype)
    bits = int(abs(near).view(dtypes.unsigned(dtype)))
    rank = (-bits if near < 0 else bits) + (float(near) < bound)
    return max(rank - skipped, 1) if rank > 0 else min(rank + skipped, 0)


def _ranks(dtype: np.dtype, minval: float, maxval: float, wanted: int) -> _Ranks:
    if not dtypes.is_float(dtype):
        low, high = (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        first, end = (math.ceil(min(max(bound, low), high + 1)) for bound in (minval, maxval))
        return _Ranks(dtype, first, max(end - first, 0))
    # XLA may compare subnormals as zero, so they are a last resort.
    for skipped in (2 ** int(jnp.finfo(dtype).nmant) - 1, 0):
        first, end = (_float_rank(bound, dtype, skipped) for bound in (minval, maxval))
        if end - first >= wanted:
            break
    return _Ranks(dtype, first, max(end - first, 0), skipped)


def _bound(name: str, value: ArrayLike) -> float:
    if arguments.is_traced(value):
        raise TypeError(f"unique: {name} must be known statically, to count the values")
    number = value if isinstance(value, int) else np.asarray(value).item()
    if number != number:
        raise ValueError(f"unique: {name} must not be NaN")
    return number


def unique(key: ArrayLike, minval: ArrayLike, maxval: ArrayLike, output: Output) -> Array:
    key = keys.typed("unique", key)
    shape, dtype, implementation, *_ = output
    if dtypes.is_complex(dtype) or (dtypes.is_float(dtype) and dtype.itemsize < 2):
        raise TypeError(f"unique does not accept dtype {dtype}")
    wanted = math.prod(shape)
    ranks = _ranks(dtype, _bound("minval", minval), _bound("maxval", maxval), wanted)
    if ranks.size < wanted:
        raise ValueError(
            f"unique: {wanted} distinct values were asked for, but only {ranks.size} {dtype} "
            f"values lie in [{minval}, {maxval})"
        )
    return _unique(key, shape, ranks, implementation) if wanted else jnp.zeros(shape, dtype)


def _candidates(key: Array, count: int, ranks: _Ranks, implementation: Choice) -> Array:
    """Draws offsets from the first rank, whose values are spread evenly."""
    offset = dtypes.unsigned(ranks.signed)
    if not dtypes.is_float(ranks.dtype):
        end = np.array(min(ranks.size, np.iinfo(offset).max), offset)
        return randint(key, offset.type(0), end, Output((count,), offset, implementation), None)
    wide = dtypes.arithmetic(ranks.dtype)
    low, high = ranks.values(jnp.asarray(np.array([0, ranks.size - 1], offset))).astype(wide)
    u = UNIFORM.apply(key, 0, 1, Output((count,), wide, implementation), whole=False)
    # This avoids the difference of the bounds, which could overflow.
    return ranks.of_floats((low * (1 - u) + high * u).astype(ranks.dtype))


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _unique(key: Array, shape: Shape, ranks: _Ranks, implementation: Choice) -> Array:
    count, offset = math.prod(shape), dtypes.unsigned(ranks.signed)
    choice_key, *order_keys = jax.random.split(key, 3)
    if not dtypes.is_float(ranks.dtype) and ranks.size < _SPARSE * count:
        offsets = lax.iota(offset, ranks.size)
    else:
        # Sorted offsets are distinct if each one's lead over its place is at least the last one's.
        place = lax.iota(offset, count)
        drawn = jnp.sort(_candidates(choice_key, count, ranks, implementation))
        lead = jnp.minimum(jnp.maximum(drawn, place) - place, offset.type(ranks.size - count))
        offsets = lax.cummax(lead) + place
    # The shuffle sorts by two random keys, so that hardly any pair ties and stays in order.
    one_each = Output(offsets.shape, np.dtype(np.int32), implementation)
    order = [randint(key, 0, 2**31 - 1, one_each, None) for key in order_keys]
    shuffled = lax.sort((*order, offsets), num_keys=2)[-1]
    return ranks.values(shuffled[:count]).reshape(shape)
