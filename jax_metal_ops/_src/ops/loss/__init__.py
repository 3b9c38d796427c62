"""The cross-entropy losses over a vocabulary."""

from jax_metal_ops._src.ops.loss.cross_entropy import cross_entropy
from jax_metal_ops._src.ops.loss.linear import linear_cross_entropy

__all__ = ["cross_entropy", "linear_cross_entropy"]
