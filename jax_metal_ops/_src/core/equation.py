"""One use of a primitive, read with its kernel family's declaration, which the extension holds.

A call's main array is its first data operand, or else its first result. Every operand has that
rank.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import _jax_metal_ops as native
import numpy as np

from jax_metal_ops._src.core.op import Op


class Role(NamedTuple):
    is_data: bool = False  # it has the main array's shape. Others have size 1 where they broadcast
    is_per_line: bool = False  # it may vary only along the axes before the first reduced one
    owns_last_axis: bool = False  # no batch axis may come after that
    holds_fields: bool = False  # its last axis is not the main array's, but holds 64-bit fields


_OPERAND_ROLES = {
    "data": Role(is_data=True),
    "broadcast": Role(),
    "per_line": Role(is_per_line=True),
    "per_row": Role(is_per_line=True, owns_last_axis=True),
    "fields": Role(is_per_line=True, owns_last_axis=True, holds_fields=True),
}
# Whether each lacks the reduced axes.
_RESULT_ROLES = {"output": False, "reduced": True, "positions": True, "workspace": False}


@functools.cache
def declared_operands(target: str) -> dict[str, Role]:
    operands = (x for x in native.operands(target) if x.role not in _RESULT_ROLES)
    return {operand.name: _OPERAND_ROLES[operand.role] for operand in operands}


class Equation:
    """Made from a primitive's parameters. `present` names the operands that it was given."""

    def __init__(self, op: Op, present: tuple[str, ...], **params: Any):
        self.op, self.present, self.params = op, present, params
        self.roles = [declared_operands(op.target)[name] for name in present]

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """A value or None for each declared operand, from those for the ones that are present."""
        given = dict(zip(self.present, values, strict=True))
        return [given.get(name) for name in declared_operands(self.op.target)]

    def with_reduced(self, results: Sequence[Any]) -> list[tuple[Any, bool]]:
        """Tells of each result whether it lacks the reduced axes. An op may lack the last results
        that its family declares, or any among several that are alike in this."""
        roles = (x.role for x in native.operands(self.op.target) if x.role in _RESULT_ROLES)
        return [(x, _RESULT_ROLES[role]) for x, role in zip(results, roles, strict=False)]

    def attributes(self) -> dict[str, Any]:
        """Those of its custom call."""
        flagged = (x.name for x in native.operands(self.op.target) if x.flagged)
        return {
            "op": self.op.name,
            "axes": np.array(self.params["axes"], np.int64),
            "implementation": self.params["implementation"] or "auto",
            **{f"has_{name}": name in self.present for name in flagged},
            **{name: kind(self.params[name]) for name, kind in self.op.attributes},
        }
