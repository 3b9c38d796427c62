"""Attention, which fuses a softmax with the two matrix products around it."""

from jax_metal_ops._src.ops.attention.as_in_flax import FlaxOptions, flax_attention
from jax_metal_ops._src.ops.attention.dot_product import dot_product_attention

__all__ = ["FlaxOptions", "dot_product_attention", "flax_attention"]
