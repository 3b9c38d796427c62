"""Emits the custom calls that docs/ffi.md defines."""

import math
from collections.abc import Mapping
from typing import cast

import _jax_metal_ops as native
import jax
import numpy as np

from jax_metal_ops._src import arguments, compat, sharding
from jax_metal_ops._src.backends import CustomCall
from jax_metal_ops._src.typing import Aval, Choice, Context, Shape, Values

from .equation import Equation

# A call with symbolic sizes cannot be planned yet. The planner will make do with this much.
_SYMBOLIC_WORKSPACE_BYTES = 1 << 20


def _described(target: str, attributes: Mapping[str, object], ctx: Context) -> CustomCall:
    types = compat.operand_types(ctx), compat.result_types(ctx)
    operands, results = ([(x.dtype.name, x.shape) for x in avals] for avals in types)
    plain = {name: np.asarray(value).tolist() for name, value in attributes.items()}
    return CustomCall(target, operands, results, plain)


def described(ctx: Context, eqn: Equation) -> CustomCall:
    """Describes a call that has static sizes, so that the extension can plan or measure it."""
    return _described(eqn.op.target, eqn.attributes("auto"), ctx)


def _workspace_bytes(target: str, attributes: Mapping[str, object], ctx: Context) -> int:
    if attributes["implementation"] != "cuda":
        return 0
    avals = *compat.operand_types(ctx), *compat.result_types(ctx)
    if not all(arguments.is_static(aval.shape) for aval in avals):
        return _SYMBOLIC_WORKSPACE_BYTES
    return native.plan("cuda", *_described(target, attributes, ctx)).workspace_bytes


def implementation_attribute(kernels: str, named: Choice) -> str:
    """Where we chose Metal and the caller did not, "auto" lets the CPU take over if Metal fails."""
    return "auto" if kernels == "metal" and named is None else kernels


def emit_call(
    target: str,
    attributes: Mapping[str, object],
    ctx: Context,
    operands: Values,
    batch: Shape,
    overwrites: bool = False,
) -> Values:
    """Emits a call to our kernels. `batch` is the shape of the leading axes that XLA may split."""
    size = _workspace_bytes(target, attributes, ctx)
    # The workspace has the batch axes too, so that it is sharded with the other arrays.
    workspace = Aval((*batch, size // math.prod(batch)), np.dtype(np.uint8))
    ctx = ctx.replace(avals_out=[*ctx.avals_out, workspace])
    rule = jax.ffi.ffi_lowering(
        target,
        extra_attributes=sharding.partitioning_attributes(ctx, len(batch)),
        operand_output_aliases={0: 0} if overwrites else None,
    )
    return cast(Values, rule(ctx, *operands, **attributes))[:-1]
