"""The optional operands that ride beside a primitive's data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Sides(NamedTuple):
    """Each has the data's rank, and size 1 wherever it broadcasts.

    A primitive takes those that are present as its last operands, and their names as `sides`.
    """

    mask: Any = None
    scale: Any = None
    # How many leading entries each row keeps. Causality is an operand rather than a flag because a
    # shard knows only its local row numbers.
    lengths: Any = None
    # For fills and sampling. Its last axis is not the data's, but holds words: see fields.py.
    settings: Any = None

    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self._fields if getattr(self, name) is not None)

    def operands(self) -> tuple[Any, ...]:
        return tuple(side for side in self if side is not None)

    def live(self, shape: Sequence[int]) -> Array | None:
        """Which entries count, or None if all do."""
        if self.lengths is None:
            return self.mask
        columns = lax.broadcast_to_rank(lax.iota(jnp.int32, shape[-1]), len(shape))
        visible = columns < self.lengths
        return visible if self.mask is None else visible & self.mask


def split(operands: Sequence[Any], names: Sequence[str]) -> tuple[Sequence[Any], Sides]:
    """A primitive's operands, or anything in their order, as its data and its sides."""
    count = len(operands) - len(names)
    return operands[:count], Sides(**dict(zip(names, operands[count:], strict=True)))


def keep(live: Array | None, x: Array, otherwise: Any = 0) -> Array:
    """Replaces the dead entries."""
    return x if live is None else jnp.where(live, x, jnp.asarray(otherwise, x.dtype))


def nan_unless(valid: Array, x: Array) -> Array:
    """It makes a NaN only where it gives one. jax_debug_nans would stop at a constant."""
    return keep(valid, x) - 0 / valid.astype(x.dtype)
