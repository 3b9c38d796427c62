"""Turns the definition of an op into a JAX primitive. Start with `Op`, in op.py."""

from .auxiliary import define_jvp, define_primitive, first_operand, identity_primitive, run_eagerly
from .custom_call import emit_call, implementation_attribute
from .derivatives import (
    differentiate_as_written,
    differentiated_as,
    jvp_in_some,
    nonzero,
    of_some,
    tangents_by_jax,
    with_tangent,
    zero_tangent,
)
from .equation import operand_names
from .hand_over import handed_over, without_kernel
from .op import DEFINED, Arrays, Candidates, LineParams, Op, P, Params, Types
from .operands import batched_like_operands
from .primitive import bind
