"""One use of a primitive, read with its kernel family's declaration, which the extension holds.

A call's main array is its first data operand, or else its first result. Every operand has that
rank. A family either works along the lines that its `axes` parameter names, or has roles that give
the last few axes a meaning, and takes all the others as batch axes.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import _jax_metal_ops as native
import numpy as np

from jax_metal_ops._src.core.op import Op

# For each axis of an operand or result, the axis of the main array that it is split with, if any.
Ties = tuple[int | None, ...]


class Role(NamedTuple):
    is_data: bool = False  # it has the main array's shape
    broadcasts: bool = False  # it may have size 1 along a batch axis
    is_per_line: bool = False  # it may vary only along the axes before the first reduced one
    owns_last_axis: bool = False  # no batch axis may come after that
    tail: Ties = ()  # of its last axes, if they are not the main array's, counting from the end
    is_reduced: bool = False  # a result that lacks the reduced axes
    is_summed: bool = False  # a result that adds up its terms along each axis of size 1

    def ties(self, rank: int) -> Ties:
        tail = (None if axis is None else rank + axis for axis in self.tail)
        return (*range(rank - len(self.tail)), *tail)


_HEADS = -2
_PER_ROW = Role(broadcasts=True, is_per_line=True, owns_last_axis=True)
_KEYS = Role(owns_last_axis=True, tail=(None, _HEADS, None))
_PER_QUERY = Role(owns_last_axis=True, tail=(_HEADS, None, None))

# Its last axis holds 64-bit fields.
FIELDS = _PER_ROW._replace(tail=(None,))
_OPERAND_ROLES = {
    "data": Role(is_data=True),
    "broadcast": Role(broadcasts=True),
    "per_line": Role(broadcasts=True, is_per_line=True),
    "per_row": _PER_ROW,
    "fields": FIELDS,
    "keys": _KEYS,
    "scores": _PER_QUERY._replace(broadcasts=True),
    "per_batch": _PER_ROW._replace(tail=(None, None, None)),
    "per_query": _PER_QUERY,
}
_RESULT_ROLES = {
    "output": Role(),
    "keys_output": _KEYS._replace(is_summed=True),
    "scores_output": _PER_QUERY._replace(is_summed=True),
    "per_query_output": _PER_QUERY,
    "reduced": Role(is_reduced=True),
    "positions": Role(is_reduced=True),
    "selected": Role(owns_last_axis=True, tail=(None,)),
    "workspace": Role(),
}


@functools.cache
def declared_operands(target: str) -> dict[str, Role]:
    operands = (x for x in native.operands(target) if x.role not in _RESULT_ROLES)
    return {operand.name: _OPERAND_ROLES[operand.role] for operand in operands}


class Equation:
    """Made from a primitive's parameters. `present` names the operands that it was given."""

    def __init__(self, op: Op, present: tuple[str, ...], **params: Any):
        self.op, self.present, self.params = op, present, params
        self.roles = [declared_operands(op.target)[name] for name in present]
        declared = native.operands(op.target)
        self.result_roles = [_RESULT_ROLES[x.role] for x in declared if x.role in _RESULT_ROLES]
        self.has_lines = "axes" in params

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """A value or None for each declared operand, from those for the ones that are present."""
        given = dict(zip(self.present, values, strict=True))
        return [given.get(name) for name in declared_operands(self.op.target)]

    def with_roles(self, results: Sequence[Any]) -> list[tuple[Any, Role]]:
        """An op may lack the last results that its family declares, or any among several whose
        roles are alike."""
        return list(zip(results, self.result_roles, strict=False))

    def own_axes(self, rank: int) -> tuple[int, ...]:
        """Those of the main array that are not batch axes."""
        if self.has_lines:
            return self.params["axes"]
        return tuple(range(rank - max(len(role.tail) for role in self.roles), rank))

    def splittable(self, rank: int) -> set[int]:
        """The axes of the main array along which devices may each take a part."""
        if self.has_lines and not self.op.takes_whole_lines:
            return set(range(rank))
        shared = {rank + axis for role in self.roles for axis in role.tail if axis is not None}
        return set(range(rank)).difference(self.own_axes(rank)) | shared

    def attributes(self) -> dict[str, Any]:
        """Those of its custom call."""
        flagged = (x.name for x in native.operands(self.op.target) if x.flagged)
        return {
            "op": self.op.name,
            **({"axes": np.array(self.params["axes"], np.int64)} if self.has_lines else {}),
            "implementation": self.params["implementation"] or "auto",
            **{f"has_{name}": name in self.present for name in flagged},
            **{name: kind(self.params[name]) for name, kind in self.op.attributes},
        }
