"""Emits the custom calls that docs/ffi.md defines."""

import math
from typing import cast

import _jax_metal_ops as native
import jax
import numpy as np

from jax_metal_ops._src import arguments, compat, sharding
from jax_metal_ops._src.backends import CustomCall
from jax_metal_ops._src.typing import Aval, Context, Shape, Values

from .equation import Equation

# A call with symbolic sizes cannot be planned yet. The planner will make do with this much.
SYMBOLIC_WORKSPACE_BYTES = 1 << 20


def described(ctx: Context, eqn: Equation) -> CustomCall:
    """Describes a call that has static sizes, so that the extension can plan or measure it."""
    types = compat.operand_types(ctx), compat.result_types(ctx)
    operands, results = ([(x.dtype.name, x.shape) for x in avals] for avals in types)
    plain = {name: np.asarray(value).tolist() for name, value in eqn.attributes("auto").items()}
    return CustomCall(eqn.op.target, operands, results, plain)


def _cuda_workspace_bytes(ctx: Context, eqn: Equation) -> int:
    avals = *compat.operand_types(ctx), *compat.result_types(ctx)
    if not all(arguments.is_static(aval.shape) for aval in avals):
        return SYMBOLIC_WORKSPACE_BYTES
    return native.plan("cuda", *described(ctx, eqn)).workspace_bytes


def emit(
    eqn: Equation, kernels: str, overwrites: bool, ctx: Context, operands: Values, batch: Shape
) -> Values:
    """Emits a call to our kernels. `batch` is the shape of the leading axes that XLA may split."""
    size = _cuda_workspace_bytes(ctx, eqn) if kernels == "cuda" else 0
    # The workspace has the batch axes too, so that it is sharded with the other arrays.
    workspace = Aval((*batch, size // math.prod(batch)), np.dtype(np.uint8))
    ctx = ctx.replace(avals_out=[*ctx.avals_out, workspace])
    rule = jax.ffi.ffi_lowering(
        eqn.op.target,
        extra_attributes=sharding.partitioning_attributes(ctx, len(batch)),
        operand_output_aliases={0: 0} if overwrites else None,
    )
    # Where we chose Metal and the caller did not, "auto" lets the CPU take over if Metal fails.
    may_fall_back = kernels == "metal" and eqn.params.implementation is None
    attributes = eqn.attributes("auto" if may_fall_back else kernels)
    return cast(Values, rule(ctx, *operands, **attributes))[:-1]
