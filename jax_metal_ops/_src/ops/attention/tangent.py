"""Attention's tangent, as a linear primitive whose transpose is the gradient kernel.

Left to itself, JAX would keep the probabilities for the backward pass. This keeps the operands, the
output and two numbers for each query.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jax_metal_ops._src import compat
from jax_metal_ops._src.core import placement, transfers
from jax_metal_ops._src.core.derivatives import (
    differentiate_as_written,
    is_zero,
    plain_jvp,
    primitive_for,
)
from jax_metal_ops._src.core.equation import Role, declared_operands
from jax_metal_ops._src.core.primitive import bind, with_batch_axis
from jax_metal_ops._src.ops.attention import portable
from jax_metal_ops._src.ops.attention.family import PARAMETERS, per_query
from jax_metal_ops._src.ops.attention.gradient import GRADIENT
from jax_metal_ops._src.ops.attention.portable import Operands

Names = tuple[str, ...]


def tangent(
    x: Operands, results: Sequence[Array], tangents: Operands, **params: Any
) -> list[Array]:
    """Those of the output and of each query's logsumexp, given the op's `results` for `x`."""
    given = {name: each for name, each in x._asdict().items() if each is not None}
    moved = {name: each for name, each in tangents._asdict().items() if not is_zero(each)}
    operands = compat.varying_alike(*results, *given.values(), *moved.values())
    return _tangent_p.bind(*operands, given=tuple(given), moved=tuple(moved), **params)


def _unpacked(
    operands: Sequence[Any], given: Names, moved: Names
) -> tuple[Operands, dict[str, Any]]:
    x = Operands(**dict(zip(given, operands[2:], strict=False)))
    return x, dict(zip(moved, operands[2 + len(given) :], strict=True))


def _broadcast_axes(shape: Sequence[Any]) -> tuple[int, ...]:
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] == 1)


def _types(output: Any, *_: Any, **__: Any) -> list[Any]:
    return [output, per_query(output, 1)]


@functools.partial(jax.jit, static_argnames=("given", "moved", *PARAMETERS))
def _plain(*operands: Array, given: Names, moved: Names, **params: Any) -> list[Array]:
    x, tangents = _unpacked(operands, given, moved)

    def results(*operands: Any) -> list[Array]:
        return portable.differentiable(Operands(*operands), **params)

    # Under vmap, a bias or a scale may have a batch axis that its tangent lacks, or the reverse.
    for name in moved:
        if getattr(x, name).shape != tangents[name].shape:
            primal, tangents[name] = jnp.broadcast_arrays(getattr(x, name), tangents[name])
            x = x._replace(**{name: primal})
    spread = [tangents.get(name) for name in Operands._fields]
    return plain_jvp(results, x, spread, _types(compat.typeof(operands[0])))


@transfers.of_numbers_allowed
def _transpose(cotangents: Any, *operands: Any, given: Names, moved: Names, **params: Any) -> Any:
    x, tangents = _unpacked(operands, given, moved)
    wanted = {name: each.aval for name, each in tangents.items() if ad.is_undefined_primal(each)}
    if all(map(is_zero, cotangents)):
        return [None] * len(operands)
    of_residual = None if is_zero(cotangents[1]) else cotangents[1]
    summed = _broadcast_axes(wanted["bias"].shape) if "bias" in wanted else ()
    params |= {"has_bias_gradient": "bias" in wanted, "summed": summed}
    results = bind(
        GRADIENT, *x, *operands[:2], ad.instantiate_zeros(cotangents[0]), of_residual, **params
    )
    gradients = dict(zip(("query", "key", "value", "scale", "bias"), results, strict=False))
    if "scale" in wanted:
        axes = _broadcast_axes(wanted["scale"].shape)
        gradients["scale"] = jnp.sum(gradients["scale"][..., 1:], axes, keepdims=True)
    pulled = (
        placement.sharded_as(gradients[name], wanted[name]) if name in wanted else None
        for name in moved
    )
    return [*[None] * (2 + len(given)), *pulled]


def _batch(operands: Sequence[Array], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    names = "output", "statistics", *params["given"], *params["moved"]
    roles: list[Role] = [declared_operands(GRADIENT.target)[name] for name in names]
    arrays, dim = with_batch_axis(operands, dims, roles)
    return _tangent_p.bind(*placement.sharded_together(arrays, roles), **params), (dim, dim)


# It takes the output, the statistics, the operands named in `given`, and the tangents of `moved`.
_tangent_p = primitive_for(
    "jax_metal_ops_attention_tangent", _plain, _types, _batch, _transpose, multiple_results=True
)
differentiate_as_written(_tangent_p, _plain)
