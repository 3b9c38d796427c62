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
from jax_metal_ops._src.sides import split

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
    size = _workspace_bytes(ctx, op, axes, sides) if splits else 0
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


def _workspace_bytes(
    ctx: mlir.LoweringRuleContext, op: str, axes: Axes, names: tuple[str, ...]
) -> int:
    (x, *_), sides = split(ctx.avals_in, names)
    if not partitioning.is_static(x.shape):
        return _SYMBOLIC_WORKSPACE_BYTES
    results: list[Any] = [*ctx.avals_out]
    options = {name: getattr(sides, name).shape for name in names}
    if native.op_info(op).indexed:
        options["index"] = results.pop().dtype.name
    if results:
        options["output"] = results[0].dtype.name
    return native.plan("cuda", op, x.dtype.name, x.shape, axes, **options).workspace_bytes
