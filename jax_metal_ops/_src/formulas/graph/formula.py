"""Holds a traced function as a flat list of JAX's primitives.

Unlike a jaxpr, a `Formula` has no inner `jit` and no shardings, and two of them are equal if they
compute the same thing in the same way. So JAX's caches can recognise one that was traced again.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal, Primitive

from jax_metal_ops._src import arguments, compat
from jax_metal_ops._src.typing import Shape

from . import calls, descriptions, rules

# These are calls, which are replaced by their bodies.
_INLINED = {"jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
# These only say where an array lies, or what it is called.
_DROPPED = {
    *("pvary", "pbroadcast", "reshard", "mesh_cast", "sharding_constraint", "device_put", "name"),
}
_FEW_INDICES = 64


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype

    @classmethod
    def of(cls, x: Any, leading: int = 0) -> "Type":
        """Gives the type of an array, or of one of its entries along some leading axes."""
        return cls(tuple(x.shape[leading:]), x.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Node(NamedTuple):
    """One application of a primitive. Its operands and results are the numbers of values."""

    primitive: Primitive | None  # A constant has none, and holds its "value" in `params`.
    params: Mapping[str, Any]
    operands: tuple[int, ...]
    results: tuple[int, ...]
    # These are the functions among the parameters, such as a cond's branches, in order of name.
    bodies: tuple["Formula", ...] = ()
    rule: rules.Rule | None = None
    meaning: Hashable = None  # This describes the parameters, if that has been done in advance.

    @property
    def name(self) -> str:
        return self.primitive.name if self.primitive else "constant"

    def bind(self, *arrays: Array) -> Sequence[Array]:
        return calls.applied(self, arrays) if self.primitive else [self.params["value"]]


Apply = Callable[[Node, Sequence[Any]], Sequence[Any]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Formula:
    types: Mapping[int, Type]  # These are the types of the values, by their numbers.
    inputs: tuple[int, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(
        cls, function: Callable[..., Sequence[Array]], types: Sequence[Type]
    ) -> tuple["Formula", list[Array]]:
        """Traces a function. The arrays that it closes over become its last inputs."""
        formula, captured = _traced(function, [jax.ShapeDtypeStruct(*each) for each in types])
        return dataclasses.replace(formula, nodes=tuple(map(_described, formula.nodes))), captured

    @property
    def input_types(self) -> list[Type]:
        return [self.types[i] for i in self.inputs]

    @property
    def output_types(self) -> list[Type]:
        return [self.types[i] for i in self.outputs]

    def evaluate(self, values: Sequence[Any], apply: Apply) -> list[Any]:
        """Runs the nodes in order. `apply` gives a node's results from its operands."""
        known = dict(zip(self.inputs, values, strict=True))
        for node in self.nodes:
            results = apply(node, [known[i] for i in node.operands])
            known.update(zip(node.results, results, strict=True))
        return [known[i] for i in self.outputs]

    def __call__(self, *arrays: Array) -> list[Array]:
        return self.evaluate(arrays, lambda node, operands: node.bind(*operands))

    def giving(self, outputs: Sequence[int], given: Sequence[int] | None = None) -> "Formula":
        """Gives the part that computes these values from those that are given, which are the
        inputs by default. It keeps only the inputs that it needs."""
        given = self.inputs if given is None else given
        needed, known, nodes = set(outputs), set(given), []
        for node in reversed(self.nodes):
            if any(i in needed and i not in known for i in node.results):
                nodes.append(node)
                needed.update(node.operands)
        inputs = tuple(i for i in given if i in needed)
        return Formula(self.types, inputs, tuple(reversed(nodes)), tuple(outputs))

    def taking(self, inputs: Sequence[int]) -> "Formula":
        """Reorders the inputs. The new list may have values that the formula does not use."""
        return dataclasses.replace(self, inputs=tuple(inputs))

    def with_unused_input(self, type_: Type) -> "Formula":
        """Adds an input before the others."""
        new = len(self.types)
        return Formula({**self.types, new: type_}, (new, *self.inputs), self.nodes, self.outputs)

    def with_tracers_of_rules(self) -> tuple["Formula", list[Array]]:
        """Adds inputs for the tracers that rules of differentiation close over, and gives those.
        They become further operands of the rule's node, which its body ignores."""
        types, tracers, nodes = dict(self.types), dict[int, Array](), []
        for node in self.nodes:
            rule = node.rule
            for x in rule.traced[1] if rule and rule.is_plain and rule.traced else ():
                number = len(types)
                types[number], tracers[number] = Type.of(x), x
                body = node.bodies[0].with_unused_input(Type.of(x))
                bodies = (body.taking([*body.inputs[1:], body.inputs[0]]),)
                node = node._replace(operands=(*node.operands, number), bodies=bodies, meaning=None)
            nodes.append(_described(node))
        formula = Formula(types, (*self.inputs, *tracers), tuple(nodes), self.outputs)
        return formula, list(tracers.values())

    def variation(self, inputs: Sequence[frozenset[int]]) -> dict[int, frozenset[int]]:
        """Takes the axes along which each input varies, and gives those of every value."""
        varies = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            axes = frozenset[int]().union(*(varies[i] for i in node.operands))
            varies.update(dict.fromkeys(node.results, axes))
        return varies

    def all_nodes(self) -> Iterator[tuple[Node, Mapping[int, Type]]]:
        """Lists the nodes, with those inside their bodies, and the types of their values."""
        for node in self.nodes:
            yield node, self.types
            for body in filter(None, [*node.bodies, expansion(node, self.types)]):
                yield from body.all_nodes()

    @functools.cached_property
    def _key(self) -> tuple[int, Hashable]:
        description = descriptions.of_formula(self)
        return hash(description), description

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Formula) and self._key == other._key)

    def digest(self) -> str:
        """Gives a short text that differs between formulas, and is the same in every process."""
        traced = (node.rule.traced for node, _ in self.all_nodes() if node.rule)
        formulas = [self, *(formula for formula, _ in filter(None, traced))]
        return hashlib.sha256(b"".join(each._text() for each in formulas)).hexdigest()

    def _text(self) -> bytes:
        with compat.without_mesh():
            jaxpr = jax.make_jaxpr(self)(*(jax.ShapeDtypeStruct(*x) for x in self.input_types))
        values = (node.params["value"] for node, _ in self.all_nodes() if node.primitive is None)
        return b"".join(
            [str(jaxpr).encode(), *(x.tobytes() for x in values if isinstance(x, np.ndarray))]
        )

    def __repr__(self) -> str:
        return f"<formula: {' '.join(node.name for node in self.nodes)}>"


def _described(node: Node) -> Node:
    """To describe a rule of differentiation, we trace it. That cannot wait for a comparison,
    because older versions of JAX compare keys while they hold a lock that tracing needs."""
    return node._replace(meaning=descriptions.of_parameters(node)) if node.bodies else node


def _traced(
    function: Callable[..., Sequence[Array]], types: Sequence[Any], is_rule: bool = False
) -> tuple[Formula, list[Array]]:
    """A rule captures only tracers, and keeps any other array as a constant."""
    # The new function keeps JAX from reusing a trace, which could hold an old closure.
    traced = jax.make_jaxpr(lambda *arrays: function(*arrays))
    with compat.without_mesh():
        jaxpr = traced(*types)
    return _Flattener().flatten(jaxpr, is_rule)


def _bodies(params: Mapping[str, Any]) -> tuple[Formula, ...]:
    """A body's own arrays stay inside it, as constants."""

    def body(jaxpr: Any) -> Formula:
        flattener = _Flattener()
        inputs = tuple(flattener.value(var.aval) for var in jaxpr.jaxpr.invars)
        outputs = flattener.inline(jaxpr, inputs)
        whole = Formula(flattener.types, inputs, tuple(flattener.nodes), tuple(outputs))
        return whole.giving(outputs).taking(inputs)

    values = (x for _, v in sorted(params.items()) for x in (v if type(v) is tuple else [v]))
    return tuple(map(body, filter(descriptions.is_jaxpr, values)))


def expansion(node: Node, types: Mapping[int, Type]) -> Formula | None:
    """Newer versions of JAX keep some functions, such as `searchsorted`, as one primitive."""
    if node.primitive is None or node.name != "call_hi_primitive":
        return None
    expand = functools.partial(node.primitive.to_lojax, **node.params)
    formula, captured = _traced(expand, [jax.ShapeDtypeStruct(*types[i]) for i in node.operands])
    return None if captured else formula.giving(formula.outputs).taking(formula.inputs)


def _are_indices(x: Any) -> bool:
    """Indexing with a list makes a few NumPy integers. As constants, they cost a kernel nothing."""
    return not isinstance(x, Array) and np.size(x) <= _FEW_INDICES and x.dtype.kind in "biu"


class _Flattener:
    def __init__(self) -> None:
        self.types: dict[int, Type] = {}
        self.nodes: list[Node] = []
        self.numbers: dict[int, np.ndarray] = {}  # These are the constants that are real scalars.

    def flatten(self, closed: Any, is_rule: bool) -> tuple[Formula, list[Array]]:
        inputs = [self.value(var.aval) for var in closed.jaxpr.invars]
        captured: dict[int, Array] = {}

        def capture(x: Any, aval: Any) -> int:
            if _are_indices(x) or (is_rule and not arguments.is_traced(x)):
                return self.constant(x, aval)
            captured[number := self.value(aval)] = x
            return number

        outputs = self.inline(closed, inputs, capture)
        whole = Formula(self.types, (*inputs, *captured), tuple(self.nodes), tuple(outputs))
        return whole, list(captured.values())

    def value(self, aval: Any) -> int:
        self.types[len(self.types)] = Type.of(aval)
        return len(self.types) - 1

    def constant(self, x: Any, aval: Any) -> int:
        is_opaque = arguments.is_traced(x) or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        value = x if is_opaque else np.asarray(x, aval.dtype)
        self.nodes.append(Node(None, {"value": value}, (), (number := self.value(aval),)))
        if not is_opaque and value.ndim == 0 and value.dtype.kind in "if":
            self.numbers[number] = value
        return number

    def converted(self, operand: int, aval: Any) -> int | None:
        """Converts a number at once, if NumPy does that as XLA would. With x64 on, a Python number
        starts with 64 bits, which would otherwise make the whole program that wide."""
        value = self.numbers.get(operand)
        if value is None or aval.dtype.kind not in ("f", value.dtype.kind):
            return None
        with np.errstate(over="ignore"):
            return self.constant(value.astype(aval.dtype), aval)

    def node(self, eqn: Any, operands: Sequence[int]) -> Node:
        trace = functools.partial(_traced, is_rule=True)
        rule = rules.Rule(eqn, trace) if eqn.primitive.name in rules.NAMES else None
        unplaced = dict.fromkeys({"sharding", "out_sharding"} & eqn.params.keys())
        results = tuple(self.value(var.aval) for var in eqn.outvars)
        return Node(
            eqn.primitive,
            eqn.params | unplaced,
            tuple(operands),
            results,
            _bodies(eqn.params),
            rule,
        )

    def inline(
        self, closed: Any, inputs: Sequence[int], capture: Callable[[Any, Any], int] | None = None
    ) -> list[int]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, x in zip(jaxpr.constvars, consts, strict=True):
            known[var] = (capture or self.constant)(x, var.aval)

        def read(atom: Any) -> int:
            if not isinstance(atom, Literal):
                return known[atom]
            return (capture if capture and np.ndim(atom.val) else self.constant)(
                atom.val, atom.aval
            )

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, [read(atom) for atom in eqn.invars]
            if name in _INLINED:
                body = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
                results = self.inline(body, operands, capture)
            elif name in _DROPPED:
                results = operands
            elif name == "convert_element_type" and (
                number := self.converted(operands[0], eqn.outvars[0].aval)
            ):
                results = [number]
            elif any("Axis" not in type(effect).__name__ for effect in eqn.effects):
                raise TypeError(
                    f"a formula, score_mod or mask_mod cannot have side effects; got {name}"
                )
            else:
                self.nodes.append(self.node(eqn, operands))
                results = list(self.nodes[-1].results)
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]
