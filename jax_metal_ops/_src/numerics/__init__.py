"""Arithmetic in plain JAX that stays right whatever XLA fuses. The XLA forms are built from it."""

from jax_metal_ops._src.numerics.arithmetic import difference_over, masked, nan_unless
from jax_metal_ops._src.numerics.at_lowering import is_on_cuda, when_lowered
from jax_metal_ops._src.numerics.rounding import minus_max, widened
from jax_metal_ops._src.numerics.sums import broadcastable, fenced, fenced_sum, spread

__all__ = [
    "broadcastable",
    "difference_over",
    "fenced",
    "fenced_sum",
    "is_on_cuda",
    "masked",
    "minus_max",
    "nan_unless",
    "spread",
    "when_lowered",
    "widened",
]
