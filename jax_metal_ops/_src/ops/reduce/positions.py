"""The ops behind `argmax` and `argmin`, and the two that give a value with its position."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes, sharding
from jax_metal_ops._src.numerics import best, masked
from jax_metal_ops._src.typing import Axes, Size

from . import crossovers
from .extrema import Extremum, best_across
from .family import Lines, Reduction, whole_bytes


def index_dtype(name: str, dtype: np.dtype, length: Size) -> np.dtype:
    """Gives the dtype of a position in a line. Raises if it has none, or one that does not fit."""
    if dtypes.is_complex(dtype):
        raise TypeError(f"{name} does not accept dtype {dtype}")
    if length == 0:
        raise ValueError(f"attempt to get {name} of an empty sequence")
    index = jax.dtypes.canonicalize_dtype(np.int64)
    if isinstance(length, int) and length - 1 > np.iinfo(index).max:
        raise ValueError(
            f"{name} over {length} elements has indices too large for {index}; "
            "enable x64 with jax.config.update('jax_enable_x64', True)"
        )
    return index


def _index_dtype(name: str, lines: Lines) -> np.dtype:
    return index_dtype(name, lines.x.dtype, math.prod(lines.x.shape[axis] for axis in lines.axes))


def _position_in_xla(lines: Lines, least: bool) -> Array:
    x, mask, axes, dtype = whole_bytes(lines.x), lines.mask, lines.axes, lines.dtypes[-1]
    if mask is None and len(axes) == 1:
        return jnp.expand_dims((lax.argmin if least else lax.argmax)(x, axes[0], dtype), axes)
    hits = masked(mask, (x == best(x, mask, axes, least)) | (x != x), False)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    positions = lax.iota(dtype, math.prod(shape)).reshape(shape)
    last = np.iinfo(dtype).max
    first = jnp.min(jnp.where(hits, positions, last), axes, keepdims=True, initial=last)
    return masked(jnp.any(hits, axes, keepdims=True), first, -1)


def _whole_position(position: Array, shard: sharding.Shard, axes: Axes) -> Array:
    """Turns a C-order position within a shard's reduced axes into one within the whole array's."""
    result, stride = jnp.zeros_like(position), 1
    for axis in reversed(axes):
        size = position.dtype.type(shard.shape[axis])
        position, place = jnp.divmod(position, size)
        place += shard.position(axis).astype(position.dtype) * size
        result += place * position.dtype.type(stride)
        stride *= shard.whole[axis]
    return result


class WithIndex(Extremum):
    axis_error = IndexError

    def public_function(self, lines: Lines) -> tuple[Array, ...]:
        return tuple(lines.results(self, lines.x.dtype, _index_dtype(self.name, lines)))

    def in_xla(self, lines: Lines) -> list[Array]:
        return [*super().in_xla(lines), _position_in_xla(lines, self.least)]

    def merge(self, lines: Lines, shard: sharding.Shard) -> list[Array]:
        values, position = lines.results(self, lines.x.dtype, lines.dtypes[-1])
        names = shard.mesh_axes(lines.axes)
        value = best_across(values, names, self.least)
        wins = (position >= 0) & ((values == value) | (values != values))
        # A shard with no winner offers -1, which comes last when it is read as unsigned.
        whole = _whole_position(dtypes.bits_of(position), shard, lines.axes)
        first = lax.pmin(masked(wins, whole, ~whole.dtype.type(0)), names)
        return [value, first.view(position.dtype)]


class Position(Reduction):
    axis_error = IndexError
    with_value: WithIndex  # Shards need the values too, to tell which of their positions wins.

    def public_function(self, lines: Lines) -> Array:
        return lines.reduce(self, _index_dtype(self.name, lines))

    def in_xla(self, lines: Lines) -> list[Array]:
        return [_position_in_xla(lines, self.with_value.least)]

    def merge(self, lines: Lines, shard: sharding.Shard) -> list[Array]:
        return self.with_value.merge(lines, shard)[1:]


MAX_WITH_INDEX = WithIndex("max_with_index", crossovers.ARGMAX, least=False)
MIN_WITH_INDEX = WithIndex("min_with_index", crossovers.ARGMAX, least=True)
ARGMAX = Position("argmax", crossovers.ARGMAX, with_value=MAX_WITH_INDEX)
ARGMIN = Position("argmin", crossovers.ARGMAX, with_value=MIN_WITH_INDEX)
