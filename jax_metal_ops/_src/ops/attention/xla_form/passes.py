"""The XLA forms of the forward pass and of the gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src.formulas import summed_to
from jax_metal_ops._src.numerics import fenced_sum, masked, spread
from jax_metal_ops._src.ops.attention.family import (
    AttentionParams,
    GradientOperands,
    GradientParams,
    Operands,
)
from jax_metal_ops._src.typing import Shape

from . import blocks
from .softmax import Softmax
from .visibility import Visibility, cleaned


def unread_pairs(x: Operands[Array]) -> Array:
    """Stands in for the statistics or the query sums, where nothing will read them."""
    return jnp.zeros((*x.scores_shape()[:-1], 2), np.float32)


def _in_blocks(
    function: Callable[[Any, Any], Sequence[Array]],
    operands: Any,
    params: AttentionParams,
    axes: Sequence[int | None],
) -> list[Array]:
    """Only a call with functions or dropout runs in blocks. Any other stores its scores, as JAX's
    attention does, so that XLA can share them between the passes."""
    x = operands if isinstance(operands, Operands) else operands.forward
    if not (params.functions or params.dropout_bits):
        return list(function(0, operands))
    return blocks.over_queries(function, operands, x.scores_shape(), axes)


def attention(x: Operands[Array], params: AttentionParams) -> list[Array]:
    def results(first: Any, x: Operands[Array]) -> list[Array]:
        softmax = Softmax(x, params, first)
        row_max = masked(softmax.has_total, softmax.row_max, -np.inf)
        pairs = jnp.concatenate([row_max, softmax.total / softmax.unit], -1)
        return [softmax.weighted(x.value), softmax.groups.as_scores(pairs)]

    return _in_blocks(results, x._replace(value=cleaned(x, params).value), params, (-3, -2))


def _differentiable(params: AttentionParams, first: Any, x: Operands[Array]) -> list[Array]:
    softmax = Softmax(x, params, first)
    return [softmax.weighted(x.value), softmax.groups.as_scores(jnp.log(softmax.divisor))]


def differentiable(x: Operands[Array], params: AttentionParams) -> list[Array]:
    """Gives the output, and an array with the derivatives of each query's logsumexp."""
    return _in_blocks(
        functools.partial(_differentiable, params), cleaned(x, params), params, (-3, -2)
    )


@functools.partial(jax.jit, static_argnames=("shapes", "params"))
def field_gradients(
    operands: GradientOperands[Array],
    shapes: tuple[tuple[str, Shape], ...],
    params: AttentionParams,
) -> list[Array]:
    """Gives the gradients of some operands that all the queries share, by their names and
    shapes."""

    def results(first: Any, block: GradientOperands[Array]) -> list[Array]:
        x, _, _, cotangent, of_residual = block

        def of_fields(fields: dict[str, Any]) -> list[Array]:
            return _differentiable(params, first, x._replace(**fields))[
                : 1 + (of_residual is not None)
            ]

        # Under vmap, a field may lack a batch axis that its gradient has, or the reverse.
        fields = {
            name: getattr(x, name) + np.zeros((*shape[:-2], 1, 1), np.float32)
            for name, shape in shapes
        }
        [pulled] = jax.vjp(of_fields, fields)[1](
            [cotangent] if of_residual is None else [cotangent, of_residual]
        )
        return [summed_to(pulled[name], shape) for name, shape in shapes]

    seeing, _ = Visibility(operands.forward, params).rows()
    clean = operands._replace(
        forward=cleaned(operands.forward, params), cotangent=masked(seeing, operands.cotangent)
    )
    return _in_blocks(results, clean, params, [None] * len(shapes))


class _GradientInputs(NamedTuple):
    """The softmax comes from the operands as they are, which is what the forward pass took."""

    forward: Operands[Array]
    clean: Operands[Array]
    cotangent: Array
    residual_cotangent: Array | None


def _gradient_terms(params: GradientParams, first: Any, inputs: _GradientInputs) -> list[Array]:
    """The gradients are not yet rounded, and those of the keys and the values not yet masked."""
    given, x, cotangent, residual_cotangent = inputs
    softmax = Softmax(given, params, first)
    groups, wide = softmax.groups, x.scale.dtype
    # The probabilities of many keys, and their gradients, are too small for f16.
    query, key, value, cotangent = (
        each.astype(wide) if each.dtype == np.float16 else each for each in (*x[:3], cotangent)
    )
    p = softmax.terms / spread(softmax.divisor, softmax.terms)
    dp = softmax.dropped(groups.scores(cotangent, value))
    d = fenced_sum(p * dp, -1, keepdims=True)
    if residual_cotangent is not None:
        d -= groups.of_scores(residual_cotangent)
    d = masked(softmax.has_total, d)
    dz, floats = masked(softmax.live, p * (dp - spread(d, dp))), dict[str, Array]()
    if params.functions.score:
        dz, floats = softmax.pull_back(dz)
    unscaled = groups.as_queries(masked(softmax.has_keys, groups.over_keys(dz, key)))
    term = fenced_sum(unscaled * query.astype(wide), -1, keepdims=True)
    of_floats = (groups.as_scores(each[..., 0, :]).astype(wide) for each in floats.values())
    results = [
        unscaled * x.scale,
        groups.over_queries(dz, query) * x.scale,
        groups.over_queries(softmax.dropped(p), cotangent),
        jnp.concatenate([groups.as_scores(d), jnp.swapaxes(term, -2, -3), *of_floats], -1),
    ]
    if params.bias_summed_along is not None:
        results.append(jnp.sum(groups.as_scores(dz), params.bias_summed_along, keepdims=True))
    return results


def gradient(operands: GradientOperands[Array], params: GradientParams) -> list[Array]:
    """Computes the softmax again, and XLA shares that with the forward pass where it can.

    To differentiate this function, pass it `cleaned` operands.
    """
    x, summed = operands.forward, params.bias_summed_along
    seeing, seen = Visibility(x, params).rows()
    inputs = _GradientInputs(
        x, cleaned(x, params), masked(seeing, operands.cotangent), operands.residual_cotangent
    )
    axes = [-3, None, None, -2, *([] if summed is None else [None if -2 in summed else -2])]
    query, key, value, sums, *bias = _in_blocks(
        functools.partial(_gradient_terms, params), inputs, params, axes
    )
    gradients = query, masked(seen, key), masked(seen, value)
    return [
        *(each.astype(x.query.dtype) for each in gradients),
        sums,
        *(each.astype(jnp.result_type(x.bias)) for each in bias),
    ]
