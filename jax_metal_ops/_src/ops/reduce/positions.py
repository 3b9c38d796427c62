"""argmax and argmin, and the two that give a value with its position."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.arguments import Axes
from jax_metal_ops._src.core import shards
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.ops.reduce.extrema import MAX, MIN, Extremum, best, best_across
from jax_metal_ops._src.ops.reduce.family import Lines, Reduction, whole_bytes


def _index_dtype(name: str, lines: Lines) -> np.dtype:
    """Raises if the lines have no position that it could hold."""
    if dtypes.is_complex(lines.x.dtype):
        raise TypeError(f"{name} does not accept dtype {lines.x.dtype}")
    if lines.is_empty():
        raise ValueError(f"attempt to get {name} of an empty sequence")
    index = jax.dtypes.canonicalize_dtype(np.int64)
    length = math.prod(lines.x.shape[axis] for axis in lines.axes)
    if isinstance(length, int) and length - 1 > np.iinfo(index).max:
        raise ValueError(
            f"{name} over {length} elements has indices too large for {index}; "
            "enable x64 with jax.config.update('jax_enable_x64', True)"
        )
    return index


def _plain_position(lines: Lines, least: bool) -> Array:
    x, mask, axes, dtype = whole_bytes(lines.x), lines.mask, lines.axes, lines.dtypes[-1]
    if mask is None and len(axes) == 1:
        return jnp.expand_dims((lax.argmin if least else lax.argmax)(x, axes[0], dtype), axes)
    hits = keep(mask, (x == best(x, mask, axes, least)) | (x != x), False)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    positions = lax.iota(dtype, math.prod(shape)).reshape(shape)
    last = np.iinfo(dtype).max
    first = jnp.min(jnp.where(hits, positions, last), axes, keepdims=True, initial=last)
    return keep(jnp.any(hits, axes, keepdims=True), first, -1)


def _whole_position(position: Array, shard: shards.Shard, axes: Axes) -> Array:
    """From C order within a shard's reduced axes, to that within the whole array's."""
    result, stride = jnp.zeros_like(position), 1
    for axis in reversed(axes):
        size = position.dtype.type(shard.shape[axis])
        position, place = jnp.divmod(position, size)
        place += shard.number(axis).astype(position.dtype) * size
        result += place * position.dtype.type(stride)
        stride *= shard.whole[axis]
    return result


class WithIndex(Reduction):
    axis_error, costs_like = IndexError, "argmax"
    extremum: Extremum

    def compose(self, lines: Lines) -> tuple[Array, ...]:
        return tuple(lines.results(self, lines.x.dtype, _index_dtype(self.name, lines)))

    def plain(self, lines: Lines) -> list[Array]:
        return [*self.extremum.plain(lines), _plain_position(lines, self.extremum.least)]

    def merge(self, lines: Lines, shard: shards.Shard) -> list[Array]:
        values, position = lines.results(self, lines.x.dtype, lines.dtypes[-1])
        names = shard.across(lines.axes)
        value = best_across(values, names, self.extremum.least)
        wins = (position >= 0) & ((values == value) | (values != values))
        # Unsigned, the -1 of a part that has no winner comes last.
        whole = _whole_position(dtypes.bits_of(position), shard, lines.axes)
        first = lax.pmin(keep(wins, whole, ~whole.dtype.type(0)), names)
        return [value, first.view(position.dtype)]

    def derivative(self, lines: Lines, x_dot: Array) -> tuple[list[Array], Array]:
        results = lines.results(self, *lines.dtypes)
        return results, self.extremum.shared_among_ties(lines, results[0], x_dot)


class Position(Reduction):
    axis_error, costs_like = IndexError, "argmax"
    with_value: WithIndex

    def compose(self, lines: Lines) -> Array:
        return lines.reduce(self, _index_dtype(self.name, lines))

    def plain(self, lines: Lines) -> list[Array]:
        return [_plain_position(lines, self.with_value.extremum.least)]

    def merge(self, lines: Lines, shard: shards.Shard) -> list[Array]:
        return self.with_value.merge(lines, shard)[1:]


MAX_WITH_INDEX = WithIndex("max_with_index", extremum=MAX)
MIN_WITH_INDEX = WithIndex("min_with_index", extremum=MIN)
ARGMAX = Position("argmax", with_value=MAX_WITH_INDEX)
ARGMIN = Position("argmin", with_value=MIN_WITH_INDEX)
