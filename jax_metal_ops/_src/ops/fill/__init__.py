"""The fills, which write each element as a function of its index."""

from jax_metal_ops._src.ops.fill import fields
from jax_metal_ops._src.ops.fill.family import Fill, FillParams, Operands, first_line_axis
from jax_metal_ops._src.ops.fill.fields import ELEMENTWISE, Field, Words, is_elementwise
from jax_metal_ops._src.ops.fill.full import full
from jax_metal_ops._src.ops.fill.patterns import SPARSIFY, TRIG
from jax_metal_ops._src.ops.fill.sequence import SEQUENCE

__all__ = [
    "ELEMENTWISE",
    "SEQUENCE",
    "SPARSIFY",
    "TRIG",
    "Field",
    "Fill",
    "FillParams",
    "Operands",
    "Words",
    "fields",
    "first_line_axis",
    "full",
    "is_elementwise",
]
