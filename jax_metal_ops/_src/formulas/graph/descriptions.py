"""Describes what a formula does, in a form that can be hashed and compared."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from .formula import Formula, Node

OpenRules = tuple[Hashable, ...]  # These are the functions whose rules are being described already.


class _Same(NamedTuple):
    """Stands for an object that equals only itself. It keeps the object, and so its id, alive."""

    identity: int
    keep: Callable[[], object] | None = None

    def __hash__(self) -> int:
        return self.identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.identity == other.identity


def is_jaxpr(value: object) -> bool:
    return hasattr(value, "jaxpr") and hasattr(value, "consts")


def _of_value(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | np.generic | float):
        return np.shape(value), np.asarray(value).dtype, np.asarray(value).tobytes()
    if is_jaxpr(value):  # The node's bodies stand for it.
        return None
    if type(value) in (tuple, list):
        return tuple(map(_of_value, value))
    try:
        hash(value)
    except TypeError:
        return _Same(id(value), lambda: value)
    return value


def of_parameters(node: "Node", open_rules: OpenRules = ()) -> Hashable:
    """Each trace wraps a rule of differentiation in a new function, so we describe what it does."""
    if node.meaning is not None:
        return node.meaning
    bodies = tuple(of_formula(body, open_rules) for body in node.bodies)
    if (rule := node.rule) is None:
        return bodies, tuple((name, _of_value(value)) for name, value in node.params.items())
    if bodies in open_rules:
        return bodies, open_rules.index(bodies)
    if len(open_rules) <= 2 and rule.traced:
        formula, tracers = rule.traced
        # The formula says all that the rule does only if its tracers are among the node's operands.
        if rule.operand_count + len(tracers) == len(node.operands):
            return bodies, rule.is_plain, of_formula(formula, (*open_rules, bodies))
    return _Same(id(rule), lambda: rule)


def of_formula(formula: "Formula", open_rules: OpenRules = ()) -> Hashable:
    """Numbers the formula's values in order, so that their own numbers do not matter."""
    order = [*formula.inputs, *(i for node in formula.nodes for i in node.results)]
    number = {value: place for place, value in enumerate(order)}.__getitem__
    nodes = tuple(
        (node.primitive, of_parameters(node, open_rules), *map(number, node.operands))
        for node in formula.nodes
    )
    return tuple(formula.input_types), nodes, tuple(map(number, formula.outputs))
