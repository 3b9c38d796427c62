"""Tells what made an operand, by reading the part of the program that is already lowered.

Where the producer is out of sight, as it is for the argument of an inner function, each answer is
the cautious one. A lowering rule that asks must not be cached, or it would see only placeholders.

`is_materialized`, `may_be_product` and `is_plain_arithmetic` state facts, and results may depend on
them. The others guess what XLA will do, so they may decide only how fast a program runs.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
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
# XLA may simplify any of these to one of its operands, as it does a sum with a constant zero.
_MAY_VANISH = {"convert", "reduce_precision", "broadcast_in_dim", "add", "subtract", "select"}
_ELEMENTWISE = {*_MAY_VANISH, "multiply", "divide", "negate", "maximum", "minimum", "tanh"}
_DEEPEST = 6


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


class _Source(NamedTuple):
    name: str | None  # It is None if the operation is out of sight.
    operation: Any = None
    calls: tuple[Any, ...] = ()  # These calls lead to the function that the operation is in.


def _source(ctx: Context, value: Any, through: Collection[str], calls: tuple[Any, ...]) -> _Source:
    """Finds the operation that made a value.

    It looks into called functions, through views, and through the operations named in `through`.
    """
    while True:
        if isinstance(value.owner, ir.Block):
            if not calls:
                name = _EXPORTED_ARGUMENT if compat.is_exported(ctx) else _ARGUMENT
                return _Source(
                    name if _is_whole_program(ctx, value.owner.owner.operation) else None
                )
            value, calls = calls[-1].operands[ir.BlockArgument(value).arg_number], calls[:-1]
            continue
        operation = value.owner.operation
        if operation.name == "func.call":
            callee: Any = ctx.module_context.symbol_table[operation.attributes["callee"].value]
            body = callee.regions[0].blocks[0].operations
            calls = (*calls, operation)
            value = body[len(body) - 1].operands[ir.OpResult(value).result_number]
        elif _is_view(operation) or _name(operation) in through:
            value = operation.operands[0]
        else:
            return _Source(_name(operation), operation, calls)


def _producer(ctx: Context, value: Any, through: Collection[str] = ()) -> str | None:
    return _source(ctx, value, through, ()).name


def _sources(
    ctx: Context, value: Any, through: Collection[str], calls: tuple[Any, ...] = (), depth: int = 0
) -> Iterator[_Source]:
    """Finds the operations that the numbers in a value come from.

    It follows all the operands of each operation named in `through`. At a fixed depth it stops, and
    gives that operation itself.
    """
    source = _source(ctx, value, (), calls)
    if source.name not in through or depth == _DEEPEST:
        yield source
        return
    first = 1 if source.name == "select" else 0  # A condition gives the result no numbers.
    for operand in list(source.operation.operands)[first:]:
        yield from _sources(ctx, operand, through, source.calls, depth + 1)


def is_materialized(ctx: Context, value: Value) -> bool:
    """Tells whether XLA cannot compute a value again: it is an argument, or our kernel's result."""
    return _producer(ctx, value) in _MATERIALIZED


def _adds_products(source: _Source) -> bool:
    """Tells whether an operation is a matrix product that sums more than one term."""
    if source.name != "dot_general":
        return False
    numbers = stablehlo.DotDimensionNumbers(source.operation.attributes["dot_dimension_numbers"])
    shape = source.operation.operands[0].type.shape
    return any(shape[axis] > 1 for axis in numbers.lhs_contracting_dimensions)


def may_be_product(ctx: Context, value: Value) -> bool:
    """Tells whether a multiplication could be the last step in computing a value."""
    sources = _sources(ctx, value, _MAY_VANISH)
    return not all(x.name in (*_MATERIALIZED, "constant") or _adds_products(x) for x in sources)


def is_plain_arithmetic(ctx: Context, value: Value) -> bool:
    """Tells whether only sums and products, and no cast, lead from materialized values to this."""
    sources = _sources(ctx, value, {"broadcast_in_dim", "add", "subtract", "multiply"})
    return all(x.name in (*_MATERIALIZED, "constant") for x in sources)


def follows_matrix_product(ctx: Context, value: Any) -> bool:
    """Guesses whether a value is a matrix product, or comes from one by elementwise arithmetic."""
    products = filter(_adds_products, _sources(ctx, value, {*_ELEMENTWISE, "transpose"}))
    size = math.prod(value.type.shape)
    return any(math.prod(x.operation.result.type.shape) == size for x in products)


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


def _program_sizes(ctx: Context, side: Literal["inputs", "results"]) -> list[int] | None:
    """Gives the sizes of the arrays that the program takes, or of those that it returns. They are
    not known inside an inner function, or in a program that is being exported."""
    function: Any = ir.InsertionPoint.current.block.owner.operation
    if not _is_whole_program(ctx, function) or compat.is_exported(ctx):
        return None
    types = getattr(function.attributes["function_type"].value, side)
    return [math.prod(x.shape) for x in types if isinstance(x, ir.RankedTensorType)]


def is_returned(ctx: Context) -> bool:
    """Guesses whether the result of the op that is being lowered is also the program's result.

    The guess is yes if the program returns an array of that size, and takes none as large that it
    could be combined with.
    """
    taken, given = _program_sizes(ctx, "inputs") or [], _program_sizes(ctx, "results") or []
    size = compat.result_types(ctx)[0].size
    return size in given and size > max(taken, default=0)


def is_broadcast_back(ctx: Context) -> bool:
    """Guesses whether a reduction's result is combined with its input, as in `x - mean(x)`.

    The guess is yes if the program returns an array of the input's size, or if we cannot tell.
    """
    given = _program_sizes(ctx, "results")
    return given is None or compat.operand_types(ctx)[0].size in given
