"""Rewrites a formula, or evaluates it in JAX with some of its primitives replaced."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, dtypes, numerics
from jax_metal_ops._src.typing import Size

from .graph import Formula, Node, Type
from .grids import shared

_HALVES = np.dtype(np.float16), np.dtype(jnp.bfloat16)
# The meaning of these depends on the exact dtype.
_TYPED = {"bitcast_convert_type", "nextafter", "call_hi_primitive"}
_MOST_NUMBERS = 16  # A kernel has room for only so many inputs.
_FEW = 32  # An array of up to this many elements may be copied for each evaluation.
_GUARDED = {"reduce_sum", "reduce_max", "reduce_min"}
# These give the same whole numbers in f32 as in ints, up to _EXACT.
_ALIKE_IN_FLOATS, _EXACT = {"add", "sub", "abs", "max", "min"}, 2**24


def is_half(value: object) -> bool:
    return isinstance(value, np.dtype) and value in _HALVES


def widened(x: Any) -> Array:
    return x.astype(np.float32) if is_half(x.dtype) else x


def _in_f32(formula: Formula) -> Callable[..., list[Array]]:
    """Gives the formula with f32 in place of half precision, in its inputs and all through it."""

    def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        has_body = node.bodies or any(hasattr(v, "eqns") for v in node.params.values())
        if node.name in _TYPED or has_body:
            types = (formula.types[i].dtype for i in node.operands)
            operands = [
                x.astype(t) if is_half(t) else x for x, t in zip(operands, types, strict=True)
            ]
        else:
            wide = {name: np.dtype(np.float32) for name, v in node.params.items() if is_half(v)}
            node = node._replace(params={**node.params, **wide})
        return [widened(x) for x in node.bind(*operands)]

    return lambda *arrays: formula.evaluate(arrays, apply)


def without_half_precision(
    formula: Formula, operands: Sequence[Array], rank: int
) -> tuple[Formula, list[Array]]:
    """Widens any operands of half precision, which have a grid of this rank, and the formula with
    them."""
    if not any(is_half(x.dtype) for x in operands):
        return formula, list(operands)
    operands = [widened(x) for x in operands]
    formula, more = Formula.of(_in_f32(formula), [Type.of(x, rank) for x in operands])
    return formula, [*operands, *(shared(x, rank) for x in more)]


def with_early_casts(formula: Formula, bounds: Mapping[int, Size]) -> Formula:
    """Turns a cast such as `float(j - i)` into `float(j) - float(i)`, where that is exact. The
    casts can then be hoisted. `bounds` limits the magnitudes of some integer inputs, by their
    places."""

    def function(*arrays: Array) -> list[Array]:
        floats = {
            formula.inputs[place]: (arrays[place].astype(np.float32), bound)
            for place, bound in bounds.items()
            if isinstance(bound, int) and bound <= _EXACT
        }

        def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
            if node.operands and all(i in floats for i in node.operands):
                twins, own = zip(*(floats[i] for i in node.operands), strict=True)
                if node.name in _ALIKE_IN_FLOATS and sum(own) <= _EXACT:
                    floats[node.results[0]] = node.bind(*twins)[0], sum(own)
                elif node.name == "convert_element_type" and node.params["new_dtype"] == np.float32:
                    return twins
            return node.bind(*operands)

        return formula.evaluate(arrays, apply)

    rewritten, gained = Formula.of(function, formula.input_types)
    return formula if gained else rewritten


def shielded(
    formula: Formula, is_live: Array, inputs: Sequence[Array], are_tables: Sequence[bool]
) -> list[Array]:
    """Evaluates a formula so that no cotangent reaches its inputs unless `is_live`, not even a NaN.

    Under vmap, that would copy a table for each evaluation. So a table is shielded where it is
    read.
    """
    tables = {i for i, is_table in zip(formula.inputs, are_tables, strict=True) if is_table}

    def shield(x: Array) -> Array:
        is_moved = dtypes.is_inexact(x.dtype) and isinstance(x.size, int) and x.size <= _FEW
        return jnp.where(is_live, x, lax.stop_gradient(x)) if is_moved else x

    def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        is_read = node.name in ("gather", "dynamic_slice") or tables & {*node.operands}
        return [
            shield(x) if is_read else x for x in _applied(node, operands, lambda i: i in tables)
        ]

    given = [x if is_table else shield(x) for x, is_table in zip(inputs, are_tables, strict=True)]
    return formula.evaluate(given, apply)


def _applied(
    node: Node, operands: Sequence[Array], is_table: Callable[[int], bool]
) -> Sequence[Array]:
    """Applies a node. A `cond` that takes a table becomes a selection, because vmap would give each
    evaluation a copy of the table."""
    are_tables = list(map(is_table, node.operands[1:]))
    if node.name != "cond" or not any(are_tables):
        return node.bind(*operands)
    which, *inputs = operands
    branches = [
        shielded(body, which == n, inputs, are_tables) for n, body in enumerate(node.bodies)
    ]
    return [lax.select_n(which, *cases) for cases in zip(*branches, strict=True)]


def _without_conds_of_tables(formula: Formula, varying: int) -> Formula:
    """The inputs after the first `varying` are the same in every evaluation."""
    if not any(node.name == "cond" for node in formula.nodes):
        return formula
    varies = formula.variation(
        [frozenset([0] * (place < varying)) for place in range(len(formula.inputs))]
    )

    def is_table(i: int) -> bool:
        return not (varies[i] or (isinstance(size := formula.types[i].size, int) and size <= _FEW))

    apply = functools.partial(_applied, is_table=is_table)
    rewritten, gained = Formula.of(lambda *xs: formula.evaluate(xs, apply), formula.input_types)
    return formula if gained else rewritten


def traced(
    function: Callable[..., Sequence[Array]], types: Sequence[Type]
) -> tuple[Formula, list[Array]]:
    """Traces a user's function, as `Formula.of` does.

    In an eager call, the floats in the formula become inputs too, so that new ones compile nothing.
    Those that simplify the program stay, which are exponents and a few plain numbers.
    """
    # The kernels never use TF32 in a formula, and so nor does XLA unless the user asks for it.
    with jax.default_matmul_precision(
        jax.config.values["jax_default_matmul_precision"] or "highest"
    ):
        formula, captured = Formula.of(function, types)
    formula, tracers = formula.with_tracers_of_rules()
    formula, captured = _without_conds_of_tables(formula, len(types)), [*captured, *tracers]
    if arguments.is_traced(lax.iota(np.int32, 1)):
        return formula, captured
    exponents = {node.operands[1] for node in formula.nodes if node.name == "pow"}
    constants = {n.results[0]: n.params["value"] for n in formula.nodes if n.primitive is None}
    numbers = {
        i: x
        for i, x in constants.items()
        if x.shape == () and dtypes.is_float(x.dtype) and i not in exponents and x not in (0, 1, 2)
    }
    if len(numbers) > _MOST_NUMBERS:
        return formula, captured
    inputs = *formula.inputs, *numbers
    return formula.giving(formula.outputs, inputs).taking(inputs), [*captured, *numbers.values()]


def _with_rule_of(node: Node, function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    ruled = jax.custom_jvp(function)
    ruled.defjvp(lambda xs, dots: (ruled(*xs), list(jax.jvp(node.bind, xs, dots)[1])))
    return ruled


def guarded(function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
    """Calls a function, with the guards of `numerics` around every sum and extremum in it.

    Those guard against faults of XLA's, which a user's formula or its transpose could meet.
    """
    formula, captured = Formula.of(function, [Type.of(x) for x in arrays])

    def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        if node.name == "custom_jvp_call":
            [body] = node.bodies
            if any(inner.name in _GUARDED for inner, _ in body.all_nodes()):
                return _with_rule_of(node, lambda *xs: body.evaluate(xs, apply))(*operands)
        if node.name in ("reduce_max", "reduce_min") and dtypes.is_float(operands[0].dtype):
            axes, least = tuple(node.params["axes"]), node.name == "reduce_min"
            return [jnp.squeeze(numerics.best(operands[0], None, axes, least), axes)]
        results = node.bind(*operands)
        return [numerics.fenced(x) for x in results] if node.name == "reduce_sum" else results

    return formula.evaluate([*arrays, *captured], apply)
