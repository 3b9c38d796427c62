"""Lowers a pairwise op: it splits the call over the devices, and decides what runs each part."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.interpreters import mlir

from jax_metal_ops._src import compat, dispatch, sharding
from jax_metal_ops._src.formulas import Formula
from jax_metal_ops._src.typing import Aval, Choice, Context, Shape, Value, Values

from . import blocks, crossovers
from .grid import COLUMN, Pairs
from .kernels import Kernels
from .ops import LineOp, PairwiseOp, Sum

_CANDIDATES = *dispatch.KERNELS, dispatch.xla(blocks.in_blocks)


@dataclasses.dataclass(frozen=True)
class Call:
    """The only parameter of the primitive."""

    op: PairwiseOp
    formula: Formula
    grid: Shape
    implementation: Choice

    def pairs(self, operands: Sequence[Any]) -> Pairs:
        return Pairs(self.formula, operands, self.grid)


def _label(axis: int) -> str:
    return f"grid{axis}"


def labels(shape: Shape, rank: int) -> sharding.Labels:
    """Labels the axes along which devices may split an operand."""
    return tuple(_label(i - rank) if i < rank and n != 1 else None for i, n in enumerate(shape))


def _shardable(ctx: Context, call: Call) -> sharding.ShardableCall:
    op, rank, primitive = call.op, len(call.grid), ctx.primitive
    assert primitive is not None

    def result(aval: Aval) -> sharding.LabelledArray:
        kept = (
            aval.shape if isinstance(op, Sum) else (*aval.shape[: rank - 1], 1, *aval.shape[rank:])
        )
        return sharding.LabelledArray(aval, labels(kept, rank), isinstance(op, Sum))

    def on_shard(shard: sharding.Shard, *operands: Array) -> Sequence[Array]:
        names = [shard.mesh_axes([_label(axis)]) for axis in range(-rank, 0)]
        grid = tuple(
            n // lax.psum(1, own) if own else n for n, own in zip(call.grid, names, strict=True)
        )
        results = primitive.bind(*operands, call=dataclasses.replace(call, grid=grid))
        if not (isinstance(op, LineOp) and names[COLUMN]):
            return results
        results = op.offset(results, shard.position(_label(COLUMN)) * grid[COLUMN])
        return op.merged(
            lax.all_gather(results, names[COLUMN], axis=rank - 1, tiled=True), rank - 1
        )

    operands = [sharding.LabelledArray(x, labels(x.shape, rank)) for x in compat.operand_types(ctx)]
    results = list(map(result, compat.result_types(ctx)))
    on_whole = functools.partial(primitive.bind, call=call)
    description = f"{call.op} {call.implementation} {call.grid} {call.formula.digest()}"
    return sharding.ShardableCall(description, operands, results, 0, on_whole, on_shard)


def lower(ctx: Context, *values: Value, call: Call) -> Values:
    if by_shard := sharding.lowering_by_shard(ctx, lambda: _shardable(ctx, call)):
        return sharding.pinned(ctx, by_shard(*values))
    inputs, outputs = compat.operand_types(ctx), compat.result_types(ctx)
    op, types = call.op, call.pairs(inputs)
    kernels = Kernels(op, types)
    request = dispatch.Request(
        implementation=call.implementation,
        platforms=compat.platforms_of(ctx),
        is_exported=compat.is_exported(ctx),
        is_for_one_device=sharding.is_for_one_device(ctx),
        would_gather=False,
        is_computed=False,
        is_empty=0 in call.grid or any(0 in aval.shape for aval in outputs),
        dtypes=[],
        unsupported=kernels.unsupported,
        work=functools.partial(crossovers.work, op, types),
        custom_call=lambda: kernels.described(kernels.passes[0]),
    )
    (name, _, form), reason = dispatch.decide(_CANDIDATES, request)
    main = Aval(call.grid, outputs[0].dtype)
    described = (
        [functools.partial(kernels.described, each) for each in kernels.passes]
        if form is None
        else [None]
    )
    for custom_call in described:
        dispatch.record(dispatch.Record(op.name, main, str(name), reason, custom_call=custom_call))

    def compute(*operands: Array) -> Sequence[Array]:
        if form is not None:
            return form(op, call.pairs(operands), call.implementation, request.platforms)
        # Where we chose Metal and the caller did not, "auto" lets the CPU take over if Metal fails.
        may_fall_back = name == "metal" and call.implementation is None
        return kernels.run(operands, "auto" if may_fall_back else str(name))

    rule = mlir.lower_fun(sharding.with_auto_sharding(compute, inputs, outputs))
    return sharding.pinned(ctx, rule(ctx, *values))
