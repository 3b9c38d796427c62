"""Runs attention with the jax-mps plugin's fused kernel, where that has our meaning.

The plugin replaces `jax.nn.dot_product_attention` with a fused kernel. It finds no attention in
StableHLO, so there our XLA form would store the scores. Its replacement reads a mask's axes in
another order, and aligns `is_causal` with the last key. It has no rule for `vmap` or `jvp`, and
needs none here: these forms are traced while the program is lowered, after every transformation.
"""

import functools

import jax

from jax_metal_ops._src.typing import Array, Aval

from .family import KERNEL_DTYPES, AttentionParams, GradientOperands, GradientParams, Operands
from .window import OPEN
from .xla_form import unread_pairs


def can_take(x: Operands[Aval], params: AttentionParams) -> bool:
    """The plugin takes calls that hide no key, and causal ones with as many queries as keys."""
    queries, keys = x.scores_shape()[-2:]
    hiding = x.bias, x.mask, x.query_lengths, x.key_lengths, x.offsets
    return (
        params.known_scale is not None
        and x.query.dtype in KERNEL_DTYPES
        and 0 not in (*x.query.shape, keys)
        and all(each is None for each in hiding)
        and params.left == OPEN
        and (params.right == OPEN or (params.right == 0 and queries == keys))
    )


def _output(params: AttentionParams, *arrays: Array) -> Array:
    """This names no implementation, because the plugin leaves alone any call that does."""
    with_one_batch_axis = (x.reshape(-1, *x.shape[-3:]) for x in arrays)
    output = jax.nn.dot_product_attention(
        *with_one_batch_axis, scale=params.known_scale, is_causal=params.right == 0
    )
    return output.reshape(arrays[0].shape)


def attention(x: Operands[Array], params: AttentionParams) -> list[Array]:
    """Gives no real statistics, because no form of the gradient reads them on this platform."""
    return [_output(params, *x[:3]), unread_pairs(x)]


def gradient(x: GradientOperands[Array], params: GradientParams) -> list[Array]:
    """Gives no real query sums. They serve only the scale's gradient, and the scale is constant."""
    _, pull_back = jax.vjp(functools.partial(_output, params), *x.forward[:3])
    return [*pull_back(x.cotangent), unread_pairs(x.forward)]
