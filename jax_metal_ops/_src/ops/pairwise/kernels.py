"""Runs a pairwise op on our kernels: it compiles the formula, packs the operands, and calls them.

A kernel knows one axis of batch entries, one of rows and one of columns, and reduces the columns.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, formulas, numerics, primitives
from jax_metal_ops._src.backends import CustomCall
from jax_metal_ops._src.formulas import SHARED, Formula, Program, Type, Unsupported
from jax_metal_ops._src.typing import Shape

from .grid import BOTH, COLUMN, ROW, Pairs, Varies, shape_along, variation
from .ops import INT32, LineOp, PairwiseOp, Statistics, Sum, TopK

TARGET = "jax_metal_ops_pairwise"
_ENTRY = -3
# An operand with a larger entry is never repeated for each row, since it is probably a table.
_SMALL_ENTRY = 64


class _Folding(NamedTuple):
    """Says which axes of a grid become the kernel's batch entries, its rows and its columns."""

    grid: Shape
    groups: tuple[list[int], ...]

    @classmethod
    def of(cls, op: PairwiseOp, pairs: Pairs) -> "_Folding":
        """A batch axis joins the rows if only they vary along it, as under vmap over queries. All
        its entries then share each load of a column, and one gradient for the columns."""
        every = [*pairs.varies, *(result.varies for result in op.results(pairs))]
        sides = {ROW: [ROW], COLUMN: [COLUMN]}

        def may_join(axis: int, side: int) -> bool:
            other = sides[ROW if side == COLUMN else COLUMN]
            if any(axis in own and own.intersection(other) for own in every):
                return False
            rest = (
                x
                for x, own in zip(pairs.operands, every, strict=False)
                if axis in own and side not in own
            )
            sizes = [Type.of(x, pairs.rank).size for x in rest]
            return not sizes or (
                pairs.grid[side] == 1 and arguments.is_static(sizes) and max(sizes) <= _SMALL_ENTRY
            )

        entries: list[int] = []
        for axis in range(ROW - 1, -pairs.rank - 1, -1):
            allowed = (ROW, COLUMN) if isinstance(op, Sum) else (ROW,)
            side = next((side for side in allowed if may_join(axis, side)), None)
            (entries if side is None else sides[side]).insert(0, axis)
        return cls(pairs.grid, (entries, sides[ROW], sides[COLUMN]))

    @property
    def folded_grid(self) -> Shape:
        return tuple(math.prod(self.grid[axis] for axis in group) for group in self.groups)

    def folded_axes(self, varies: Varies) -> Varies:
        return frozenset(
            i for i, group in enumerate(self.groups, _ENTRY) if varies.intersection(group)
        )

    def _order(self, ndim: int) -> list[int]:
        rank = len(self.grid)
        return [*(rank + axis for group in self.groups for axis in group), *range(rank, ndim)]

    def _spread(self, folded: Varies) -> Shape:
        return shape_along(self.grid, frozenset(axis for i in folded for axis in self.groups[i]))

    def fold(self, x: Array) -> Array:
        rank = len(self.grid)
        folded, entry = self.folded_axes(variation(x, rank)), x.shape[rank:]
        x = jnp.broadcast_to(x, (*self._spread(folded), *entry)).transpose(self._order(x.ndim))
        return x.reshape(*shape_along(self.folded_grid, folded), *entry)

    def unfold(self, x: Array, side: int, shape: Shape) -> Array:
        """Takes a kernel's results for each batch entry and each point of one side. It gives them
        the axes of the grid, and then an entry like that of an array of this shape."""
        rank, order = len(self.grid), self._order(len(shape))
        spread = [*self._spread(frozenset({_ENTRY, side})), *shape[rank:]]
        return x.reshape([spread[axis] for axis in order]).transpose(np.argsort(order))


class Pass(NamedTuple):
    """One custom call."""

    side: int  # The kernel's rows are this side of the grid.
    results: Sequence[int]  # It computes these results of the op.
    inputs: Sequence[int]  # Its program takes these of the hoisted operands.
    program: Program


class Kernels:
    """Plans a call from the types of its operands. It compiles nothing until that is needed."""

    def __init__(self, op: PairwiseOp, types: Pairs):
        self.op, self.types = op, types

    @functools.cached_property
    def folding(self) -> _Folding:
        return _Folding.of(self.op, self.types)

    @functools.cached_property
    def terms(self) -> tuple[Formula, list[Array], list[Varies]]:
        """Gives the formula for one pair, any arrays that it gained, and how its inputs vary."""
        op, types = self.op, self.types
        entries = [Type.of(x, types.rank) for x in types.operands]
        varies = list(map(self.folding.folded_axes, types.varies))
        formula, gained = (
            Formula.of(op.terms(types), entries) if isinstance(op, Sum) else (types.formula, [])
        )
        varies += [frozenset()] * len(gained)
        formula, more = Formula.of(
            formulas.with_reciprocals(formula, varies, BOTH), formula.input_types
        )
        return formula, [*gained, *more], varies + [frozenset()] * len(more)

    @functools.cached_property
    def _compiled(self) -> list[Pass] | Unsupported:
        formula, _, varies = self.terms
        inner, inner_varies = formulas.hoist(formula, varies, BOTH)
        sides = [ROW]
        if isinstance(self.op, Sum):
            own = [self.folding.folded_axes(slot.varies) for slot in self.op.slots]
            # A result that varies along neither side can be summed in either pass.
            rest = (
                COLUMN
                if all(ROW not in axes for axes in own) and any(COLUMN in axes for axes in own)
                else ROW
            )
            sides = [ROW if ROW in axes else COLUMN if COLUMN in axes else rest for axes in own]
        passes = []
        for side in dict.fromkeys(sides):
            results = [i for i, each in enumerate(sides) if each == side]
            part = inner.giving([inner.outputs[i] for i in results])
            inputs = [inner.inputs.index(i) for i in part.inputs]
            groups = [
                0 if side in inner_varies[i] else 1 if inner_varies[i] & BOTH else SHARED
                for i in inputs
            ]
            try:
                program = formulas.compile_formula(part, groups, is_summed=isinstance(self.op, Sum))
            except Unsupported as error:
                return error
            passes.append(Pass(side, results, inputs, program))
        return sorted(passes, key=lambda each: -each.program.encoded.size)

    @property
    def passes(self) -> list[Pass]:
        """Lists the custom calls, with the most costly first."""
        assert not isinstance(self._compiled, Unsupported)
        return self._compiled

    def unsupported(self, on_gpu: bool) -> str | None:
        if (
            0 in self.types.grid
            or 0 in self.types.entry.shape
            or any(0 in s for s in self.op.shapes(self.types))
        ):
            return None
        if isinstance(self._compiled, Unsupported):
            return str(self._compiled)
        if any(isinstance(size, int) and size >= 2**31 for size in self.folding.folded_grid[1:]):
            return "2^31 points or more"
        if on_gpu and any(each.program.real.itemsize > 4 for each in self.passes):
            return "float64"
        if not isinstance(self.op, TopK):
            return None
        most = native.most_pairwise_top_k_on_gpu if on_gpu else native.most_pairwise_top_k
        if not isinstance(self.op.k, int) or self.op.k > most:
            return f"a pairwise top_k with a k over {most}"
        is_long = self.passes[0].program.result.itemsize > 4
        return "a pairwise top_k of 64-bit integers" if on_gpu and is_long else None

    def _types(self, each: Pass) -> tuple[list[Type], list[Type]]:
        """Gives the types of a custom call's operands and results."""
        formula, _, varies = self.terms
        inner_varies, program = formulas.hoist(formula, varies, BOTH).varies, each.program
        entries, *sizes = self.folding.folded_grid
        rows, columns = sizes if each.side == ROW else reversed(sizes)
        operands = []
        for group, points in enumerate([(rows,), (columns,), ()]):
            is_mapped = any(
                _ENTRY in inner_varies[each.inputs[i]] for i, _ in program.layouts[group]
            )
            operands.append(
                Type((entries if is_mapped else 1, *points, program.width(group)), program.word)
            )
        slots = (
            2
            if isinstance(self.op, Statistics)
            else self.op.slots(self.types)
            if isinstance(self.op, LineOp)
            else 1
        )
        values = Type((entries, rows, len(program.factors), slots), program.result)
        is_indexed = isinstance(self.op, LineOp) and self.op.is_indexed
        return operands, [values, values._replace(dtype=INT32)][: 1 + is_indexed]

    def described(self, each: Pass) -> CustomCall:
        operands, results = ([(x.dtype.name, x.shape) for x in own] for own in self._types(each))
        attributes = {
            "op": self.op.name,
            "implementation": "auto",
            "formula": each.program.encoded.tolist(),
        }
        return CustomCall(TARGET, operands, results, attributes)

    def _call(self, each: Pass, hoisted: Sequence[Array], implementation: str) -> Sequence[Array]:
        operand_types, result_types = self._types(each)
        packed = []
        for group, (shape, _) in enumerate(operand_types):
            axes = (
                frozenset({_ENTRY} if shape[0] != 1 else ())
                | [{each.side}, BOTH - {each.side}, set()][group]
            )
            leading = shape_along(self.folding.folded_grid, axes)
            packed.append(
                each.program.pack(group, [hoisted[i] for i in each.inputs], leading).reshape(shape)
            )
        workspace = 0
        if implementation == "cuda":
            is_static = arguments.is_static([*self.folding.folded_grid])
            workspace = (
                native.plan("cuda", *self.described(each)).workspace_bytes
                if is_static
                else primitives.SYMBOLIC_WORKSPACE_BYTES
            )
        types = [
            jax.ShapeDtypeStruct(*x)
            for x in (*result_types, Type((workspace,), np.dtype(np.uint8)))
        ]
        attributes = {"op": self.op.name, "implementation": implementation}
        return jax.ffi.ffi_call(TARGET, types)(*packed, formula=each.program.encoded, **attributes)[
            :-1
        ]

    def run(self, operands: Sequence[Array], implementation: str) -> list[Array]:
        formula, gained, varies = self.terms
        folded = [
            *map(self.folding.fold, operands),
            *(jnp.expand_dims(x, range(3)) for x in gained),
        ]
        hoisted = Pairs(formula, folded, self.folding.folded_grid).hoisted(varies).operands
        op, shapes, declared = self.op, self.op.shapes(self.types), self.op.results(self.types)
        found: dict[int, Array] = {}
        for each in self.passes:
            values, *positions = self._call(each, hoisted, implementation)
            if isinstance(op, LineOp):
                arrays = (
                    [values[..., :1], values[..., 1:]]
                    if isinstance(op, Statistics)
                    else [values, *positions]
                )
                found |= {i: self._line_result(x, shapes[i]) for i, x in enumerate(arrays)}
                continue
            sums = values[..., 0] * np.array(each.program.factors, values.dtype)
            ends = np.cumsum([declared[i].entry.size for i in each.results])
            for i, x in zip(each.results, jnp.split(sums, ends[:-1], -1), strict=True):
                x = self.folding.unfold(x, each.side, shapes[i])
                lacking = [axis for axis, size in enumerate(shapes[i]) if size != x.shape[axis]]
                found[i] = numerics.fenced_sum(x, lacking, keepdims=True) if lacking else x
        return [found[i].astype(result.entry.dtype) for i, result in enumerate(declared)]

    def _line_result(self, x: Array, shape: Shape) -> Array:
        rank = self.types.rank
        x = self.folding.unfold(x, ROW, (*shape, shape[rank - 1]))
        return jnp.moveaxis(lax.squeeze(x, [rank - 1]), -1, rank - 1)
