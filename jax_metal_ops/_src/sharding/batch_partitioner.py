"""Lets XLA's batch partitioner split a custom call along its leading axes.

This serves where by_shard.py cannot, as in an exported program. It can split only the axes before
the first one that the op works along, and it needs every array to have those at their full size.
"""

import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_metal_ops._src import compat
from jax_metal_ops._src.arguments import is_static
from jax_metal_ops._src.typing import Array, Aval, Axes, Context, Shape, Value, Values

from .context import may_be_partitioned

Emit = Callable[[Context, Values, Shape], Values]


def splits_every_batch_axis(rank: int, core_axes: Sequence[int]) -> bool:
    """Tells whether a call has batch axes, and all of them come before the axes it works along."""
    kept = rank - len(core_axes)
    return compat.PARTITIONS and 0 < kept == min(core_axes, default=kept)


def _resized(
    ctx: Context, value: Value, aval: Aval, wanted: Aval, resize: Callable[[Array, Shape], Array]
) -> Value:
    if aval.shape == wanted.shape:
        return value
    rule = mlir.lower_fun(lambda x: resize(x, wanted.shape), False)
    return rule(ctx.replace(avals_in=[aval], avals_out=[wanted], tokens_out=None), value)[0]


def _summed_to(x: Array, shape: Shape) -> Array:
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return jnp.sum(x, axes, keepdims=True)


def over_batch_axes(
    ctx: Context, operands: Values, core_axes: Axes, are_summed: Sequence[bool], emit: Emit
) -> Values:
    """Calls `emit` with a context, the operands, and the shape of the batch axes that all share.

    `are_summed` tells which results add up their terms along the axes where they have size 1.
    """
    inputs, outputs = compat.operand_types(ctx), compat.result_types(ctx)
    shape = inputs[0].shape
    batch = shape[: min(core_axes, default=len(shape))] if is_static(shape) else ()
    if not may_be_partitioned(ctx):
        may_broadcast = [*inputs, *itertools.compress(outputs, are_summed)]
        while any(aval.shape[: len(batch)] != batch for aval in may_broadcast):
            batch = batch[:-1]
        return emit(ctx, operands, batch)

    def full(aval: Aval) -> Aval:
        return aval.update(shape=(*batch, *aval.shape[len(batch) :]))

    # Expanding an operand that broadcasts costs less than gathering the main array.
    pairs = zip(operands, inputs, strict=True)
    operands = [_resized(ctx, x, aval, full(aval), jnp.broadcast_to) for x, aval in pairs]
    expanded = [full(x) if summed else x for x, summed in zip(outputs, are_summed, strict=True)]
    results = emit(ctx.replace(avals_in=[*map(full, inputs)], avals_out=expanded), operands, batch)
    triples = zip(results, expanded, outputs, strict=True)
    return [_resized(ctx, x, aval, wanted, _summed_to) for x, aval, wanted in triples]


def partitioning_attributes(ctx: Context, batch_rank: int) -> dict[str, ir.Attribute]:
    """Gives one attribute for Shardy and one for the partitioner. With either alone, XLA
    gathers."""
    if not compat.PARTITIONS:
        return {}
    result = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_rank)})}
    avals = [*compat.operand_types(ctx), *compat.result_types(ctx)]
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
