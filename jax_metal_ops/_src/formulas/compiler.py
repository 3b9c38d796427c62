"""Translates a formula to a program, by running it on arrays of symbolic scalars."""

import functools
import math
from collections.abc import Sequence

import _jax_metal_ops as native
import numpy as np

from jax_metal_ops._src import arguments, dtypes

from . import elementwise, indexing, program, small_arrays
from .builder import Builder, Unsupported, too_large
from .graph import Formula, Node, Type, bodies
from .indexing import Table
from .program import SHARED, Program
from .small_arrays import Context, array_of, each

Values = np.ndarray | Table
_RULES = small_arrays.RULES | indexing.RULES
# These only add a rule of differentiation to their body.
_CALLS = {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}


def _expanded(builder: Builder, x: Values) -> np.ndarray:
    if not isinstance(x, Table):
        return np.asarray(x, object)
    if (size := math.prod(x.shape)) > native.max_formula_steps:
        raise too_large()
    return array_of([x.entry(builder, place) for place in range(size)], x.shape)


def _translate(builder: Builder, formula: Formula, inputs: Sequence[Values]) -> list[Values]:
    def apply(node: Node, operands: Sequence[Values]) -> Sequence[Values]:
        name, types = node.name, [formula.types[i] for i in node.operands]
        result = formula.types[node.results[0]]
        if name in _CALLS:
            return _translate(builder, bodies(node)[0], operands)
        if name == "cond":
            return _select_branch(builder, node, operands)
        rule = types and elementwise.rule_for(builder, name, types[0].dtype, node.params)
        if not rule and name not in _RULES:
            raise Unsupported(f"the operation {name} in a formula")
        if result.size > native.max_formula_steps:
            raise too_large()
        if rule:
            return [each(rule, *(_expanded(builder, x) for x in operands))]
        tables = int(name in indexing.READS)
        arrays = [*operands[:tables], *(_expanded(builder, x) for x in operands[tables:])]
        results = _RULES[name](Context(builder, node.params, types, result), *arrays)
        return results if isinstance(results, list) else [results]

    return formula.evaluate(inputs, apply)


def _select_branch(builder: Builder, node: Node, operands: Sequence[Values]) -> list[Values]:
    """Computes every branch, as `vmap` would."""
    branches = [_translate(builder, body, operands[1:]) for body in bodies(node)]
    select = elementwise.rule_for(builder, "select_n", np.dtype(np.int32))
    assert select is not None
    expand = functools.partial(_expanded, builder)
    return [each(select, *map(expand, (operands[0], *xs))) for xs in zip(*branches, strict=True)]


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


def _input(builder: Builder, number: int, type_: Type, group: int) -> Values:
    table = Table(number, type_.shape, dtypes.is_float(type_.dtype))
    return table if group == SHARED else _expanded(builder, table)


def compile_formula(formula: Formula, groups: Sequence[int], *, is_summed: bool) -> Program:
    """Compiles a formula whose inputs are in these groups, or raises `Unsupported`.

    The program's results are the entries of the formula's outputs, in order. If they are to be
    summed, the program leaves out any factor that can as well be applied to the sum.
    """
    builder = _builder_for(formula)
    typed = enumerate(zip(formula.input_types, groups, strict=True))
    outputs = _translate(builder, formula, [_input(builder, i, *each) for i, each in typed])
    results = [scalar for x in outputs for scalar in _expanded(builder, x).flat]
    factors = [x.factor if is_summed else 1 for x in results]
    steps = [x.index if is_summed else builder.without_factor(x).index for x in results]
    return program.assemble(builder, steps, factors, formula.input_types, groups)
