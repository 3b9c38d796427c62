"""Lets XLA split a custom call over devices, along the axes before the first reduced one.

It serves where shards.py cannot, as in an exported program. XLA's batch partitioner needs every
operand and result to have those axes at full size.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_metal_ops._src import compat
from jax_metal_ops._src.arguments import Axes, Shape
from jax_metal_ops._src.core.equation import Equation


def is_static(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in shape)


_ignores_devices = contextvars.ContextVar("ignores_devices", default=False)


@contextlib.contextmanager
def as_one_device() -> Iterator[None]:
    """For a program that is only to be read: a partitioning callback would hide its kernels."""
    token = _ignores_devices.set(True)
    try:
        yield
    finally:
        _ignores_devices.reset(token)


def may_be_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    if _ignores_devices.get():
        return False
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return bool(set(context.mesh.axis_names) - set(context.manual_axes))
    return getattr(context, "num_devices", 1) > 1


def is_for_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    return getattr(ctx.module_context.axis_context, "num_devices", None) == 1


def suits(shape: Sequence[Any], axes: Axes) -> bool:
    """Whether a call has rows, and can be split along every axis that it keeps."""
    kept = len(shape) - len(axes)
    return compat.PARTITIONS and 0 < kept == min(axes, default=kept)


def _resized(ctx: Any, value: Any, aval: Any, wanted: Any, resize: Callable[..., Array]) -> Any:
    if aval.shape == wanted.shape:
        return value
    rule = mlir.lower_fun(lambda x: resize(x, wanted.shape), False)
    return rule(ctx.replace(avals_in=[aval], avals_out=[wanted], tokens_out=None), value)[0]


def _summed_to(x: Array, shape: Shape) -> Array:
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return jnp.sum(x, axes, keepdims=True)


def over_batch_axes(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], eqn: Equation, emit: Callable[..., Any]
) -> Sequence[Any]:
    """Calls `emit` with a context, operands, and the shape of the batch axes that they all have."""
    inputs: list[Any] = list(ctx.avals_in)
    shape, outputs = inputs[0].shape, eqn.with_roles(ctx.avals_out)
    batch = shape[: min(eqn.own_axes(len(shape)), default=len(shape))] if is_static(shape) else ()
    if not may_be_partitioned(ctx):
        sums = [aval for aval, role in outputs if role.is_summed]
        while any(aval.shape[: len(batch)] != batch for aval in (*inputs, *sums)):
            batch = batch[:-1]
        return emit(ctx, operands, batch)

    def full(aval: Any) -> Any:
        return aval.update(shape=(*batch, *aval.shape[len(batch) :]))

    # An expanded operand costs less than gathering the data.
    pairs = zip(operands, inputs, strict=True)
    operands = [_resized(ctx, x, aval, full(aval), jnp.broadcast_to) for x, aval in pairs]
    expanded = [full(aval) if role.is_summed else aval for aval, role in outputs]
    results = emit(ctx.replace(avals_in=[*map(full, inputs)], avals_out=expanded), operands, batch)
    triples = zip(results, expanded, ctx.avals_out, strict=True)
    return [_resized(ctx, x, aval, wanted, _summed_to) for x, aval, wanted in triples]


def attributes(ctx: mlir.LoweringRuleContext, batch_rank: int) -> dict[str, ir.Attribute]:
    """One attribute for Shardy and one for the partitioner: either alone leaves an all-gather."""
    if not compat.PARTITIONS:
        return {}
    result = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_rank)})}
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    # Shardy's parser takes neither symbolic sizes nor 64-bit ones.
    every_size = [size for aval in avals for size in aval.shape]
    if not is_static(every_size) or max(every_size) >= 2**31:
        return result

    # Shardy's names for factors are i to z, then z_1, z_2 and so on.
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    sizes: dict[str, int] = {}

    def factors(shape: Sequence[int]) -> list[str]:
        new = {next(names): size for size in shape}
        sizes.update(new)
        return list(new)

    batch = factors(avals[0].shape[:batch_rank])
    mappings = [f"[{', '.join(batch + factors(aval.shape[batch_rank:]))}]" for aval in avals]
    count = len(ctx.avals_in)
    result["sdy.sharding_rule"] = ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({', '.join(mappings[:count])})->({', '.join(mappings[count:])}) "
        f"{{{', '.join(f'{name}={size}' for name, size in sizes.items())}}} "
        f"need_replication={{{', '.join(list(sizes)[batch_rank:])}}}, custom>"
    )
    return result
