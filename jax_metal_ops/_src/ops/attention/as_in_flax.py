"""Flax's attention in terms of ours. Flax is imported only for the calls that go back to it."""

import functools
import importlib
import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.backends import Choice, check_implementation, refuse_kernels
from jax_metal_ops._src.core import journal, transfers
from jax_metal_ops._src.ops.attention.dot_product import attend
from jax_metal_ops._src.ops.attention.portable import weight_unit


class Options(NamedTuple):
    """Flax's keywords. Those with a default belong to NNX alone, or to Linen alone."""

    broadcast_dropout: bool
    dropout_rng: Any
    dropout_rate: float
    deterministic: bool
    dtype: Any
    precision: Any
    module: Any
    promote_dtype: Any = None
    is_causal: bool = False
    force_fp32_for_softmax: bool = False
    einsum_dot_general: Any = None
    qk_attn_weights_einsum: Any = None
    attn_weights_value_einsum: Any = None


def _by_flax(query: Array, key: Array, *arrays: Any, options: Options) -> Array:
    """NNX's function if the call needs what only that has. Linen's agrees with it on the rest.

    It imports only the one that it calls, since the other may not work with the installed jax.
    """
    nnx = sys.modules.get("flax.nnx")
    needs_nnx = (
        (nnx and isinstance(options.module, nnx.Module))
        or options.promote_dtype
        or options.is_causal
        or query.shape[-2:-1] != key.shape[-2:-1]
    )
    given = {n: x for n, x in options._asdict().items() if n not in Options._field_defaults or x}
    flax = importlib.import_module("flax.nnx" if needs_nnx else "flax.linen")
    return flax.dot_product_attention(query, key, *arrays, **given)


def _promoted(arrays: tuple[Any, ...], options: Options) -> Any:
    if options.promote_dtype:
        return options.promote_dtype(arrays, dtype=options.dtype)
    if (dtype := options.dtype) is None:
        dtype = jnp.result_type(*arrays)
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.promote_types(dtype, "float32")
    return [jnp.asarray(x, dtype) for x in arrays]


def _are_regular(query: Array, key: Array, value: Array, *like_scores: Any) -> bool:
    if not query.ndim == key.ndim >= 3 or 0 in (*query.shape, *key.shape, *value.shape):
        return False
    *batch, queries, heads, size = query.shape
    keys, key_heads = key.shape[-3:-1]
    scores = (*batch, heads, queries, keys)
    return (
        dtypes.is_float(query.dtype)
        and (*value.shape[:-1], size) == key.shape == (*batch, keys, key_heads, size)
        and heads % key_heads == 0
        and all(arguments.broadcasts_to(np.shape(x), scores) for x in like_scores if x is not None)
    )


def _levels(precision: Any) -> set[lax.Precision]:
    """Empty for a named algorithm, or a mistake."""
    try:
        return set(map(lax.Precision, precision if isinstance(precision, tuple) else [precision]))
    except (TypeError, ValueError):
        return set()


def _has_dropout(options: Options) -> bool:
    """Either setting may be traced, if the other turns dropout off."""
    if arguments.is_traced(options.deterministic):
        return options.dropout_rate > 0
    return not options.deterministic and options.dropout_rate > 0


def _left_to_flax(arrays: tuple[Any, ...], options: Options) -> str | None:
    if _has_dropout(options):
        return "dropout"
    if options.module:
        return "sown attention weights"
    products = options.qk_attn_weights_einsum, options.attn_weights_value_einsum
    if options.einsum_dot_general or any(products) or not _levels(options.precision):
        return "a caller's own products"
    return None if _are_regular(*arrays) else "arrays of these shapes and dtypes"


def _for_one_query(
    q: Array, k: Array, v: Array, bias: Any, mask: Array, sees: Array, **options: Any
) -> Array:
    """Decoding reads the cache once, as far as it is filled. A query that sees nothing is made to
    see every key alike, since taking the values' mean would read them all again."""
    mask = mask | ~sees
    q = jnp.where(sees.swapaxes(-2, -3), q, 0)
    bias = None if bias is None else jnp.where(sees, lax.broadcast_to_rank(bias, q.ndim), 0)
    ends = lax.broadcast_to_rank(jnp.arange(k.shape[-3], dtype=np.int32) + 1, q.ndim)
    lengths = jnp.broadcast_to(jnp.where(mask, ends, 0).max((-3, -2, -1)), q.shape[:-3])
    return attend(q, k, v, bias, mask, key_value_seq_lengths=lengths, **options)


def _masked(q: Array, k: Array, v: Array, bias: Any, mask: Any, **options: Any) -> Array:
    """Flax masks a score by making it very low. So a query that sees no key gets the mean of all
    the values, and passes a gradient to those alone."""
    if mask is None:
        return attend(q, k, v, bias, **options)
    mask = lax.broadcast_to_rank(mask.astype(bool), q.ndim)
    sees = mask.any(-1, keepdims=True)
    if options["is_causal"]:
        positions = lax.broadcast_to_rank(jnp.arange(q.shape[-3])[:, None], q.ndim)
        sees &= mask.argmax(-1, keepdims=True) <= positions
    elif q.shape[-3] == 1:
        return _for_one_query(q, k, v, bias, mask, sees, **options)
    unit = weight_unit(v)  # which keeps the sum of huge values finite
    of_key_heads = (v * unit).mean(-3, keepdims=True) / unit
    # One for each query head. `repeat` would refuse heads that are sharded explicitly.
    means = jnp.stack([of_key_heads] * (q.shape[-2] // v.shape[-2]), -2)
    mean = lax.collapse(means, -3, -1)
    return jnp.where(sees.swapaxes(-2, -3), attend(q, k, v, bias, mask, **options), mean)


def _widened(x: Array, size: int) -> Array:
    """Zeros at the end of a head change neither product."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])


@functools.partial(
    jax.jit, static_argnames=("is_causal", "exact", "implementation"), inline=compat.INLINE_EARLY
)
def _fused(query: Array, key: Array, value: Array, bias: Any, mask: Any, **options: Any) -> Array:
    size, scale = value.shape[-1], None
    if size != query.shape[-1]:
        scale = 1 / math.sqrt(query.shape[-1])
        query, key, value = (_widened(x, max(size, key.shape[-1])) for x in (query, key, value))
    return _masked(query, key, value, bias, mask, scale=scale, **options)[..., :size]


@transfers.of_numbers_allowed
def attention(
    query: Any, key: Any, value: Any, bias: Any, mask: Any, options: Options, implementation: Choice
) -> Array:
    check_implementation(implementation)
    arrays = (*_promoted((query, key, value), options), bias, mask)
    if reason := _left_to_flax(arrays, options):
        refuse_kernels(implementation, reason)
        output = _by_flax(query, key, value, bias, mask, options=options)
        why = f"there is no kernel for {reason}, so Flax's own function takes the call"
        return journal.noted(output, "flax_attention", why)
    is_raised = _levels(options.precision) != {lax.Precision.DEFAULT}
    exact = None if options.precision is None else is_raised
    output = _fused(
        *arrays, is_causal=bool(options.is_causal), exact=exact, implementation=implementation
    )
    # Linen then multiplies the values by f32 weights.
    is_widened = options.force_fp32_for_softmax and output.dtype.itemsize < 4
    return output.astype(np.float32) if is_widened else output
