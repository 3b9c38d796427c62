"""Softmax, its logarithm, and their derivatives."""

from jax_metal_ops._src.ops.softmax.forward import LOG_SOFTMAX, SOFTMAX

__all__ = ["LOG_SOFTMAX", "SOFTMAX"]
