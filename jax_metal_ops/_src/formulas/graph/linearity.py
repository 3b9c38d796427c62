"""Proves that a formula is linear in one of its inputs."""

import enum
from collections.abc import Sequence

import numpy as np

from jax_metal_ops._src import dtypes

from .formula import Formula, Node

# These are linear in all their operands together.
_SUMS = {
    *("neg", "add", "add_any", "sub", "reduce_sum", "concatenate", "pad", "copy"),
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "transpose", "rev"),
}


class _Kind(enum.IntEnum):
    """Says how a value depends on the input."""

    ZERO = enum.auto()
    LINEAR = enum.auto()
    FIXED = enum.auto()
    OTHER = enum.auto()


def _sum(kinds: Sequence[_Kind]) -> _Kind:
    return _Kind.OTHER if {_Kind.LINEAR, _Kind.FIXED} <= {*kinds} else max(kinds)


def _kinds(node: Node, operands: Sequence[_Kind]) -> list[_Kind]:
    if node.primitive is None:
        value = node.params["value"]
        return [_Kind.ZERO if isinstance(value, np.ndarray) and not value.any() else _Kind.FIXED]
    is_fixed = [kind in (_Kind.ZERO, _Kind.FIXED) for kind in operands]
    if node.name == "cond" and is_fixed[0]:
        branches = (body.evaluate(operands[1:], _kinds) for body in node.bodies)
        return [_sum(kinds) for kinds in zip(*branches, strict=True)]
    if node.name == "select_n" and is_fixed[0]:
        return [_sum(operands[1:])]
    to = node.params.get("new_dtype")
    if node.name in _SUMS or (to is not None and dtypes.is_float(to) and to.itemsize > 1):
        return [_sum(operands)]
    if all(is_fixed):
        return [_Kind.FIXED] * len(node.results)
    is_product = node.name in ("mul", "dot_general") and any(is_fixed)
    if is_product or (node.name == "div" and is_fixed[1]):
        return [operands[is_fixed.index(False)]]
    return [_Kind.OTHER] * len(node.results)


def is_linear(formula: Formula, place: int) -> bool:
    """This knows only the common primitives, so it may give False for a formula that is linear."""
    inputs = [_Kind.LINEAR if i == place else _Kind.FIXED for i in range(len(formula.inputs))]
    return max(formula.evaluate(inputs, _kinds)) <= _Kind.LINEAR
