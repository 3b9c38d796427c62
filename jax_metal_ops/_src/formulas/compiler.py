"""Translates a formula to a program, by running it on arrays of symbolic scalars."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import _jax_metal_ops as native
import numpy as np

from jax_metal_ops._src import arguments, compat, dtypes

from . import elementwise, float_bits, indexing, program, small_arrays
from .builder import Builder, Scalar, Unsupported, too_large
from .float_bits import Bits
from .graph import Formula, Node, Type, expansion
from .indexing import Table
from .program import SHARED, Program
from .small_arrays import Context, array_of, each

Values = np.ndarray | Table | Bits
_RULES = small_arrays.RULES | indexing.RULES
_MOST_TURNS = 256


def _missing(name: str) -> Unsupported:
    return Unsupported(f"the operation {name} in a formula")


def _expanded(builder: Builder, x: Values) -> np.ndarray:
    if isinstance(x, Bits):
        raise _missing(float_bits.BITCAST)
    if not isinstance(x, Table):
        return np.asarray(x, object)
    if (size := math.prod(x.shape)) > native.max_formula_steps:
        raise too_large()
    return array_of([x.entry(builder, place) for place in range(size)], x.shape)


def _translate(builder: Builder, formula: Formula, inputs: Sequence[Values]) -> list[Values]:
    def apply(node: Node, operands: Sequence[Values]) -> Sequence[Values]:
        if node.rule:
            return _translate(builder, node.bodies[0], operands)
        if body := expansion(node, formula.types):
            return _translate(builder, body, operands)
        if node.name == "optimization_barrier":
            return operands
        if node.name == "cond":
            return _select_branch(builder, node, operands)
        if node.name == "scan":
            return _unroll(builder, node, operands)
        types = [formula.types[i] for i in node.operands]
        context = Context(builder, node.params, types, formula.types[node.results[0]])
        results = _primitive(context, node.name, operands)
        if builder.float_bits == 64 and context.result.dtype == np.float32:
            return [each(_as_f32, _expanded(builder, x)) for x in results]
        return results

    return formula.evaluate(inputs, apply)


def _as_f32(x: Scalar) -> Scalar:
    """An f32 value in a program of f64 must lose its extra digits, and overflow where f32 does."""
    is_rounded = x.statement.name in ("float_input", "float_read", "round_to_f32")
    return x if is_rounded and abs(x.factor) == 1 else x.step("round_to_f32")


def _primitive(c: Context, name: str, operands: Sequence[Values]) -> Sequence[Values]:
    expand = functools.partial(_expanded, c.builder)
    if operands and float_bits.takes(c, name, first := operands[0]):
        first = first if isinstance(first, Bits) else expand(first)
        if (result := float_bits.apply(c, name, first, [*map(expand, operands[1:])])) is None:
            raise _missing(float_bits.BITCAST)
        return [result]
    given = [x.dtype for x in c.operands]
    rule = given and elementwise.rule_for(c.builder, name, given, c.params)
    if not rule and name not in _RULES:
        raise _missing(name)
    if c.result.size > native.max_formula_steps:
        raise too_large()
    if rule:
        return [each(rule, *map(expand, operands))]
    tables = int(name in indexing.READS and isinstance(operands[0], Table))
    results = _RULES[name](c, *operands[:tables], *map(expand, operands[tables:]))
    return results if isinstance(results, list) else [results]


def _select_branch(builder: Builder, node: Node, operands: Sequence[Values]) -> list[Values]:
    """Computes every branch, as `vmap` would."""
    branches = [_translate(builder, body, operands[1:]) for body in node.bodies]
    expand = functools.partial(_expanded, builder)
    return [
        each(elementwise.selected, *map(expand, (operands[0], *xs)))
        for xs in zip(*branches, strict=True)
    ]


def _unroll(builder: Builder, node: Node, operands: Sequence[Values]) -> list[Values]:
    """Writes out a loop of known length, such as those of `fori_loop` and `polyval`."""
    (body,), length = node.bodies, node.params["length"]
    if not (isinstance(length, int) and 0 < length <= _MOST_TURNS):
        raise Unsupported(f"a loop of {length} turns in a formula")
    fixed, carried = compat.scan_counts(node.params)
    carry = operands[fixed : fixed + carried]
    sliced = [_expanded(builder, x) for x in operands[fixed + carried :]]
    order = -1 if node.params["reverse"] else 1
    turns = []
    for i in range(length)[::order]:
        given = [*operands[:fixed], *carry, *(x[i, ...] for x in sliced)]
        results = _translate(builder, body, given)
        carry = results[:carried]
        turns.append([_expanded(builder, x) for x in results[carried:]])
    return [*carry, *(np.stack(xs[::order]) for xs in zip(*turns, strict=True))]


def _builder_for(formula: Formula) -> Builder:
    """The program's floats and ints are as wide as the widest in the formula."""
    inner = (types[i] for node, types in formula.all_nodes() for i in node.results)
    every = {*formula.input_types, *inner}
    for shape, dtype in every:
        elementwise.check_dtype(dtype)
        if not arguments.is_static(shape):
            raise Unsupported("a symbolic size inside a formula")
    wide = [each.dtype for each in every if each.dtype.itemsize == 8]
    return Builder(64 if wide else 32, 64 if any(map(dtypes.is_float, wide)) else 32)


def _results(
    builder: Builder, formula: Formula, groups: Sequence[int], tables_have_fields: bool = True
) -> list[Scalar]:
    def value(number: int, type_: Type, group: int) -> Values:
        table = Table(number, type_.shape, dtypes.is_float(type_.dtype))
        return (
            table._replace(has_fields=tables_have_fields)
            if group == SHARED
            else _expanded(builder, table)
        )

    typed = enumerate(zip(formula.input_types, groups, strict=True))
    outputs = _translate(builder, formula, [value(i, *each) for i, each in typed])
    return [scalar for x in outputs for scalar in _expanded(builder, x).flat]


def compile_formula(formula: Formula, groups: Sequence[int], *, is_summed: bool) -> Program:
    """Compiles a formula whose inputs are in these groups, or raises `Unsupported`.

    The program's results are the entries of the formula's outputs, in order. If they are to be
    summed, the program leaves out any factor that can as well be applied to the sum.
    """
    builder = _builder_for(formula)
    results = _results(builder, formula, groups)
    factors = [x.factor if is_summed else 1 for x in results]
    steps = [x.index if is_summed else builder.without_factor(x).index for x in results]
    return program.assemble(builder, steps, factors, formula.input_types, groups)


class Place(NamedTuple):
    """An input's entries are the words of a group from `start` on."""

    group: int
    start: int


def compile_in_place(formula: Formula, places: Sequence[Place], most_steps: int) -> np.ndarray:
    """Gives the encoded program for inputs that the caller has already packed, into words of 32
    bits, or raises `Unsupported`. It takes no shared input as a field."""
    builder = _builder_for(formula)
    if builder.int_bits > 32:
        raise Unsupported("64-bit values in a formula")
    results = _results(
        builder, formula, [place.group for place in places], tables_have_fields=False
    )
    steps = [builder.without_factor(x).index for x in results]
    if len(order := program.in_order(builder, steps)) > most_steps:
        raise Unsupported(f"a formula of more than {most_steps} steps")
    sizes = [each.size for each in formula.input_types]
    tables = {i: (start, sizes[i]) for i, (_, start) in enumerate(places)}
    fields = {
        (i, entry): (group, start + entry)
        for i, (group, start) in enumerate(places)
        for entry in range(sizes[i] * (group != SHARED))
    }
    return program.encode(builder, order, steps, fields, tables)
