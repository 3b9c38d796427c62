"""A formula together with the arrays that it is mapped over.

The *grid* has any batch axes, and then the rows and the columns. Each operand has the grid's axes
first, with size 1 along those where it does not vary. The rest of its shape is that of its *entry*,
which is what the formula sees. So vmap only adds an axis to the grid, and a transpose swaps two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_metal_ops._src import formulas, numerics
from jax_metal_ops._src.formulas import Formula, Type
from jax_metal_ops._src.typing import Shape

Varies = frozenset[int]  # These are axes of the grid, counted from the end.
ROW, COLUMN = -2, -1
BOTH = frozenset({ROW, COLUMN})
Function = Callable[..., Sequence[Array]]


def variation(x: Any, rank: int) -> Varies:
    return frozenset(axis for axis in range(-rank, 0) if x.shape[rank + axis] != 1)


def shape_along(grid: Shape, varies: Varies) -> Shape:
    return tuple(size if axis in varies else 1 for axis, size in enumerate(grid, -len(grid)))


def shared(x: Array, rank: int) -> Array:
    return jnp.expand_dims(x, range(rank))


def summed_to(x: Array, shape: Shape) -> Array:
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return numerics.fenced_sum(x, axes, keepdims=True) if axes else x


def scores_in(formula: Formula) -> list[int]:
    """Lists the values from which a formula subtracts a max that an earlier call has found."""
    return [node.operands[0] for node in formula.nodes if node.name.endswith("below_max")]


def mapped(
    function: Function, operands: Sequence[Array], grid: Shape, varies: Sequence[Varies] = ()
) -> list[Array]:
    """Applies a function of entries all over a grid. An axis of size 1 is mapped too, if `varies`
    lists it for an operand."""
    rank = len(grid)
    varies = varies or [variation(x, rank) for x in operands]
    axes = [a for a in range(-rank, 0) if grid[a] != 1 or any(a in own for own in varies)]
    for axis in reversed(axes):
        in_axes = [0 if axis in own else None for own in varies]
        function = jax.vmap(function, in_axes, axis_size=grid[axis])
    squeezed = (
        lax.squeeze(x, [rank + a for a in range(-rank, 0) if a not in own])
        for x, own in zip(operands, varies, strict=True)
    )
    unmapped = [rank + a for a in range(-rank, 0) if a not in axes]
    return [jnp.expand_dims(x, unmapped) for x in function(*squeezed)]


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
        inner, inner_varies = formulas.hoist(self.formula, varies, BOTH)
        arrays = dict(zip(self.formula.inputs, self.operands, strict=True))
        axes_of = dict(zip(self.formula.inputs, varies, strict=True))
        # Rows and columns are mapped apart, since devices may split both along one axis of a mesh.
        for axes in dict.fromkeys(inner_varies):
            named = zip(inner.inputs, inner_varies, strict=True)
            if wanted := [i for i, own in named if own == axes and i not in arrays]:
                outer = self.formula.giving(wanted)
                given = [arrays[i] for i in outer.inputs]
                own = [axes_of[i] for i in outer.inputs]
                compute = functools.partial(
                    mapped, outer, grid=shape_along(self.grid, axes), varies=own
                )
                results = formulas.guarded(lambda *xs, f=compute: f(xs), *given)
                arrays.update(zip(wanted, results, strict=True))
        return Pairs(inner, [arrays[i] for i in inner.inputs], self.grid)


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
