"""Computes Flax's attention with ours. Flax is imported only for calls that go back to it."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes, primitives
from jax_metal_ops._src.ops.random import keys as random_keys
from jax_metal_ops._src.typing import ArrayLike, Choice, DTypeLike

from .assembly import Given
from .dot_product import attend
from .variants import Dropout
from .xla_form import weight_unit


class FlaxOptions(NamedTuple):
    """Flax's keyword arguments. Only one of NNX and Linen has each of those with a default."""

    broadcast_dropout: bool
    dropout_rng: Array | None
    dropout_rate: float
    deterministic: bool
    dtype: DTypeLike | None
    precision: object
    module: object
    promote_dtype: Callable[..., Sequence[Array]] | None = None
    is_causal: bool = False
    force_fp32_for_softmax: bool = False
    einsum_dot_general: object = None
    qk_attn_weights_einsum: object = None
    attn_weights_value_einsum: object = None


def _by_flax(query: Array, key: Array, *arrays: ArrayLike | None, options: FlaxOptions) -> Array:
    """Calls NNX's function if the call needs it, and else Linen's, which agrees on all the rest.

    It imports only the one that it calls, since the other may not work with the installed jax.
    """
    nnx = sys.modules.get("flax.nnx")
    needs_nnx = (
        (nnx and isinstance(options.module, nnx.Module))
        or options.promote_dtype
        or options.is_causal
        or query.shape[-2:-1] != key.shape[-2:-1]
    )
    optional = FlaxOptions._field_defaults
    given = {name: x for name, x in options._asdict().items() if name not in optional or x}
    flax = importlib.import_module("flax.nnx" if needs_nnx else "flax.linen")
    return flax.dot_product_attention(query, key, *arrays, **given)


def _promoted(arrays: tuple[Array, ...], options: FlaxOptions) -> Sequence[Array]:
    if options.promote_dtype:
        return options.promote_dtype(arrays, dtype=options.dtype)
    if (dtype := options.dtype) is None:
        dtype = jnp.result_type(*arrays)
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.promote_types(dtype, "float32")
    return [jnp.asarray(x, dtype) for x in arrays]


def _are_regular(query: Array, key: Array, value: Array, *like_scores: Array | None) -> bool:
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
    """Reads `precision=`. The set is empty for a named algorithm, or for an invalid value."""
    try:
        return set(map(lax.Precision, precision if isinstance(precision, tuple) else [precision]))
    except (TypeError, ValueError):
        return set()


def _has_dropout(options: FlaxOptions) -> bool:
    """Either setting may be traced, if the other turns dropout off."""
    if arguments.is_traced(options.deterministic):
        return options.dropout_rate > 0
    return not options.deterministic and options.dropout_rate > 0


def _is_plain_dropout(options: FlaxOptions) -> bool:
    """With a rate in half precision, Flax draws fewer bits than the kernels do."""
    rate = options.dropout_rate
    return (
        not arguments.is_traced(options.deterministic)
        and rate < 1
        and jnp.result_type(rate).itemsize >= 4
    )


def _left_to_flax(arrays: tuple[Any, ...], options: FlaxOptions) -> str | None:
    if _has_dropout(options) and not _is_plain_dropout(options):
        return "dropout with these settings"
    if options.module:
        return "sown attention weights"
    products = options.qk_attn_weights_einsum, options.attn_weights_value_einsum
    if options.einsum_dot_general or any(products) or not _levels(options.precision):
        return "a caller's own products"
    return None if _are_regular(*arrays) else "arrays of these shapes and dtypes"


def _dropout(options: FlaxOptions, dtype: np.dtype) -> Dropout | None:
    """Flax rounds the share that it keeps to the dtype of the weights, and then its inverse."""
    if not _has_dropout(options):
        return None
    if options.dropout_rng is None:
        raise TypeError("flax_attention: dropout needs a dropout_rng")
    key, keep = random_keys.typed("flax_attention", options.dropout_rng), 1.0 - options.dropout_rate
    return Dropout(
        key,
        keep,
        np.ones((), dtype) / np.asarray(keep).astype(dtype),
        bool(options.broadcast_dropout),
    )


def _seeing_all(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array, sees: Array, **options: Any
) -> Array:
    """Makes a query that sees nothing see every key alike. Dropout needs that, since such a query
    then has a mean of its own. So does decoding, which reads the cache once, as far as it is
    filled."""
    if options.pop("is_causal"):
        mask &= lax.broadcast_to_rank(jnp.tri(q.shape[-3], k.shape[-3], dtype=bool), q.ndim)
    mask = mask | ~sees
    q = jnp.where(sees.swapaxes(-2, -3), q, 0)
    bias = None if bias is None else jnp.where(sees, lax.broadcast_to_rank(bias, q.ndim), 0)
    if q.shape[-3] == 1:
        ends = lax.broadcast_to_rank(jnp.arange(k.shape[-3], dtype=np.int32) + 1, q.ndim)
        lengths = jnp.where(mask, ends, 0).max((-3, -2, -1))
        options["key_value_seq_lengths"] = jnp.broadcast_to(lengths, q.shape[:-3])
    return attend(q, k, v, bias, mask, **options)


@compat.inlined_jit(static_argnames=("is_causal", "exact", "implementation"))
def _masked(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None, **options: Any
) -> Array:
    """Flax masks a score by making it very low. So a query that sees no key gets the mean of all
    the values, and passes a gradient to those alone."""
    if mask is None:
        return attend(q, k, v, bias, **options)
    mask = lax.broadcast_to_rank(mask.astype(bool), q.ndim)
    sees = mask.any(-1, keepdims=True)
    if options["is_causal"]:
        positions = lax.broadcast_to_rank(jnp.arange(q.shape[-3])[:, None], q.ndim)
        sees &= mask.argmax(-1, keepdims=True) <= positions
    if options["drawn"] or (q.shape[-3] == 1 and not options["is_causal"]):
        return _seeing_all(q, k, v, bias, mask, sees, **options)
    unit = weight_unit(v)  # This keeps the sum of huge values finite.
    of_key_heads = (v * unit).mean(-3, keepdims=True) / unit
    # Each query head needs a copy. `repeat` would refuse heads that are sharded explicitly.
    means = jnp.stack([of_key_heads] * (q.shape[-2] // v.shape[-2]), -2)
    mean = lax.collapse(means, -3, -1)
    return jnp.where(sees.swapaxes(-2, -3), attend(q, k, v, bias, mask, **options), mean)


@arguments.allows_scalar_transfers
def flax_attention(implementation: Choice, **given: Given) -> Array:
    """Takes all the arguments of the public function, by name."""
    query, key, value, bias, mask = map(given.pop, ("query", "key", "value", "bias", "mask"))
    options = FlaxOptions(**given)
    arguments.check_implementation(implementation)
    arrays = (*_promoted((query, key, value), options), bias, mask)
    if reason := _left_to_flax(arrays, options):
        marked = primitives.without_kernel("flax_attention", implementation, reason, to="Flax")
        return marked(_by_flax(query, key, value, bias, mask, options=options))
    is_raised = _levels(options.precision) != {lax.Precision.DEFAULT}
    exact = None if options.precision is None else is_raised
    output = _masked(
        *arrays,
        drawn=_dropout(options, arrays[0].dtype),
        is_causal=bool(options.is_causal),
        exact=exact,
        implementation=implementation,
    )
    # With this option, Linen multiplies the values by f32 weights, and so gives f32.
    is_widened = options.force_fp32_for_softmax and output.dtype.itemsize < 4
    return output.astype(np.float32) if is_widened else output
