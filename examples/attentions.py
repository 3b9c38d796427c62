"""Four ways to write a Llama's attention: two in plain JAX, and two with jax_metal_ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from llama import Attention

import jax_metal_ops as jmo

# A softmax takes the keywords of `jmo.softmax`, and returns the weights and a divisor. It may leave
# the weights unnormalised, because their product with the values is divided by the divisor.
Softmax = Callable[..., tuple[Array, Any]]
BLOCK = 256


def in_one_call(function: Callable[..., Array], **options: Any) -> Attention:
    """Builds attention from `jmo.dot_product_attention`, or from its namesake in `jax.nn`."""

    def decode(q: Array, keys: Array, values: Array, position: Array) -> Array:
        lengths = jnp.full(len(q), position + 1)
        return function(q, keys, values, key_value_seq_lengths=lengths, **options)

    return Attention(partial(function, is_causal=True, **options), decode)


def as_factors(k: Array, v: Array) -> tuple[Array, Array]:
    """Lays the keys and values out as stacks of matrices that XLA can multiply without a copy.

    The batch and the heads share one axis. If the batch had an axis of its own, XLA would copy the
    whole cache at each step when the batch size is 1.
    """
    return jax.lax.collapse(k.transpose(0, 2, 3, 1), 0, 2), jax.lax.collapse(v.swapaxes(1, 2), 0, 2)


def between_products(softmax: Softmax, q: Array, keys: Array, values: Array) -> Array:
    """Computes attention as a softmax between two matrix products.

    The query heads that share a key head go into one product, so the keys need not be repeated.
    """
    batch, length, heads, size = q.shape
    grouped = q.swapaxes(1, 2).reshape(len(keys), -1, length, size)
    weights, total = softmax(jnp.einsum("kgth,khs->kgts", grouped, keys), scale=size**-0.5)
    mixed = jnp.einsum("kgts,ksh->kgth", weights, values) / total
    return mixed.astype(q.dtype).reshape(batch, heads, length, size).swapaxes(1, 2)


def in_three_steps(softmax: Softmax, prefill: Callable[..., Array]) -> Attention:
    def decode(q: Array, keys: Array, values: Array, position: Array) -> Array:
        filled = jnp.arange(keys.shape[-1]) <= position
        return between_products(partial(softmax, where=filled), q, keys, values)

    return Attention(
        lambda q, k, v: prefill(softmax, q, *as_factors(k, v)), decode, as_factors, (2, 1)
    )


def plain_softmax(scores: Array, scale: float, where: Array) -> tuple[Array, Array]:
    wide = jnp.where(where, scores.astype("float32") * scale, -jnp.inf)
    powers = jnp.exp(wide - wide.max(-1, keepdims=True))
    return powers.astype(scores.dtype), powers.sum(-1, keepdims=True)


def all_at_once(softmax: Softmax, q: Array, keys: Array, values: Array) -> Array:
    return between_products(partial(softmax, is_causal=True), q, keys, values)


def in_blocks(softmax: Softmax, q: Array, keys: Array, values: Array) -> Array:
    """Skips most masked pairs, by giving each block of queries only the keys up to its end."""
    blocks = []
    for start in range(0, q.shape[1], BLOCK):
        end = min(start + BLOCK, q.shape[1])
        causal = partial(softmax, where=jnp.tri(end - start, end, start, bool))
        blocks.append(between_products(causal, q[:, start:end], keys[..., :end], values[:, :end]))
    return jnp.concatenate(blocks, 1)


def every_way(dtype: str, implementation: Any = None) -> dict[str, Attention]:
    cudnn = "cudnn" if jax.default_backend() == "gpu" and dtype != "float32" else None
    usual = in_one_call(jax.nn.dot_product_attention, implementation=cudnn or "xla")

    def our_softmax(scores: Array, **options: Any) -> tuple[Array, int]:
        return jmo.softmax(scores, **options, implementation=implementation), 1

    return {
        "jax.nn, cuDNN" if cudnn else "jax.nn": usual,
        "tuned JAX": in_three_steps(plain_softmax, in_blocks),
        "jmo.softmax": in_three_steps(our_softmax, all_at_once),
        "jmo attention": in_one_call(jmo.dot_product_attention, implementation=implementation),
    }
