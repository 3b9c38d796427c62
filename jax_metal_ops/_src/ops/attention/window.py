"""Turns causality, the window and the offset into the kernels' `left`, `right` and offsets."""

import operator
import types
from typing import Any

import _jax_metal_ops as native
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.typing import Shape

Integers = Any  # It is an int, a NumPy array or a JAX array, or None where that is allowed.
Edges = list[Array | None]  # The least and the greatest `j - i` that a traced window keeps.

OPEN = 2**40  # A side of this width hides nothing.
LONGEST: int = native.max_attention_length  # The most queries or keys that a kernel takes.
_INT32 = np.iinfo(np.int32)


def _numpy_for(x: object) -> types.ModuleType:
    """Keeps a NumPy array in NumPy. With x64 off, JAX would wrap its 64-bit integers."""
    return jnp if isinstance(x, Array) else np


def shifted(x: Integers, by: int = 0, limit: int = _INT32.max) -> Integers:
    """Computes `x + by` as int32, clamped to within `limit` of 0, with no overflow on the way."""
    xp, info = _numpy_for(x), jnp.iinfo(x.dtype)
    low, high = max(-limit - by, info.min), min(limit - by, info.max)
    if low > high:
        return xp.full_like(x, limit if by > 0 else -limit, np.int32)
    clamped = xp.clip(x, np.array(low, x.dtype), np.array(high, x.dtype))
    return xp.add(clamped.astype(np.int32), np.array(by % 2**32, np.uint32).view(np.int32))


def as_int32(offset: Integers) -> Integers:
    """Clamps an offset to the range of the positions that the user's functions see."""
    if isinstance(offset, int):
        return np.int32(min(max(offset, -_INT32.max), _INT32.max))
    return None if offset is None else shifted(offset)


def _narrowed(offset: Integers, left: int | None, right: int | None) -> tuple[Integers, ...]:
    """Restates a window in terms of an int32 offset, which then marks one of its edges."""
    if right is None:
        return shifted(offset, -(left or 0)), 0, None
    last = shifted(offset, right)
    if left is None or left + right <= 2 * LONGEST:
        return last, None if left is None else left + right, 0
    # At most one edge of so wide a window can fall among the keys.
    first = shifted(offset, -left, LONGEST)
    return _numpy_for(last).where(last < LONGEST, last, first + 2 * LONGEST), 2 * LONGEST, 0


def for_kernels(offset: Integers, left: int | None, right: int | None) -> tuple[Integers, int, int]:
    """Gives the kernels' offsets, `left` and `right`. A side may have any size, or None if open."""
    if offset is None or (left is None and right is None):
        offset = None
    elif isinstance(offset, int):
        if offset and _INT32.min <= offset <= _INT32.max:
            offset = np.int32(offset)  # As an operand, a new offset causes no compilation.
        else:
            left = None if left is None else left - offset
            offset, right = None, None if right is None else right + offset
    elif jnp.iinfo(offset.dtype).max > _INT32.max:
        offset, left, right = _narrowed(offset, left, right)
    left, right = (OPEN if side is None else min(max(side, -OPEN), OPEN) for side in (left, right))
    return offset, left, right


def _sum(a: Array, b: Array) -> Array:
    """Adds int32 values, and clamps the sum to their range."""
    return jnp.clip(a, -_INT32.max - jnp.minimum(b, 0), _INT32.max - jnp.maximum(b, 0)) + b


def edges(offset: Integers, left: Array | None, right: Array | None) -> Edges:
    """Gives the edge of each traced side. A side that is not traced is None, and so is its edge."""

    def edge(side: Array, sign: int) -> Array:
        if not jnp.issubdtype(side.dtype, jnp.integer):
            side = jnp.floor(side.astype(np.float32)).astype(np.int32)
        if offset is None or isinstance(offset, int):
            return sign * shifted(side, sign * (offset or 0))
        return _sum(jnp.asarray(shifted(offset)), sign * shifted(side))

    return [None if side is None else edge(side, sign) for side, sign in ((left, -1), (right, 1))]


def as_mask(edges: Edges, scores: Shape, mask: Array | None) -> Array | None:
    """Adds a traced window to the mask, because the kernels take only a static one."""
    i, j = (lax.broadcasted_iota(np.int32, scores[-2:], axis) for axis in (0, 1))
    distance = lax.broadcast_to_rank(j - i, len(scores))
    for edge, keeps in zip(edges, (operator.ge, operator.le), strict=True):
        if edge is not None:
            mask = keeps(distance, edge) if mask is None else mask & keeps(distance, edge)
    return mask
