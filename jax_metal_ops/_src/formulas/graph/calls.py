"""Applies the primitives that hold functions, by tracing those functions again.

The jaxprs in such a primitive's parameters have the types of the trace that made them. A formula
may run under another mesh, or on values that vary along more axes of a shard_map, and JAX would
then refuse those jaxprs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import compat

if TYPE_CHECKING:
    from .formula import Formula, Node
    from .rules import Rule

Function = Callable[..., Sequence[Array]]


def _cond(bodies: Sequence["Formula"], _: Mapping[str, Any], *xs: Array) -> list[Array]:
    branches = [lambda *ys, body=body: compat.varying_as(body(*ys), xs) for body in bodies]
    return lax.switch(xs[0], branches, *xs[1:])


def _scan(bodies: Sequence["Formula"], params: Mapping[str, Any], *xs: Array) -> list[Array]:
    [body], (fixed, carried) = bodies, compat.scan_counts(params)

    def turn(carry: list[Array], sliced: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        results = compat.varying_as(body(*xs[:fixed], *carry, *sliced), xs)
        return results[:carried], results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(
        turn, list(xs[fixed : fixed + carried]), xs[fixed + carried :], **options
    )
    return [*carry, *stacked]


def _while(bodies: Sequence["Formula"], params: Mapping[str, Any], *xs: Array) -> list[Array]:
    body, test = bodies
    tested = params["cond_nconsts"]
    fixed = tested + params["body_nconsts"]

    def goes_on(carry: list[Array]) -> Array:
        return jnp.asarray(test(*xs[:tested], *carry)[0])

    def turn(carry: list[Array]) -> list[Array]:
        results = compat.varying_as(body(*xs[tested:fixed], *carry), xs)
        if not (rank := len(test.output_types[0].shape)):
            return results
        # After vmap, the test has a result for each entry, and only some entries may go on.
        moves = (jnp.expand_dims(goes_on(carry), range(rank, x.ndim)) for x in carry)
        return list(map(jnp.where, moves, results, carry))

    return lax.while_loop(lambda carry: goes_on(carry).any(), turn, list(xs[fixed:]))


def _with_jvp(body: Function, rule: "Rule") -> Function:
    def jvp(xs: Sequence[Array], dots: Sequence[Array]) -> tuple[list[Array], list[Any]]:
        results, tangents = rule(xs, [dots[i] for i in rule.moved])
        given = dict(zip(rule.inexact, compat.varying_as(tangents, xs), strict=True))
        return compat.varying_as(results, xs), [
            given[i] if i in given else np.zeros(x.shape, jax.dtypes.float0)
            for i, x in enumerate(results)
        ]

    function = jax.custom_jvp(lambda *xs: compat.varying_as(body(*xs), xs))
    function.defjvp(jvp)
    return function


def _with_vjp(body: Function, rule: "Rule") -> Function:
    def backward(xs: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        _, pulled = rule(xs, [cotangents[i] for i in rule.inexact])
        given = dict(zip(rule.moved, compat.varying_as(pulled, xs), strict=True))
        return tuple(map(given.get, range(len(xs))))

    function = jax.custom_vjp(lambda *xs: compat.varying_as(body(*xs), xs))
    function.defvjp(lambda *xs: (compat.varying_as(rule.results(xs), xs), xs), backward)
    return function


_CONTROL = {"cond": _cond, "scan": _scan, "while": _while}


def applied(node: "Node", operands: Sequence[Array]) -> Sequence[Array]:
    assert node.primitive is not None
    operands = compat.varying_alike(*operands)
    if node.rule and node.rule.is_plain:
        with_rule = _with_jvp if node.rule.is_forward else _with_vjp
        return with_rule(node.bodies[0], node.rule)(*operands)
    # Two kinds of node keep their jaxprs, because a new trace would lose a mark that they need. One
    # is a cond that chooses by platform. The other is a scan that an old JAX has marked as linear.
    is_marked = node.params.get("branches_platforms") or any(node.params.get("linear", ()))
    if node.name in _CONTROL and not is_marked:
        return _CONTROL[node.name](node.bodies, node.params, *operands)
    results = compat.rebind(node.primitive, operands, node.params)
    return results if node.primitive.multiple_results else [results]
