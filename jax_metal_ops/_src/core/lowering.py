"""Chooses what a primitive lowers to: a custom call, one for each shard, or plain JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.interpreters import mlir

from jax_metal_ops._src import compat
from jax_metal_ops._src.backends import kernel_obstacle, refuse_kernels
from jax_metal_ops._src.core import (
    choice,
    custom_call,
    in_place,
    journal,
    origins,
    partitioning,
    placement,
    shards,
)
from jax_metal_ops._src.core.choice import Verdict
from jax_metal_ops._src.core.equation import FIELDS, Equation, Role
from jax_metal_ops._src.core.op import Op

_FOR_METAL = Verdict(True, "it has the size from which Metal wins")


class Origin(NamedTuple):
    """Of a call's arrays. A shard is told that of the whole ones, which it cannot see."""

    is_computed: bool
    is_fresh: bool


def _origin(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], eqn: Equation) -> Origin:
    data = [x for x, role in zip(operands, eqn.roles, strict=True) if role.is_data]
    if not data:
        return Origin(not origins.is_returned(ctx), False)
    is_computed = not all(origins.is_in_memory(ctx, x) for x in data)
    return Origin(is_computed, in_place.is_fresh(operands[0]))


def _verdict(
    platform: str | None, ctx: mlir.LoweringRuleContext, eqn: Equation, origin: Origin
) -> Verdict:
    op, types, implementation = eqn.op, eqn.spread(ctx.avals_in), eqn.params["implementation"]
    avals: list[Any] = [ctx.avals_in[0], *ctx.avals_out]
    dtypes = [aval.dtype if op.kernel_dtype is None else op.kernel_dtype for aval in avals]
    if implementation is None and origins.is_saved(ctx):
        return Verdict(False, "an exported program should run without this package")
    if reason := kernel_obstacle(implementation, platform, dtypes):
        return Verdict(False, reason)
    if any(x is not None and 0 in x.shape for x in (*types, *avals)):
        return Verdict(False, "an array is empty")
    wants_gpu = platform == "cuda" or implementation == "metal"
    if lacking := op.obstacle(wants_gpu, *types, **eqn.params):
        refuse_kernels(implementation, lacking)
        return Verdict(False, f"there is no kernel for {lacking}")
    if implementation:
        return Verdict(True, "the call names it")
    # The handler will choose by the same sizes.
    may_take_metal = platform == "cpu" and not op.detour(*types, **eqn.params)
    if may_take_metal and custom_call.tries_metal(ctx, eqn):
        return _FOR_METAL
    work = op.work(*types, **eqn.params)
    return choice.decide(choice.table_for(platform), work, origin.is_computed)


def _portable_form(op: Op, platform: str | None, *types: Any, **params: Any) -> Callable[..., Any]:
    return (platform == "cuda" and op.cuda_form(*types, **params)) or op.portable


def lower(
    platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any
) -> Sequence[Any]:
    told = params.pop("origin", None)
    eqn = Equation(**params)
    origin = told or _origin(ctx, operands, eqn)
    op, params, types = eqn.op, eqn.params, eqn.spread(ctx.avals_in)
    implementation = params["implementation"]
    main: Any = ctx.avals_in[0] if eqn.roles[0].is_data else ctx.avals_out[0]

    def through(function: Callable[..., Any], ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
        def compute(*arrays: Array) -> Sequence[Array]:
            return function(*eqn.spread(arrays), **params)

        rule = mlir.lower_fun(placement.untyped(compute, ctx.avals_in, ctx.avals_out))
        return rule(ctx, *operands)

    def note(implementation: Any, reason: str) -> None:
        axes = params.get("axes") if FIELDS not in eqn.roles else None
        journal.note(op.name, main, implementation, reason, axes, op.is_derivative)

    def portable(reason: str) -> Sequence[Any]:
        on_mps = compat.platforms_of(ctx) == ("mps",) and not origins.is_saved(ctx)
        if on_mps and not implementation and (form := op.mps_form(*types, **params)):
            note("mps", "the jax-mps plugin has a fused kernel with the same meaning")
            return through(form, ctx)
        note("xla", reason)
        form = _portable_form(op, platform, *types, **params)
        if FIELDS not in eqn.roles:
            return through(form, ctx)
        with compat.enable_x64(True):
            return through(form, compat.with_long_sizes(ctx))

    verdict = _verdict(platform, ctx, eqn, origin)
    by_shard = (verdict.takes_kernel or op.xla_gathers) and shards.can_split(ctx)
    if by_shard and (results := shards.lower(ctx, operands, _by_shard(ctx, eqn, main, origin))):
        return results
    if not verdict.takes_kernel:
        return portable(verdict.reason)
    is_split = partitioning.may_be_partitioned(ctx)
    if is_split and not (implementation or partitioning.suits(main.shape, eqn.own_axes(main.ndim))):
        return portable("XLA can split the plain form, where it would gather for the kernel")

    alone = partitioning.is_for_one_device(ctx)
    if alone and not implementation and (form := op.cudnn_form(platform, *types, **params)):
        note("cudnn", "it is faster here, and has the same meaning")
        return through(form, shards.with_devices(ctx, jax.devices()[:1]))
    if detour := op.detour(*types, **params):
        return through(detour, ctx)
    overwrites = origin.is_fresh and op.may_overwrite(origin.is_computed, *types, **params)
    overwrites = overwrites and in_place.is_safe(platform, implementation)
    kernels = "metal" if verdict is _FOR_METAL else platform
    note(implementation or kernels, verdict.reason)
    return custom_call.emit(ctx, operands, eqn, platform, overwrites)


def _by_shard(ctx: Any, eqn: Equation, main: Any, origin: Origin) -> shards.Call:
    op, params, roles, shape = eqn.op, eqn.params, eqn.roles, main.shape
    axes, splittable = params.get("axes", ()), eqn.splittable(len(shape))

    def part(aval: Any, role: Role) -> shards.Part:
        if role.is_reduced:
            kept = (axis for axis in range(len(shape)) if axis not in axes)
            return shards.Part(aval.shape, (*kept, None)[: aval.ndim])
        ties = (
            tie if tie is not None and tie in splittable and (n > 1 or shape[tie] == 1) else None
            for tie, n in zip(role.ties(aval.ndim), aval.shape, strict=True)
        )
        return shards.Part(aval.shape, tuple(ties), role.is_summed)

    on_whole = functools.partial(ctx.primitive.bind, op=op, present=eqn.present, **params)

    def on_shard(shard: shards.Shard, *operands: Array) -> Sequence[Array]:
        own = {"shape": shard.shape} if "shape" in params else {}
        if shard.across(axes):
            return op.across_shards(shard, *eqn.spread(operands), **params | own)
        return on_whole(*operands, origin=origin, **own)

    operands = list(map(part, ctx.avals_in, roles))
    results = [part(*each) for each in eqn.with_roles(ctx.avals_out)]
    description = repr((op, eqn.present, origin, sorted(params.items())))
    return shards.Call(description, main, roles[0].is_data, operands, results, on_whole, on_shard)
