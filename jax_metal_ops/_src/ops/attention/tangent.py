"""Attention's tangent, as a linear primitive whose transpose is the gradient kernel.

Left to itself, JAX would keep the probabilities for the backward pass. This primitive keeps only
the operands, the output, and two numbers for each query.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_metal_ops._src import compat, primitives, sharding
from jax_metal_ops._src.numerics import masked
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


def _of_sinks(x: GradientOperands[Array], sums: Array) -> Array:
    """A sink is a score whose value is 0. A query with neither a key nor a sink has no total."""
    assert x.forward.sinks is not None
    row_max, total = x.statistics[..., :1], x.statistics[..., 1:]
    weight = jnp.exp(x.forward.sinks - masked(total != 0, row_max)) / masked(total != 0, total, 1)
    return -weight * sums[..., :1]


# These give each query's term of a gradient, from the query sums.
_FROM_SUMS: dict[str, Callable[[GradientOperands[Array], Array], Array]] = {
    "scale": lambda _, sums: sums[..., 1:2],
    "query_floats": lambda _, sums: sums[..., 2:],
    "sinks": _of_sinks,
}


def _in_blocks(
    x: GradientOperands[Array], wanted: dict[str, Aval], params: AttentionParams
) -> dict[str, Array]:
    """Gives the gradients that no kernel sums, which are those of the keys' floats and the
    tables."""
    shapes = tuple((name, aval.shape) for name, aval in wanted.items())
    compute = functools.partial(xla_form.field_gradients, shapes=shapes, params=params)
    types = [compat.typeof(each) for each in jax.tree.leaves(x)]
    first, *rest = sharding.with_auto_sharding(compute, types, list(wanted.values()))(x)
    reason = "no kernel sums the gradient of a table, or of a value for each key"
    first = primitives.handed_over(first, "score_mod's gradient", reason)
    return dict(zip(wanted, [first, *rest], strict=True))


def _transpose(cotangents: Tangents, *operands: Array, static: Static) -> list[Array | None]:
    x, tangents = static.unpacked(operands)
    wanted = {name: each.aval for name, each in tangents.items() if ad.is_undefined_primal(each)}
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    output, statistics, *_ = operands
    of_output, of_residual = ad.instantiate_zeros(cotangents[0]), primitives.nonzero(cotangents[1])
    summed = _broadcast_axes(wanted["bias"].shape) if "bias" in wanted else None
    inputs = GradientOperands(x, output, statistics, of_output, of_residual)
    params = GradientParams.of(
        static.params, bias_summed_along=summed, sums_floats="query_floats" in wanted
    )
    results = bind(GRADIENT, inputs, params)
    gradients = dict(zip(("query", "key", "value", "sums", "bias"), results, strict=False))
    for name in filter(wanted.__contains__, _FROM_SUMS):
        terms = _FROM_SUMS[name](inputs, gradients["sums"])
        gradients[name] = jnp.sum(terms, _broadcast_axes(wanted[name].shape), keepdims=True)
    if by_xla := {name: x for name, x in wanted.items() if name in ("key_floats", "float_tables")}:
        gradients |= _in_blocks(inputs, by_xla, static.params)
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
