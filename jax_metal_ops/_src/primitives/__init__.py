"""Turns the definition of an op into a JAX primitive. Start with `Op`, in op.py."""

from jax_metal_ops._src.primitives.auxiliary import define_primitive, identity_primitive
from jax_metal_ops._src.primitives.derivatives import (
    differentiate_as_written,
    differentiated_as,
    nonzero,
    tangents_by_jax,
    with_tangent,
    zero_tangent,
)
from jax_metal_ops._src.primitives.equation import operand_names
from jax_metal_ops._src.primitives.hand_over import handed_over, without_kernel
from jax_metal_ops._src.primitives.op import DEFINED, Candidates, LineParams, Op, Params, Tangent
from jax_metal_ops._src.primitives.operands import batched_like_operands
from jax_metal_ops._src.primitives.primitive import bind

__all__ = [
    "DEFINED",
    "Candidates",
    "LineParams",
    "Op",
    "Params",
    "Tangent",
    "batched_like_operands",
    "bind",
    "define_primitive",
    "differentiate_as_written",
    "differentiated_as",
    "handed_over",
    "identity_primitive",
    "nonzero",
    "operand_names",
    "tangents_by_jax",
    "with_tangent",
    "without_kernel",
    "zero_tangent",
]
