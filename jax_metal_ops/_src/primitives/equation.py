"""One application of an op. It is the only parameter of the op's primitive."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import _jax_metal_ops as native
import jax
from jax.tree_util import PyTreeDef

from jax_metal_ops._src.typing import Axes

from .axes import NamedAxes, declared_operands, name_axes
from .op import LineParams, Params, SomeOp


def operand_names(operands: Any) -> tuple[str, ...]:
    """Names the arrays in an op's operands, in the order in which JAX flattens them.

    The arrays of a nested named tuple have the names of its fields.
    """
    names: list[str] = []
    for name, x in operands._asdict().items():
        if x is not None:
            names += operand_names(x) if isinstance(x, tuple) else [name]
    return tuple(names)


class Neighbours(NamedTuple):
    """What the ops around a call mean for its main array."""

    is_computed: bool  # XLA could fuse the call with a neighbour, and never store the array.
    is_fresh: bool  # The program has just computed the array, and has not used it yet.
    follows_product: bool = False  # It comes from a matrix product, and XLA could fuse the two.
    is_broadcast_back: bool = False  # The program combines a reduction's result with it.
    is_guarded: bool = False  # It may be a product, so the XLA form needs a rounding guard.


@dataclasses.dataclass(frozen=True)
class Equation:
    op: SomeOp
    structure: PyTreeDef = dataclasses.field(repr=False)  # The tree structure of the operands.
    names: tuple[str, ...]  # The primitive's operands have these names.
    params: Params
    # The call on a shard cannot see the whole array's neighbours, so it is told of them.
    neighbours: Neighbours | None = None

    @classmethod
    def of(cls, op: SomeOp, operands: object, params: Params) -> "Equation":
        return cls(op, jax.tree.structure(operands), operand_names(operands), params)

    def operands(self, values: Sequence[object]) -> Any:
        """Puts a value for each of the primitive's operands into the op's named tuple."""
        return jax.tree.unflatten(self.structure, values)

    @property
    def axes(self) -> Axes | None:
        """The axes of the main array that the op works along, or None if it takes no `axes`."""
        return self.params.axes if isinstance(self.params, LineParams) else None

    def patterns(self) -> list[str]:
        """Gives the pattern of axes for each of the primitive's operands."""
        return [declared_operands(self.op.target)[name].axes for name in self.names]

    @property
    def has_input(self) -> bool:
        """Whether the main array is the first operand. If not, it is the first result."""
        return declared_operands(self.op.target)[self.names[0]].role == "input"

    def named_axes(self, ranks: Sequence[int]) -> list[NamedAxes]:
        """Names the axes of the operands, and of the results too if `ranks` includes theirs.

        Results take the declared patterns in order. So an op may leave out a declared result only
        at the end, or if the next one has the same axes.
        """
        results = (x.axes for x in native.operands(self.op.target) if x.role == "result")
        return name_axes((*self.patterns(), *results)[: len(ranks)], tuple(ranks), self.axes or ())

    def core_axes(self, main: NamedAxes) -> Axes:
        """Lists the axes of the main array that are not batch axes."""
        named = tuple(i for i, axis in enumerate(main) if not axis.is_in_group)
        return named if self.axes is None else self.axes

    def attributes(self, implementation: str) -> dict[str, object]:
        """Gives all the attributes of the custom call."""
        flagged = (x.name for x in declared_operands(self.op.target).values() if x.flagged)
        return {
            "op": self.op.name,
            "implementation": implementation,
            **{f"has_{name}": name in self.names for name in flagged},
            **self.params.attributes(),
        }
