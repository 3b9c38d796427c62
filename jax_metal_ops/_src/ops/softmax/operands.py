"""The operands of softmax, which its tangent maps take too."""

from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_metal_ops._src.sharding import Shard
from jax_metal_ops._src.typing import Aval, T


class Operands(NamedTuple, Generic[T]):
    input: T
    mask: T | None
    scale: T | None
    # Each row keeps this many leading entries. Causality is an operand, and not a flag, because a
    # shard knows only its own row numbers.
    lengths: T | None


Arrays = Operands[Array]
Types = Operands[Aval]


def live_entries(x: Arrays) -> Array | None:
    """Tells which entries take part, or gives None if all do."""
    if x.lengths is None:
        return x.mask
    columns = lax.broadcast_to_rank(lax.iota(jnp.int32, x.input.shape[-1]), x.input.ndim)
    visible = columns < x.lengths
    return visible if x.mask is None else visible & x.mask


def within(shard: Shard, x: Arrays) -> Arrays:
    """Folds the lengths into a shard's mask, since they count from the start of the whole row."""
    if x.lengths is None:
        return x
    own = x._replace(lengths=x.lengths - shard.position(-1) * shard.shape[-1])
    return x._replace(mask=live_entries(own), lengths=None)
