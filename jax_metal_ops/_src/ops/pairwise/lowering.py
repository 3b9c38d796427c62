"""Lowers a pairwise op: it splits the call over the devices, and decides what runs each part."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array, lax
from jax.interpreters import mlir

from jax_metal_ops._src import arguments, compat, dispatch, primitives, sharding
from jax_metal_ops._src.formulas import Formula
from jax_metal_ops._src.typing import Aval, Choice, Context, Shape, Value, Values

from . import blocks, crossovers, regrouping
from .grid import COLUMN, ROW, Pairs
from .kernels import Kernels
from .ops import LineOp, PairwiseOp, Sum

_CANDIDATES = *dispatch.KERNELS, dispatch.xla(blocks.in_blocks)


class Origin(NamedTuple):
    """What the user asked for. Only `explain` needs the last two fields."""

    implementation: Choice
    axis: int = 1  # If the user reduces axis 0, the grid has its rows and columns swapped.
    is_derivative: bool = False


@dataclasses.dataclass(frozen=True)
class Call:
    """The only parameter of the primitive."""

    op: PairwiseOp
    formula: Formula
    grid: Shape
    origin: Origin
    is_in_parts: bool = False  # Its last two batch axes are there for XLA to split.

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
    description = f"{call.op} {call.origin} {call.grid} {call.formula.digest()}"
    return sharding.ShardableCall(description, operands, results, 0, on_whole, on_shard)


def _record(call: Call, result: Aval, implementation: str, reason: str) -> dispatch.Record:
    *batch, rows, columns = call.grid
    _, axis, is_derivative = call.origin
    main = Aval((*batch, rows, columns) if axis else (*batch, columns, rows), result.dtype)
    along = (len(batch) + axis,)
    return dispatch.Record(call.op.name, main, implementation, reason, along, is_derivative)


def _rewritten(ctx: Context, call: Call) -> Callable[..., Sequence[Array]] | None:
    """Gives the call in terms of one on a better grid, if there is such a grid."""
    op, types, primitive = call.op, call.pairs(compat.operand_types(ctx)), ctx.primitive
    assert primitive is not None

    def run(op: PairwiseOp, pairs: Pairs, is_in_parts: bool = False) -> Sequence[Array]:
        new = Call(op, call.formula, pairs.grid, call.origin, is_in_parts)
        return primitive.bind(*pairs.operands, call=new)

    if call.is_in_parts or 0 in call.grid:
        return None
    if len(groups := regrouping.groups_of(op, types)) < types.rank:
        return lambda *operands: regrouping.joined(op, call.pairs(operands), groups, run)
    if (devices := sharding.device_count(ctx)) == 1 or not arguments.is_static(call.grid):
        return None
    parts = math.gcd(call.grid[ROW], devices), math.gcd(call.grid[COLUMN], devices)
    run_parts = functools.partial(run, is_in_parts=True)
    return lambda *operands: regrouping.in_parts(op, call.pairs(operands), parts, run_parts)


def _decided(ctx: Context, call: Call) -> Callable[..., Sequence[Array]]:
    op, types = call.op, call.pairs(compat.operand_types(ctx))
    kernels, named = Kernels(op, types, call.is_in_parts), call.origin.implementation
    request = dispatch.Request(
        implementation=named,
        platforms=compat.platforms_of(ctx),
        is_exported=compat.is_exported(ctx),
        is_for_one_device=sharding.is_for_one_device(ctx),
        would_gather=False,
        is_computed=False,
        is_empty=kernels.is_empty,
        dtypes=[],
        unsupported=kernels.unsupported,
        work=functools.partial(crossovers.work, op, types),
        custom_call=lambda: kernels.described(kernels.passes[0]),
    )
    skips_metal = named is None and not (request.is_exported or crossovers.suits_metal(op, types))
    candidates = [x for x in _CANDIDATES if not (skips_metal and x.implementation == "metal")]
    (name, _, form), reason = dispatch.decide(candidates, request)
    record = _record(call, compat.result_types(ctx)[0], str(name), reason)
    if form is not None:
        dispatch.record(record)
        return lambda *operands: form(
            op, call.pairs(operands), named, request.platforms, call.is_in_parts
        )
    for each in kernels.passes:
        dispatch.record(record._replace(custom_call=functools.partial(kernels.described, each)))
    attribute = primitives.implementation_attribute(str(name), named)
    return lambda *operands: kernels.run(operands, attribute)


def lower(ctx: Context, *values: Value, call: Call) -> Values:
    rule = (
        None if call.is_in_parts else sharding.lowering_by_shard(ctx, lambda: _shardable(ctx, call))
    )
    if rule is None:
        function = _rewritten(ctx, call) or _decided(ctx, call)
        types = compat.operand_types(ctx), compat.result_types(ctx)
        rule = functools.partial(mlir.lower_fun(sharding.with_auto_sharding(function, *types)), ctx)
    return sharding.pinned(ctx, rule(*values))
