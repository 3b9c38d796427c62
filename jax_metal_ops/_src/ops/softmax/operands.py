"""The operands and parameters of softmax, which its tangent maps share."""

import dataclasses
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_metal_ops._src import sharding
from jax_metal_ops._src.primitives import LineParams
from jax_metal_ops._src.typing import Shape, T


class Modifiers(NamedTuple):
    """The optional operands, which come last in both families."""

    mask: Array | None = None
    scale: Array | None = None
    # Each row keeps this many leading entries. Causality is an operand, and not a flag, because a
    # shard knows only its own row numbers.
    lengths: Array | None = None

    def live(self, shape: Shape) -> Array | None:
        """Tells which entries take part, or gives None if all do."""
        if self.lengths is None:
            return self.mask
        columns = lax.broadcast_to_rank(lax.iota(jnp.int32, shape[-1]), len(shape))
        visible = columns < self.lengths
        return visible if self.mask is None else visible & self.mask

    def within(self, shard: sharding.Shard) -> "Modifiers":
        """The lengths count from the start of the whole row, so a shard folds them into its
        mask."""
        if self.lengths is None:
            return self
        own = self._replace(lengths=self.lengths - shard.position(-1) * shard.shape[-1])
        return Modifiers(own.live(shard.shape), self.scale)


class Operands(NamedTuple, Generic[T]):
    input: T
    mask: T | None
    scale: T | None
    lengths: T | None


class TangentOperands(NamedTuple, Generic[T]):
    input: T  # The point at which the map is taken: the logits, or the softmax's result.
    tangent: T
    mask: T | None
    scale: T | None
    lengths: T | None


def modifiers_of(x: Operands[Array] | TangentOperands[Array]) -> Modifiers:
    return Modifiers(x.mask, x.scale, x.lengths)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxParams(LineParams):
    is_reread: bool = False  # A tangent map will read the logits again.
