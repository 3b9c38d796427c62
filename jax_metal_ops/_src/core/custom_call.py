"""Emits the custom calls that docs/ffi.md defines."""

import math
from collections.abc import Sequence
from typing import Any

import _jax_metal_ops as native
import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir

from jax_metal_ops._src.core import in_place, partitioning
from jax_metal_ops._src.core.arguments import Axes

# With symbolic shapes there is no plan yet. The planner makes do with what it is given.
_SYMBOLIC_WORKSPACE_BYTES = 1 << 20


def emit_custom_call(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    target: str,
    platform: str | None,
    sides: tuple[str, ...],
    fresh: bool,
    *,
    op: str,
    axes: Axes,
    implementation: str,
    **attributes: Any,
) -> Sequence[Any]:
    ctx, operands, batch = partitioning.prepare(ctx, operands, axes)
    attributes |= {"op": op, "axes": np.array(axes, np.int64), "implementation": implementation}

    splits = platform == "cuda" and target != "jax_metal_ops_fill"
    size = _workspace_bytes(ctx, target, attributes) if splits else 0
    # It has the batch axes too, so that it shards with the rest.
    workspace = ShapedArray((*batch, size // math.prod(batch)), np.dtype(np.uint8))
    ctx = ctx.replace(avals_out=[*ctx.avals_out, workspace])
    overwrites = target == "jax_metal_ops_softmax" and in_place.overwrites(
        fresh, sides, platform, implementation
    )
    rule = jax.ffi.ffi_lowering(
        target,
        extra_attributes=partitioning.attributes(ctx, len(batch)),
        operand_output_aliases={0: 0} if overwrites else None,
    )
    return list(rule(ctx, *operands, **attributes))[:-1]


def _workspace_bytes(ctx: mlir.LoweringRuleContext, target: str, attributes: dict[str, Any]) -> int:
    avals: list[Any] = [ctx.avals_in, ctx.avals_out]
    if not partitioning.is_static(avals[0][0].shape):
        return _SYMBOLIC_WORKSPACE_BYTES
    operands, results = ([(a.dtype.name, a.shape) for a in group] for group in avals)
    plain = {name: np.asarray(value).tolist() for name, value in attributes.items()}
    return native.plan("cuda", target, operands, results, plain).workspace_bytes
