"""Runs a pairwise op on our kernels: it compiles the formula, packs the operands, and calls them.

A kernel always reduces its columns. So a sum that has results for both the rows and the columns
takes two passes, and the second swaps the two sides.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import _jax_metal_ops as native
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src import arguments, compat, formulas, primitives
from jax_metal_ops._src.backends import CustomCall
from jax_metal_ops._src.formulas import (
    SHARED,
    Formula,
    Program,
    Type,
    Unsupported,
    Varies,
    shape_along,
    shared,
    summed_to,
)
from jax_metal_ops._src.typing import Aval, Context, Shape, Value, Values

from .grid import BOTH, ROW, Pairs
from .ops import INT32, LineOp, PairwiseOp, Statistics, Sum, TopK

_TARGET = "jax_metal_ops_pairwise"


class Pass(NamedTuple):
    """One custom call."""

    side: int  # The kernel's rows are this side of the grid.
    results: Sequence[int]  # It computes these outputs of the formula.
    inputs: Sequence[int]  # Its program takes these of the hoisted operands.
    program: Program
    operand_axes: Sequence[Varies]  # Its three operands vary along these axes of the grid.


class _Terms(NamedTuple):
    """The formula that gives what a kernel reduces."""

    formula: Formula
    gained: list[Array]  # It takes these arrays after the operands.
    varies: list[Varies]


class Kernels:
    """Plans a call from the types of its operands. It compiles nothing until that is needed.

    If `is_split`, XLA may split the batch axes over devices, so every operand needs all of them.
    """

    def __init__(self, op: PairwiseOp, types: Pairs, is_split: bool):
        self.op, self.types, self.is_split = op, types, is_split

    @functools.cached_property
    def _terms(self) -> _Terms:
        op, types = self.op, self.types
        formula, gained = types.formula, list[Array]()
        if isinstance(op, Sum):
            entries = [Type.of(x, types.rank) for x in types.operands]
            formula, gained = Formula.of(op.terms(types), entries)
        varies = types.varies + [frozenset()] * len(gained)
        function = formulas.with_reciprocals(formula, varies, BOTH)
        formula, more = Formula.of(function, formula.input_types)
        return _Terms(formula, gained + more, varies + [frozenset()] * len(more))

    def _sides(self) -> list[int]:
        """Chooses the pass for each output. One that varies along neither side may take either."""
        if not isinstance(self.op, Sum):
            return [ROW]
        own = [slot.varies & BOTH for slot in self.op.slots]
        either = min(frozenset[int]().union(*own), default=ROW)
        return [min(axes, default=either) for axes in own]

    @functools.cached_property
    def _compiled(self) -> list[Pass] | Unsupported:
        inner, varies = formulas.hoist(self._terms.formula, self._terms.varies, BOTH)
        sides, batch, passes = self._sides(), frozenset(range(-self.types.rank, ROW)), []
        for side in dict.fromkeys(sides):
            results = [i for i, each in enumerate(sides) if each == side]
            part = inner.giving([inner.outputs[i] for i in results])
            inputs = [inner.inputs.index(i) for i in part.inputs]
            group_axes: list[Varies] = [frozenset({side}), BOTH - {side}, frozenset()]
            groups = [group_axes.index(varies[i] & BOTH) for i in inputs]
            try:
                program = formulas.compile_formula(part, groups, is_summed=isinstance(self.op, Sum))
            except Unsupported as error:
                return error
            for group, layout in program.layouts.items():
                if self.is_split or any(varies[inputs[i]] & batch for i, _ in layout):
                    group_axes[group] |= batch
            passes.append(Pass(side, results, inputs, program, group_axes))
        return sorted(passes, key=lambda each: -each.program.encoded.size)

    @property
    def passes(self) -> list[Pass]:
        """Lists the custom calls, with the most costly first."""
        assert not isinstance(self._compiled, Unsupported)
        return self._compiled

    @property
    def is_empty(self) -> bool:
        return any(0 in shape for shape in (self.types.grid, *self.op.shapes(self.types)))

    def unsupported(self, on_gpu: bool) -> str | None:
        if self.is_empty:
            return None
        if isinstance(self._compiled, Unsupported):
            return str(self._compiled)
        if any(isinstance(size, int) and size >= 2**31 for size in self.types.grid[ROW:]):
            return "2^31 points or more"
        if on_gpu and any(each.program.real.itemsize > 4 for each in self.passes):
            return "float64"
        if not isinstance(self.op, TopK):
            return None
        k, most = self.op.k, native.most_pairwise_top_k
        if not isinstance(k, int) or k > most:
            return f"a pairwise top_k with a k over {most}"
        if on_gpu and k * self.types.entry.size > (most := native.most_pairwise_top_k_on_gpu):
            return f"a pairwise top_k that selects over {most} entries for each row"
        is_long = self.passes[0].program.result.itemsize > 4
        return "a pairwise top_k of 64-bit integers" if on_gpu and is_long else None

    def _operand_shape(self, each: Pass, group: int) -> Shape:
        *batch, rows, columns = shape_along(self.types.grid, each.operand_axes[group])
        return (*batch, *[rows * columns] * (group != SHARED), each.program.width(group))

    def _result_types(self, each: Pass) -> tuple[Type, ...]:
        op, grid = self.op, self.types.grid
        slots = op.slots(self.types) if isinstance(op, LineOp) else 1
        last = len(each.program.factors), 2 if isinstance(op, Statistics) else slots
        values = Type((*grid[:ROW], grid[each.side], *last), each.program.result)
        is_indexed = isinstance(op, LineOp) and op.is_indexed
        return (values, values._replace(dtype=INT32))[: 1 + is_indexed]

    def described(self, each: Pass) -> CustomCall:
        program = each.program
        operands = [(program.word.name, self._operand_shape(each, g)) for g in program.layouts]
        results = [(x.dtype.name, x.shape) for x in self._result_types(each)]
        attributes = {"op": self.op.name, "implementation": "auto"}
        return CustomCall(
            _TARGET, operands, results, attributes | {"formula": program.encoded.tolist()}
        )

    def _call(self, each: Pass, hoisted: Sequence[Array], implementation: str) -> list[Array]:
        inputs, packed = [hoisted[i] for i in each.inputs], []
        for group, axes in enumerate(each.operand_axes):
            words = each.program.pack(group, inputs, shape_along(self.types.grid, axes))
            packed.append(words.reshape(self._operand_shape(each, group)))
        return _kernel_p.bind(
            *compat.varying_alike(*packed),
            results=self._result_types(each),
            op=self.op.name,
            implementation=implementation,
            formula=tuple(each.program.encoded.tolist()),
        )

    def run(self, operands: Sequence[Array], implementation: str) -> list[Array]:
        formula, gained, varies = self._terms
        op, grid, rank = self.op, self.types.grid, self.types.rank
        whole = Pairs(formula, [*operands, *(shared(x, rank) for x in gained)], grid)
        hoisted, shapes = whole.hoisted(varies).operands, op.shapes(self.types)
        declared, found = op.results(self.types), dict[int, Array]()
        for each in self.passes:
            values, *positions = self._call(each, hoisted, implementation)
            if isinstance(op, LineOp):
                arrays = (
                    jnp.split(values, 2, -1) if isinstance(op, Statistics) else [values, *positions]
                )
                found |= {
                    i: jnp.swapaxes(x, -1, -2).reshape(shapes[i]) for i, x in enumerate(arrays)
                }
                continue
            sums = values[..., 0] * np.array(each.program.factors, values.dtype, ndmin=rank)
            ends = np.cumsum([declared[i].entry.size for i in each.results])
            leading = shape_along(grid, frozenset(range(-rank, ROW)) | {each.side})
            for i, x in zip(each.results, jnp.split(sums, ends[:-1], -1), strict=True):
                found[i] = summed_to(x.reshape(*leading, *shapes[i][rank:]), shapes[i])
        return [found[i].astype(result.entry.dtype) for i, result in enumerate(declared)]


def _kernel_types(first: Aval, *_: Aval, results: Sequence[Type], **__: object) -> list[Aval]:
    return [
        compat.retyped(first, (), shape=x.shape, dtype=x.dtype, weak_type=False) for x in results
    ]


def _emit(
    ctx: Context, *operands: Value, results: object, formula: Sequence[int], **names: str
) -> Values:
    attributes = {**names, "formula": np.array(formula, np.int64)}
    batch = compat.result_types(ctx)[0].shape[:-3]
    is_whole = all(x.shape[: len(batch)] == batch for x in compat.operand_types(ctx))
    return primitives.emit_call(
        _TARGET, attributes, ctx, operands, batch if is_whole and arguments.is_static(batch) else ()
    )


# This primitive exists only while a pairwise op is lowered, so it needs no other rule.
_kernel_p = primitives.define_primitive(
    "pairwise_kernel", primitives.first_operand, _kernel_types, lower=_emit, multiple_results=True
)
