"""Lowers an op's primitive: it asks `dispatch.decide` what should run, and emits that."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax.interpreters import mlir

from jax_metal_ops._src import compat, dispatch, sharding
from jax_metal_ops._src.dispatch import producers
from jax_metal_ops._src.typing import Array, Aval, Context, Value, Values

from . import axes, custom_call
from .equation import Equation, Neighbours


class _Lowering:
    """Holds what is known about one call while it is lowered."""

    def __init__(self, ctx: Context, values: Values, eqn: Equation):
        self.ctx, self.values, self.eqn, self.op = ctx, values, eqn, eqn.op
        self.inputs, self.outputs = compat.operand_types(ctx), compat.result_types(ctx)
        self.avals = [*self.inputs, *self.outputs]
        self.types = eqn.operands(self.inputs)
        self.named = eqn.named_axes([aval.ndim for aval in self.avals])
        self.main = 0 if eqn.has_input else len(values)
        self.core_axes = eqn.core_axes(self.named[self.main])
        self.are_summed = [axes.is_summed(own) for own in self.named[len(values) :]]
        self.neighbours = eqn.neighbours or self.find_neighbours()

    def find_neighbours(self) -> Neighbours:
        if not self.eqn.has_input:
            return Neighbours(not producers.is_returned(self.ctx), False)
        full = (x for x, own in zip(self.values, self.named, strict=False) if own == self.named[0])
        is_computed = not all(producers.is_in_memory(self.ctx, x) for x in full)
        follows = producers.follows_matrix_product(self.ctx, self.values[0])
        if follows and self.outputs[0].shape == self.inputs[0].shape:
            follows = not producers.is_returned(self.ctx)  # Such a result is in memory anyway.
        is_fresh = producers.is_fresh(self.values[0])
        is_broadcast_back = producers.is_broadcast_back(self.ctx)
        is_guarded = producers.may_be_product(self.ctx, self.values[0])
        return Neighbours(is_computed, is_fresh, follows, is_broadcast_back, is_guarded)

    def work(self) -> dispatch.Work:
        return self.op.work(self.types, self.eqn.params)._replace(
            follows_product=self.neighbours.follows_product,
            is_broadcast_back=self.neighbours.is_broadcast_back,
            is_guarded=self.neighbours.is_guarded,
        )

    def request(self, can_run_by_shard: bool) -> dispatch.Request:
        ctx, op, params = self.ctx, self.op, self.eqn.params
        dtypes = [aval.dtype for aval in (self.inputs[0], *self.outputs)]
        is_batched = sharding.splits_every_batch_axis(self.avals[self.main].ndim, self.core_axes)
        return dispatch.Request(
            implementation=params.implementation,
            platforms=compat.platforms_of(ctx),
            is_exported=compat.is_exported(ctx),
            is_for_one_device=sharding.is_for_one_device(ctx),
            would_gather=sharding.may_be_partitioned(ctx) and not (can_run_by_shard or is_batched),
            is_computed=self.neighbours.is_computed,
            is_empty=any(0 in aval.shape for aval in self.avals),
            dtypes=dtypes if op.kernel_dtype is None else [op.kernel_dtype],
            unsupported=functools.partial(op.unsupported, self.types, params),
            work=self.work,
            custom_call=functools.partial(custom_call.described, ctx, self.eqn),
        )

    def lower(self) -> Values:
        ctx, op, params = self.ctx, self.op, self.eqn.params
        by_shard = sharding.lowering_by_shard(ctx, self.shardable_call)
        request = self.request(can_run_by_shard=by_shard is not None)
        (name, _, form), reason = dispatch.decide(op.candidates(self.types, params), request)
        if by_shard and (form is None or op.xla_gathers):
            # Each shard's call makes its own decision, from its own size.
            return by_shard(*self.values)
        if name is not None:
            along = None if op.counts_elements else self.eqn.axes
            kernel = request.custom_call if form is None else None
            what = op.name, self.avals[self.main]
            dispatch.record(dispatch.Record(*what, name, reason, along, op.is_derivative, kernel))
        if form is not None:
            return self.through(form, name)
        # If Metal fails halfway, the CPU kernels need the input as it was.
        overwrites = self.neighbours.is_fresh and name != "metal"
        overwrites = overwrites and op.may_overwrite(self.types, params, request.is_computed)
        attributes = self.eqn.attributes(
            custom_call.implementation_attribute(str(name), params.implementation)
        )
        emit = functools.partial(
            custom_call.emit_call, op.target, attributes, overwrites=overwrites
        )
        return sharding.over_batch_axes(ctx, self.values, self.core_axes, self.are_summed, emit)

    def through(self, form: Callable[..., Sequence[Array]], name: str | None) -> Values:
        """Lowers a form that is written in JAX, for the implementation of that name."""

        def compute(*arrays: Array) -> Sequence[Array]:
            return form(self.eqn.operands(arrays), self.eqn.params)

        rule = mlir.lower_fun(sharding.with_auto_sharding(compute, self.inputs, self.outputs))
        if name == "cudnn":  # JAX calls cuDNN through `custom_partitioning`.
            return rule(sharding.with_devices(self.ctx, jax.devices()[:1]), *self.values)
        if name == "xla" and self.op.counts_elements:
            with compat.enable_x64(True):
                return rule(compat.with_long_sizes(self.ctx), *self.values)
        return rule(self.ctx, *self.values)

    def shardable_call(self) -> sharding.ShardableCall:
        eqn = dataclasses.replace(self.eqn, neighbours=self.neighbours)
        primitive = self.ctx.primitive
        assert primitive is not None

        def labelled(aval: Aval, own: sharding.Labels, is_summed: bool) -> sharding.LabelledArray:
            labels = (x if n > 1 else None for x, n in zip(own, aval.shape, strict=True))
            return sharding.LabelledArray(aval, tuple(labels), is_summed)

        count = len(self.inputs)
        are_summed = [False] * count + self.are_summed
        arrays = list(map(labelled, self.avals, axes.split_labels(self.op, self.named), are_summed))
        # The op works along its `axes`, and along any axis that a result lacks but does not sum.
        every = dict.fromkeys(filter(None, (label for x in arrays for label in x.labels)))
        whole = [x.labels for x in arrays[count:] if not x.is_summed]
        along: list[int | str] = [x for x in every if any(x not in own for own in whole)]
        along += eqn.axes or ()

        def on_shard(shard: sharding.Shard, *operands: Array) -> Sequence[Array]:
            params = eqn.params.for_shard(shard.shape)
            if shard.mesh_axes(along):
                return eqn.op.across_shards(shard, eqn.operands(operands), params)
            return primitive.bind(*operands, eqn=dataclasses.replace(eqn, params=params))

        on_whole = functools.partial(primitive.bind, eqn=self.eqn)
        return sharding.ShardableCall(
            repr(eqn), arrays[:count], arrays[count:], self.main, on_whole, on_shard
        )


def lower(ctx: Context, *values: Value, eqn: Equation) -> Values:
    return sharding.pinned(ctx, _Lowering(ctx, values, eqn).lower())
