"""Chooses what a primitive lowers to: a custom call, one for each shard, or plain JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.interpreters import mlir

from jax_metal_ops._src.core import compat, custom_call, in_place, partitioning, placement, shards
from jax_metal_ops._src.core.equation import Equation
from jax_metal_ops._src.core.implementations import uses_kernel


def lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any
) -> Sequence[Any]:
    # A shard is told what in_place.py found for the whole array.
    fresh = params.pop("fresh", False) or in_place.is_fresh(operands[0])
    eqn = Equation(**params)
    op, params, types = eqn.op, eqn.params, eqn.spread(ctx.avals_in)
    implementation = params["implementation"]
    avals: list[Any] = [ctx.avals_in[0], *ctx.avals_out]
    main = avals[0] if eqn.roles[0].is_data else avals[1]

    def through(function: Callable[..., Any], ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
        def compute(*arrays: Array) -> Sequence[Array]:
            return function(*eqn.spread(arrays), **params)

        rule = mlir.lower_fun(placement.untyped(compute, ctx.avals_in, ctx.avals_out))
        return rule(ctx, *operands)

    def portable() -> Sequence[Any]:
        if not any(role.holds_fields for role in eqn.roles):
            return through(op.portable, ctx)
        with compat.enable_x64(True):
            return through(op.portable, compat.with_long_sizes(ctx))

    dtypes = [aval.dtype if op.kernel_dtype is None else op.kernel_dtype for aval in avals]
    if not uses_kernel(implementation, platform, dtypes) or any(0 in x.shape for x in avals):
        return portable()

    if partitioning.may_be_partitioned(ctx):
        if compat.PARTITIONS and partitioning.is_static(main.shape):
            call = _by_shard(ctx, eqn, main, fresh)
            if results := shards.lower(ctx, operands, call):
                return results
        # XLA can split the plain form along any axis, where it would gather for the kernel.
        if implementation is None and not partitioning.suits(main.shape, params["axes"]):
            return portable()

    if detour := op.detour(*types, **params):
        return through(detour, ctx)
    overwrites = fresh and op.may_overwrite(*types) and in_place.is_safe(platform, implementation)
    return custom_call.emit(ctx, operands, eqn, platform, overwrites)


def _by_shard(ctx: Any, eqn: Equation, main: Any, fresh: bool) -> shards.Call:
    op, params, roles, shape = eqn.op, eqn.params, eqn.roles, main.shape
    kept = [axis for axis in range(len(shape)) if axis not in params["axes"]]
    splittable = kept if op.takes_whole_lines else range(len(shape))

    def tied(aval: Any, holds_fields: bool = False) -> shards.Ties:
        sizes = (*aval.shape[:-1], None) if holds_fields else aval.shape
        return tuple(i if i in splittable and n == shape[i] else None for i, n in enumerate(sizes))

    on_whole = functools.partial(ctx.primitive.bind, op=op, present=eqn.present, **params)

    def on_shard(shard: shards.Shard, *operands: Array) -> Sequence[Array]:
        own = {"shape": shard.shape} if "shape" in params else {}
        if shard.across(params["axes"]):
            return op.across_shards(shard, *eqn.spread(operands), **params | own)
        return on_whole(*operands, fresh=fresh, **own)

    operands = [tied(x, role.holds_fields) for x, role in zip(ctx.avals_in, roles, strict=True)]
    outputs = eqn.with_reduced(ctx.avals_out)
    results = [(*kept, None)[: x.ndim] if reduced else tied(x) for x, reduced in outputs]
    description = repr((op, eqn.present, fresh, sorted(params.items())))
    return shards.Call(description, main, roles[0].is_data, operands, results, on_whole, on_shard)
