"""The oracles of the loss and of sampling."""

from jax_metal_ops._src.ops.loss.gradient import oracle as cross_entropy
from jax_metal_ops._src.ops.sample.oracle import sample, scores, support

__all__ = ["cross_entropy", "sample", "scores", "support"]
