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

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.typing import Shape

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
    meaning: Hashable = None  # This describes the parameters, if that has been done in advance.

    @property
    def name(self) -> str:
        return self.primitive.name if self.primitive else "constant"

    def bind(self, *arrays: Array) -> Sequence[Array]:
        if self.primitive is None:
            return [self.params["value"]]
        results = compat.rebind(self.primitive, compat.varying_alike(*arrays), self.params)
        return results if self.primitive.multiple_results else [results]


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
        formula, captured = _traced(function, types)
        # To describe a rule of differentiation, we trace it. That cannot wait for a comparison,
        # because older versions of JAX compare keys while they hold a lock that tracing needs.
        nodes = tuple(
            node._replace(meaning=_described_params(formula, node, ())) if _jaxprs(node) else node
            for node in formula.nodes
        )
        return dataclasses.replace(formula, nodes=nodes), captured

    @classmethod
    def of_jaxpr(cls, jaxpr: Any) -> "Formula":
        """Takes the body of a primitive, whose own arrays stay inside it as constants."""
        flattener = _Flattener()
        inputs = tuple(flattener.value(var.aval) for var in jaxpr.jaxpr.invars)
        outputs = flattener.inline(jaxpr, inputs)
        whole = cls(flattener.types, inputs, tuple(flattener.nodes), tuple(outputs))
        return whole.giving(outputs).taking(inputs)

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
            for body in filter(None, [*bodies(node), expansion(node, self.types)]):
                yield from body.all_nodes()

    def description(self, open_rules: tuple[Hashable, ...] = ()) -> Hashable:
        """States all that the formula does, with its values numbered in order."""
        order = [*self.inputs, *(i for node in self.nodes for i in node.results)]
        number = {value: place for place, value in enumerate(order)}.__getitem__
        nodes = tuple(
            (node.primitive, _described_params(self, node, open_rules), *map(number, node.operands))
            for node in self.nodes
        )
        return tuple(self.input_types), nodes, tuple(map(number, self.outputs))

    @functools.cached_property
    def _key(self) -> tuple[int, Hashable]:
        description = self.description()
        return hash(description), description

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Formula) and self._key == other._key)

    def digest(self) -> str:
        """Gives a short text that differs between formulas, and is the same in every process."""
        types = [jax.ShapeDtypeStruct(*each) for each in self.input_types]
        with compat.without_mesh():
            jaxpr = jax.make_jaxpr(self)(*types)
        values = (node.params["value"] for node, _ in self.all_nodes() if node.primitive is None)
        data = b"".join(x.tobytes() for x in values if isinstance(x, np.ndarray))
        return hashlib.sha256(str(jaxpr).encode() + data).hexdigest()

    def __repr__(self) -> str:
        return f"<formula: {' '.join(node.name for node in self.nodes)}>"


def _traced(
    function: Callable[..., Sequence[Array]], types: Sequence[Type]
) -> tuple[Formula, list[Array]]:
    # The new function keeps JAX from reusing a trace, which could hold an old closure.
    traced = jax.make_jaxpr(lambda *arrays: function(*arrays))
    with compat.without_mesh():
        jaxpr = traced(*(jax.ShapeDtypeStruct(*each) for each in types))
    return _Flattener().flatten(jaxpr)


def _is_jaxpr(value: object) -> bool:
    return hasattr(value, "jaxpr") and hasattr(value, "consts")


def _jaxprs(node: Node) -> list[Any]:
    values = (x for v in node.params.values() for x in (v if type(v) is tuple else [v]))
    return list(filter(_is_jaxpr, values))


def expansion(node: Node, types: Mapping[int, Type]) -> Formula | None:
    """Newer versions of JAX keep some functions, such as `searchsorted`, as one primitive."""
    if node.primitive is None or node.name != "call_hi_primitive":
        return None
    expand = functools.partial(node.primitive.to_lojax, **node.params)
    formula, captured = _traced(expand, [types[i] for i in node.operands])
    return None if captured else formula.giving(formula.outputs).taking(formula.inputs)


def bodies(node: Node) -> list[Formula]:
    """Gives the functions among a node's parameters, such as the branches of a `cond`."""
    return list(map(Formula.of_jaxpr, _jaxprs(node)))


class _Same(NamedTuple):
    """Stands for an object that equals only itself. It keeps the object, and so its id, alive."""

    identity: int
    keep: Callable[[], object] | None = None

    def __hash__(self) -> int:
        return self.identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.identity == other.identity


def _described(value: Any, open_rules: tuple[Hashable, ...]) -> Hashable:
    if isinstance(value, np.ndarray | np.generic | float):
        return np.shape(value), np.asarray(value).dtype, np.asarray(value).tobytes()
    if _is_jaxpr(value):
        return Formula.of_jaxpr(value).description(open_rules)
    if type(value) in (tuple, list):
        return tuple(_described(each, open_rules) for each in value)
    try:
        hash(value)
    except TypeError:
        return _Same(id(value), lambda: value)
    return value


def _described_params(formula: Formula, node: Node, open_rules: tuple[Hashable, ...]) -> Hashable:
    """Each trace wraps a `custom_jvp` rule in a new function, so we describe what the rule does.

    A rule usually calls its own function. `open_rules` has those that are being described already.
    """
    if node.meaning is not None:
        return node.meaning
    if node.name != "custom_jvp_call":
        return tuple((name, _described(value, open_rules)) for name, value in node.params.items())
    body = _described(node.params["call_jaxpr"], open_rules)
    if body in open_rules:
        return body, open_rules.index(body)
    types = [formula.types[i] for i in node.operands]
    moved = [i for i, each in enumerate(types) if dtypes.is_inexact(each.dtype)]

    def tangents(*arrays: Array) -> Sequence[Array]:
        def of_moved(*values: Array) -> Sequence[Array]:
            given = dict(zip(moved, values, strict=True))
            return node.bind(*(given.get(i, x) for i, x in enumerate(arrays[: len(types)])))

        primals = tuple(arrays[i] for i in moved)
        return jax.tree.leaves(jax.jvp(of_moved, primals, arrays[len(types) :]))

    try:
        rule, captured = _traced(tangents, [*types, *(types[i] for i in moved)])
    except Exception:  # A rule may refuse to run, which matters only if a derivative is taken.
        return _Same(id(node), lambda: node)
    if captured or len(open_rules) > 2:
        return _Same(id(node), lambda: node)
    return body, rule.description((*open_rules, body))


def _are_indices(x: Any) -> bool:
    """Indexing with a list makes a few NumPy integers. As constants, they cost a kernel nothing."""
    return not isinstance(x, Array) and np.size(x) <= _FEW_INDICES and x.dtype.kind in "biu"


class _Flattener:
    def __init__(self) -> None:
        self.types: dict[int, Type] = {}
        self.nodes: list[Node] = []
        self.numbers: dict[int, np.ndarray] = {}  # These are the constants that are real scalars.

    def flatten(self, closed: Any) -> tuple[Formula, list[Array]]:
        inputs = [self.value(var.aval) for var in closed.jaxpr.invars]
        captured: dict[int, Array] = {}

        def capture(x: Any, aval: Any) -> int:
            if _are_indices(x):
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
                raise TypeError(f"a formula cannot have side effects, but this one calls {name}")
            else:
                unplaced = dict.fromkeys({"sharding", "out_sharding"} & eqn.params.keys())
                results = [self.value(var.aval) for var in eqn.outvars]
                params = {**eqn.params, **unplaced}
                self.nodes.append(Node(eqn.primitive, params, tuple(operands), tuple(results)))
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]
