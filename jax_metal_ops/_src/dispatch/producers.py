"""Tells what made an operand, by reading the part of the program that is already lowered.

Where the producer is out of sight, as it is for the argument of an inner function, each answer is
the cautious one. A lowering rule that asks must not be cached, or it would see only placeholders.

`is_materialized` and `may_be_product` state facts, and results may depend on them. The others guess
what XLA will do, so they may decide only how fast a program runs.
"""

import math
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_metal_ops._src import compat
from jax_metal_ops._src.typing import Context, Value

# An exported program can be inlined into another, so its arguments may not be in memory.
_ARGUMENT, _EXPORTED_ARGUMENT = "argument", "argument of an exported program"
_OUR_KERNEL = "our kernel"
_MATERIALIZED = _ARGUMENT, _OUR_KERNEL
# XLA stores the results of these, and does not fuse them into the ops that read them.
_STORED = {
    *(*_MATERIALIZED, _EXPORTED_ARGUMENT, "custom_call"),
    *("dot_general", "convolution", "fft", "triangular_solve", "reduce", "reduce_window"),
    *("sort", "scatter", "while", "case", "all_reduce", "all_gather"),
}
_ARITHMETIC = {"func.call", "dot_general", "add", "multiply", "divide", "convert"}


def _name(operation: Any) -> str:
    name = operation.name.removeprefix("stablehlo.")
    if name != "custom_call":
        return name
    target = operation.attributes["call_target_name"].value
    if target == "Sharding":
        return "sdy.sharding_constraint"
    return _OUR_KERNEL if target.startswith("jax_metal_ops_") else name


def _is_view(operation: Any) -> bool:
    """Tells whether an operation only gives its operand's elements another shape or sharding."""
    if _name(operation) == "broadcast_in_dim":
        shapes = (value.type.shape for value in (operation.operands[0], operation.result))
        return len({tuple(size for size in shape if size != 1) for shape in shapes}) == 1
    return _name(operation) in ("reshape", "sdy.sharding_constraint")


def _is_whole_program(ctx: Context, function: Any) -> bool:
    """The program for one shard has a `main` too, but it becomes part of another program."""
    if isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext):
        return False
    return function.name == "func.func" and function.attributes["sym_name"].value == "main"


def _producer(ctx: Context, value: Any, through: tuple[str, ...] = ()) -> str | None:
    """Names the operation that made a value, or gives None if that is out of sight.

    It looks into called functions, through views, and through the operations named in `through`.
    """
    calls: list[Any] = []
    while True:
        if isinstance(value.owner, ir.Block):
            if not calls:
                name = _EXPORTED_ARGUMENT if compat.is_exported(ctx) else _ARGUMENT
                return name if _is_whole_program(ctx, value.owner.owner.operation) else None
            value = calls.pop().operands[ir.BlockArgument(value).arg_number]
            continue
        operation = value.owner.operation
        if operation.name == "func.call":
            callee: Any = ctx.module_context.symbol_table[operation.attributes["callee"].value]
            body = callee.regions[0].blocks[0].operations
            calls.append(operation)
            value = body[len(body) - 1].operands[ir.OpResult(value).result_number]
        elif _is_view(operation) or _name(operation) in through:
            value = operation.operands[0]
        else:
            return _name(operation)


def is_materialized(ctx: Context, value: Value) -> bool:
    """Tells whether XLA cannot compute a value again: it is an argument, or our kernel's result."""
    return _producer(ctx, value) in _MATERIALIZED


def may_be_product(ctx: Context, value: Value) -> bool:
    """Tells whether a multiplication could be the last step in computing a value. Only a
    materialized value, or a cast of one, is sure to have no such step."""
    return _producer(ctx, value, ("convert", "reduce_precision")) not in _MATERIALIZED


def is_in_memory(ctx: Context, value: Value) -> bool:
    """Guesses whether XLA would store a value anyway, and not fuse it into the op that reads it."""
    name = _producer(ctx, value)
    if name == "reduce_precision":  # This may be the fence after a sum.
        return _producer(ctx, value, ("reduce_precision",)) == "reduce"
    return name in _STORED


def is_concatenated(ctx: Context, value: Value) -> bool:
    return _producer(ctx, value) == "concatenate"


def is_fresh(value: Any) -> bool:
    """Guesses whether the program has just computed a value, and has no other use for it.

    A kernel may then overwrite it, which halves the memory that hand-written attention needs.
    Overwriting is always correct, since XLA first copies an input that is still needed. But that
    copy costs as much as a softmax.
    """
    users = 0
    while isinstance(value.owner, ir.Operation | ir.OpView) and len(list(value.uses)) == users:
        operation = value.owner.operation
        if not _is_view(operation) and _name(operation) != "transpose":
            return _name(operation) in _ARITHMETIC
        value, users = operation.operands[0], 1
    return False


def is_returned(ctx: Context) -> bool:
    """Guesses whether the result of the op that is being lowered is also the program's result.

    The guess is yes if the program returns an array of that size, and takes none as large that it
    could be combined with.
    """
    function: Any = ir.InsertionPoint.current.block.owner.operation
    if not _is_whole_program(ctx, function):
        return False
    signature = function.attributes["function_type"].value
    taken, given = (
        [math.prod(x.shape) for x in types if isinstance(x, ir.RankedTensorType)]
        for types in (signature.inputs, signature.results)
    )
    size = math.prod(compat.result_types(ctx)[0].shape)
    return size in given and size > max(taken, default=0)
