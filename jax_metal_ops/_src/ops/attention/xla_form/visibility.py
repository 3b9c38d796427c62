"""Finds, in plain JAX, the pairs and the whole rows that the lengths and the window hide."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.numerics import masked
from jax_metal_ops._src.ops.attention.family import AttentionParams, Operands, T
from jax_metal_ops._src.ops.attention.window import OPEN, shifted
from jax_metal_ops._src.typing import Size


def all_of(*conditions: Array | None) -> Array | None:
    given = [condition for condition in conditions if condition is not None]
    return functools.reduce(operator.and_, given) if given else None


def hides_no_row(x: Operands[T], params: AttentionParams) -> bool:
    """Tells whether each query is sure to see a key, and each key to be seen, ignoring the mask."""
    left, right = params.left, params.right
    if any(each is not None for each in (x.query_lengths, x.key_lengths, x.offsets)):
        return False
    queries, keys = x.scores_shape()[-2:]
    excess = keys - queries
    if not isinstance(excess, int) or 0 in (queries, keys):
        return left == right == OPEN
    return left >= max(0, -excess) and right >= max(0, excess)


def _filled(size: Size, lengths: Array | None) -> Array:
    """Counts the positions along an axis that are not padding."""
    return jnp.asarray(size, np.int32) if lengths is None else jnp.clip(lengths, 0, size)


class Visibility:
    """Finds what the lengths and the window hide.

    An answer is None if they are sure to hide nothing. The query positions `i` and the key
    positions `j` broadcast against the scores. In a block, the queries count from `first`, and only
    `pairs` may be used.
    """

    def __init__(self, x: Operands[Array], params: AttentionParams, first: Any = 0):
        shape = x.scores_shape()
        self.x, self.params, self.left, self.right = x, params, params.left, params.right
        self.queries, self.keys = shape[-2:]
        self.i = lax.broadcast_to_rank(
            lax.iota(np.int32, self.queries)[:, None] + first, len(shape)
        )
        self.j = lax.broadcast_to_rank(lax.iota(np.int32, self.keys), len(shape))

    def _reaches(self, least: Array, most: Array) -> Array | None:
        """Tells whether the window holds any `j - i` from `least` to `most`."""
        offsets = np.int32(0) if self.x.offsets is None else self.x.offsets
        return all_of(
            None if self.left == OPEN else most >= shifted(offsets, -self.left),
            None if self.right == OPEN else least <= shifted(offsets, self.right),
        )

    def pairs(self) -> Array | None:
        x = self.x
        return all_of(
            self._reaches(self.j - self.i, self.j - self.i),
            None if x.query_lengths is None else self.i < x.query_lengths,
            None if x.key_lengths is None else self.j < x.key_lengths,
        )

    def rows(self) -> tuple[Array | None, Array | None]:
        """Gives masks of the queries that see some key, and of the keys that some query sees."""
        if hides_no_row(self.x, self.params):
            return None, None
        queries = _filled(self.queries, self.x.query_lengths)
        keys = _filled(self.keys, self.x.key_lengths)
        some = (queries > 0) & (keys > 0) & (self.left + self.right >= 0)
        seeing: Any = all_of(some, self.i < queries, self._reaches(-self.i, keys - 1 - self.i))
        seen: Any = all_of(some, self.j < keys, self._reaches(self.j - queries + 1, self.j))
        return jnp.swapaxes(seeing, -2, -3), jnp.swapaxes(seen, -1, -3)


def cleaned(x: Operands[Array], params: AttentionParams) -> Operands[Array]:
    """Zeroes the hidden queries, keys and values. A NaN in one would survive a weight of zero."""
    seeing, seen = Visibility(x, params).rows()
    return x._replace(
        query=masked(seeing, x.query), key=masked(seen, x.key), value=masked(seen, x.value)
    )
