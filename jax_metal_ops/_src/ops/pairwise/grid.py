"""A formula together with the arrays that it is mapped over.

The *grid* has any batch axes, and then the rows and the columns. Each operand has those axes first,
as formulas/grids.py explains. So vmap only adds an axis to the grid, and a transpose swaps two.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_metal_ops._src import formulas
from jax_metal_ops._src.formulas import Formula, Function, Type, Varies, mapped, shared, variation
from jax_metal_ops._src.typing import Shape

ROW, COLUMN = -2, -1
BOTH = frozenset({ROW, COLUMN})


def scores_in(formula: Formula) -> list[int]:
    """Lists the values from which a formula subtracts a max that an earlier call has found."""
    return [node.operands[0] for node in formula.nodes if node.name.endswith("below_max")]


class Pairs(NamedTuple):
    """The formula's inputs are the entries of the operands, and then any slots: see `ops.Sum`."""

    formula: Formula
    operands: Sequence[Array]
    grid: Shape

    @classmethod
    def of(
        cls, function: Function, operands: Sequence[Array], grid: Shape, slots: Sequence[Type] = ()
    ) -> "Pairs":
        """Traces a function. It keeps the operands that it needs, and gains what it closes over."""
        count, rank = len(operands), len(grid)
        whole, captured = Formula.of(function, [*(Type.of(x, rank) for x in operands), *slots])
        slot_inputs = whole.inputs[count : count + len(slots)]
        given = [i for i in whole.inputs if i not in slot_inputs]
        arrays = dict(zip(given, [*operands, *captured], strict=True))
        part = whole.giving(whole.outputs)
        used = [i for i in given if i in part.inputs]
        kept = [arrays[i] if i in given[:count] else shared(arrays[i], rank) for i in used]
        return cls(part.taking((*used, *slot_inputs)), kept, grid)

    @property
    def rank(self) -> int:
        return len(self.grid)

    @property
    def entry(self) -> Type:
        """The type of the formula's one result."""
        return self.formula.output_types[0]

    @property
    def varies(self) -> list[Varies]:
        return [variation(x, self.rank) for x in self.operands]

    def to_array(self) -> Array:
        return formulas.guarded(
            lambda *xs: mapped(self.formula, xs, self.grid)[:1], *self.operands
        )[0]

    def transposed(self) -> "Pairs":
        *batch, rows, columns = self.grid
        operands = [jnp.swapaxes(x, self.rank - 2, self.rank - 1) for x in self.operands]
        return Pairs(self.formula, operands, (*batch, columns, rows))

    def hoisted(self, varies: Sequence[Varies]) -> "Pairs":
        """Computes what varies along only the rows or only the columns, and makes it an operand."""
        inner, _ = formulas.hoist(self.formula, varies, BOTH)
        arrays = formulas.computed(self.formula, inner.inputs, self.operands, varies, self.grid)
        return Pairs(inner, arrays, self.grid)


def combined(function: Callable[..., Array], *parts: Pairs | Array) -> Pairs:
    """Applies a function to the entries of some formulas and operands. The first is a formula."""
    first = parts[0]
    assert isinstance(first, Pairs)
    lists = [part.operands if isinstance(part, Pairs) else [part] for part in parts]
    operands = {id(x): x for own in lists for x in own}

    def of_entries(*entries: Array) -> list[Array]:
        given = dict(zip(operands, entries, strict=True))

        def value(part: Pairs | Array) -> Array:
            if isinstance(part, Pairs):
                return part.formula(*(given[id(x)] for x in part.operands))[0]
            return given[id(part)]

        return [function(*map(value, parts))]

    return Pairs.of(of_entries, list(operands.values()), first.grid)
