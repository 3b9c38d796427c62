"""Sampling of tokens from logits."""

from jax_metal_ops._src.ops.sample.sampling import sample

__all__ = ["sample"]
