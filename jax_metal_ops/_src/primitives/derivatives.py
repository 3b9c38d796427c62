"""The parts that the ops build their rules of differentiation from."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_metal_ops._src import compat, sharding
from jax_metal_ops._src.typing import Aval, Dims, Tangent, Tangents

from .auxiliary import define_jvp, define_primitive, first_operand

Optionals = Sequence[Array | None]
# It takes the operands and their tangents, with None for a zero, and gives the result's tangent.
TangentRule = Callable[[Sequence[Array], Optionals], Array]


def nonzero(tangent: Tangent | None) -> Array | None:
    """Gives None in place of a tangent that JAX knows to be zero, as an integer's always is."""
    if tangent is None or isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0:
        return None
    return tangent


def zero_tangent(x: Array) -> ad.Zero:
    return ad.Zero(compat.typeof(x).to_tangent_aval())


def of_some(
    function: Callable[..., Sequence[Array]], operands: Optionals, moved: Sequence[int]
) -> Callable[..., list[Array]]:
    """Gives a function of only the operands in the places `moved`. The others stay as they are."""

    def of_moved(*values: Array) -> list[Array]:
        given = dict(zip(moved, values, strict=True))
        return list(function(*(given.get(i, x) for i, x in enumerate(operands))))

    return of_moved


def jvp_in_some(
    function: Callable[..., Sequence[Array]], operands: Optionals, tangents: Optionals
) -> list[Array]:
    """Applies `jax.jvp` to only those operands whose tangent is not None."""
    moved = [i for i, tangent in enumerate(tangents) if tangent is not None]
    of_moved = of_some(function, operands, moved)
    return jax.jvp(of_moved, [operands[i] for i in moved], [tangents[i] for i in moved])[1]


def tangents_by_jax(
    function: Callable[..., Sequence[Array]],
    operands: Optionals,
    tangents: Sequence[Tangent | None],
    result_types: Sequence[Aval],
) -> list[Array]:
    """Lets JAX differentiate a function that is written in plain JAX, on any mesh."""
    types = [compat.typeof(x) for x in operands if x is not None]
    jvp = sharding.with_auto_sharding(functools.partial(jvp_in_some, function), types, result_types)
    return jvp(list(operands), list(map(nonzero, tangents)))


def differentiate_as_written(primitive: Primitive, function: Callable[..., object]) -> None:
    """Gives a primitive the tangent of `function`, which computes the same thing in plain JAX."""

    def jvp(primals: Sequence[Array], tangents: Tangents, **params: object) -> object:
        results, tree = jax.tree.flatten(primitive.bind(*primals, **params))
        plain = functools.partial(function, **params)
        types = [compat.typeof(result) for result in results]
        dots = tangents_by_jax(lambda *xs: jax.tree.leaves(plain(*xs)), primals, tangents, types)
        return jax.tree.unflatten(tree, results), jax.tree.unflatten(tree, dots)

    define_jvp(primitive, jvp)


def with_tangent(result: Array, rule: TangentRule, *operands: Array) -> Array:
    """Gives `result` the tangent `rule(operands, tangents)`.

    Compute `result` from the `stop_gradient` of the operands. The rule must close over no array.

    `jax.custom_jvp` cannot do this job. JAX drops that rule when it differentiates a loop, and then
    takes any further derivative from the function's body, which has none.
    """
    return _with_tangent_p.bind(*compat.varying_alike(result, *operands), rule=rule)


def differentiated_as(
    plain: Callable[..., Array], kernel: Callable[..., Array]
) -> Callable[..., Array]:
    """Returns `kernel`, with the derivatives of `plain`. Both take the same trees of arrays."""

    def function(*trees: object) -> Array:
        leaves, tree = jax.tree.flatten(trees)
        result = kernel(*lax.stop_gradient(trees))

        def flat(*leaves: Array) -> list[Array]:
            return [plain(*jax.tree.unflatten(tree, leaves))]

        def rule(operands: Sequence[Array], tangents: Optionals) -> Array:
            return jvp_in_some(flat, operands, tangents)[0]

        return with_tangent(result, rule, *map(jnp.asarray, leaves))

    return function


def _with_tangent_jvp(
    primals: Sequence[Array], tangents: Tangents, *, rule: TangentRule
) -> tuple[Array, Tangent]:
    result, dots = _with_tangent_p.bind(*primals, rule=rule), list(map(nonzero, tangents[1:]))
    if all(dot is None for dot in dots):
        return result, zero_tangent(result)
    return result, rule(primals[1:], dots)


def _with_tangent_batch(
    arrays: Sequence[Array], dims: Dims, *, rule: TangentRule
) -> tuple[Array, int]:
    result, *_ = sharding.all_mapped(arrays, dims)
    axes, size = list(dims[1:]), result.shape[0]

    def mapped(operands: Sequence[Array], tangents: Optionals) -> Array:
        each = jax.vmap(rule, (axes, axes), axis_size=size)
        return each(list(operands), list(tangents))

    return _with_tangent_p.bind(result, *arrays[1:], rule=mapped), 0


def _refuse_transpose(*_: object, **__: object) -> None:
    raise NotImplementedError("this function of jax_metal_ops has no transpose; use jax.vjp")


_with_tangent_p = define_primitive(
    "with_tangent", first_operand, first_operand, _with_tangent_batch, _refuse_transpose
)
define_jvp(_with_tangent_p, _with_tangent_jvp)
