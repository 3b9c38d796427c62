"""Selection of the largest entries of each row."""

from jax_metal_ops._src.ops.top_k.selection import top_k

__all__ = ["top_k"]
