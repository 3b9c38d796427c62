"""Attention's tangent, as a linear primitive whose transpose is the gradient kernel.

Left to itself, JAX would keep the probabilities for the backward pass. This primitive keeps only
the operands, the output, and two numbers for each query.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_metal_ops._src import compat, primitives, sharding
from jax_metal_ops._src.primitives import bind
from jax_metal_ops._src.typing import Array, Aval, Axes, Dims, Dots, Shape, Tangents

from . import xla_form
from .family import AttentionParams, GradientOperands, GradientParams, Operands, per_query
from .gradient import GRADIENT


class Static(NamedTuple):
    """The primitive takes the output, the statistics, the operands named in `given`, and then the
    tangents of those named in `moved`."""

    given: tuple[str, ...]
    moved: tuple[str, ...]
    params: AttentionParams

    def unpacked(self, operands: Sequence[Any]) -> tuple[Operands[Array], dict[str, Any]]:
        x = Operands(**dict(zip(self.given, operands[2:], strict=False)))
        return x, dict(zip(self.moved, operands[2 + len(self.given) :], strict=True))


def tangent(
    x: Operands[Array], results: Sequence[Array], dots: Dots, params: AttentionParams
) -> list[Array]:
    """Gives the tangents of the output and of each query's logsumexp. `results` are the op's."""
    operands = compat.varying_alike(*results, *jax.tree.leaves(x), *dots.values())
    static = Static(primitives.operand_names(x), tuple(dots), params)
    return _tangent_p.bind(*operands, static=static)


def _broadcast_axes(shape: Shape) -> Axes:
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] == 1)


def _types(output: Aval, *_: Aval, **__: object) -> list[Aval]:
    return [output, per_query(output, 1)]


@functools.partial(jax.jit, static_argnames="static")
def _in_xla(*operands: Array, static: Static) -> list[Array]:
    x, tangents = static.unpacked(operands)

    def results(*operands: Array) -> list[Array]:
        return xla_form.differentiable(Operands(*operands), static.params)

    # Under vmap, a bias or a scale may have a batch axis that its tangent lacks, or the reverse.
    for name in static.moved:
        if getattr(x, name).shape != tangents[name].shape:
            primal, tangents[name] = jnp.broadcast_arrays(getattr(x, name), tangents[name])
            x = x._replace(**{name: primal})
    dots = [tangents.get(name) for name in Operands._fields]
    return primitives.tangents_by_jax(results, x, dots, _types(compat.typeof(operands[0])))


def _transpose(cotangents: Tangents, *operands: Array, static: Static) -> list[Array | None]:
    x, tangents = static.unpacked(operands)
    wanted = {name: each.aval for name, each in tangents.items() if ad.is_undefined_primal(each)}
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    output, statistics, *_ = operands
    of_output, of_residual = ad.instantiate_zeros(cotangents[0]), primitives.nonzero(cotangents[1])
    summed = _broadcast_axes(wanted["bias"].shape) if "bias" in wanted else None
    inputs = GradientOperands(x, output, statistics, of_output, of_residual)
    results = bind(GRADIENT, inputs, GradientParams.of(static.params, summed))
    gradients = dict(zip(("query", "key", "value", "scale", "bias"), results, strict=False))
    if "scale" in wanted:
        axes = _broadcast_axes(wanted["scale"].shape)
        gradients["scale"] = jnp.sum(gradients["scale"][..., 1:], axes, keepdims=True)
    pulled = (
        sharding.sharded_as(gradients[name], wanted[name]) if name in wanted else None
        for name in static.moved
    )
    return [*[None] * (2 + len(static.given)), *pulled]


def _batch(
    operands: Sequence[Array], dims: Dims, *, static: Static
) -> tuple[list[Array], tuple[int, int]]:
    names = "output", "statistics", *static.given, *static.moved
    arrays = primitives.batched_like_operands(GRADIENT, names, operands, dims)
    return _tangent_p.bind(*arrays, static=static), (0, 0)


_tangent_p = primitives.define_primitive(
    "attention_tangent", _in_xla, _types, _batch, _transpose, multiple_results=True
)
primitives.differentiate_as_written(_tangent_p, _in_xla)
