"""What the ops' own rules of differentiation are built from."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_metal_ops._src import compat
from jax_metal_ops._src.core import placement, transfers

TangentRule = Callable[[Sequence[Array], Sequence[Any]], Array]


def is_zero(tangent: Any) -> bool:
    return tangent is None or isinstance(tangent, ad.Zero)


def _pushed(
    function: Callable[..., Sequence[Array]], operands: Sequence[Any], tangents: Sequence[Any]
) -> list[Array]:
    """`jax.jvp` in just the operands whose tangent is not None."""
    moved = [i for i, tangent in enumerate(tangents) if tangent is not None]

    def of_moved(*values: Array) -> list[Array]:
        given = dict(zip(moved, values, strict=True))
        return list(function(*(given.get(i, x) for i, x in enumerate(operands))))

    return jax.jvp(of_moved, [operands[i] for i in moved], [tangents[i] for i in moved])[1]


def plain_jvp(
    function: Callable[..., Sequence[Array]],
    operands: Sequence[Any],
    tangents: Sequence[Any],
    results: Sequence[Any],
) -> list[Array]:
    """The tangents of a function in plain JAX. `results` are the types that it gives."""
    types = [compat.typeof(x) for x in operands if x is not None]
    push = placement.untyped(functools.partial(_pushed, function), types, results)
    return push(list(operands), [None if is_zero(dot) else dot for dot in tangents])


def primitive_for(
    name: str,
    function: Any,
    type_of: Any,
    batch: Any,
    transpose: Any = None,
    multiple_results: bool = False,
) -> Any:
    """One that runs as `function`, and exists to give that rules of our own."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(function)
    primitive.def_abstract_eval(type_of)
    compat.register_uncached_lowering(primitive, mlir.lower_fun(function, multiple_results))
    batching.primitive_batchers[primitive] = batch
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    compat.register_for_shard_map(primitive)
    return primitive


def identity_primitive(name: str, transpose: Any = None) -> Primitive:
    """One that marks a place in a program. It passes its operand on, and marks its tangent too."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x, **_: x)
    primitive.def_abstract_eval(lambda x, **_: x)
    compat.register_uncached_lowering(primitive, lambda ctx, x, **_: [x])
    batching.defvectorized(primitive)
    ad.defjvp(primitive, lambda tangent, _, **params: primitive.bind(tangent, **params))
    ad.primitive_transposes[primitive] = transpose or (lambda cotangent, _, **__: [cotangent])
    compat.register_for_shard_map(primitive)
    return primitive


def differentiate_as_written(primitive: Primitive, function: Callable[..., Any]) -> None:
    """Gives it the tangent of `function`, which computes the same in plain JAX."""

    @transfers.of_numbers_allowed
    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        results, tree = jax.tree.flatten(primitive.bind(*primals, **params))
        plain = functools.partial(function, **params)
        types = [compat.typeof(result) for result in results]
        dots = plain_jvp(lambda *xs: jax.tree.leaves(plain(*xs)), primals, tangents, types)
        return jax.tree.unflatten(tree, results), jax.tree.unflatten(tree, dots)

    ad.primitive_jvps[primitive] = jvp


def with_tangent(result: Array, rule: TangentRule, *operands: Array) -> Array:
    """Gives `result` the tangent `rule(operands, tangents)`, where a zero tangent is None. The rule
    must close over no array. Compute `result` from the `stop_gradient` of the operands.

    `jax.custom_jvp` cannot do this. JAX drops that rule when it differentiates a loop, and takes
    any further derivative from the function's body, which has none.
    """
    return _with_tangent_p.bind(*compat.varying_alike(result, *operands), rule=rule)


def differentiated_as(
    plain: Callable[..., Array], kernel: Callable[..., Array]
) -> Callable[..., Array]:
    """Returns `kernel`, with the derivatives of `plain`. Both take the same trees of arrays."""

    def function(*arguments: Any) -> Array:
        leaves, tree = jax.tree.flatten(arguments)
        result = kernel(*lax.stop_gradient(arguments))

        def flat(*leaves: Array) -> list[Array]:
            return [plain(*jax.tree.unflatten(tree, leaves))]

        def rule(operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
            return _pushed(flat, operands, tangents)[0]

        return with_tangent(result, rule, *map(jnp.asarray, leaves))

    return function


@transfers.of_numbers_allowed
def _with_tangent_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, rule: TangentRule
) -> Any:
    result = _with_tangent_p.bind(*primals, rule=rule)
    dots = [None if is_zero(dot) or dot.dtype == jax.dtypes.float0 else dot for dot in tangents[1:]]
    if all(dot is None for dot in dots):
        return result, ad.Zero(compat.typeof(result).to_tangent_aval())
    return result, rule(primals[1:], dots)


def _with_tangent_batch(arrays: Sequence[Array], dims: Sequence[Any], *, rule: TangentRule) -> Any:
    result, *_ = placement.all_mapped(arrays, dims)
    axes, size = list(dims[1:]), result.shape[0]

    def mapped(operands: Sequence[Array], tangents: Sequence[Any]) -> Array:
        each = jax.vmap(rule, (axes, axes), axis_size=size)
        return each(list(operands), list(tangents))

    return _with_tangent_p.bind(result, *arrays[1:], rule=mapped), 0


def _first(result: Any, *_: Any, **__: Any) -> Any:
    return result


def _refuse_transpose(*_: Any, **__: Any) -> None:
    raise NotImplementedError("this function of jax_metal_ops has no transpose; use jax.vjp")


_with_tangent_p = primitive_for(
    "jax_metal_ops_with_tangent", _first, _first, _with_tangent_batch, _refuse_transpose
)
ad.primitive_jvps[_with_tangent_p] = _with_tangent_jvp
