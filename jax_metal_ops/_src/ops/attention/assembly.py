"""Checks the shapes and dtypes of attention's arrays, makes the op's operands, and applies it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes, primitives
from jax_metal_ops._src.numerics import masked
from jax_metal_ops._src.ops.random import keys
from jax_metal_ops._src.primitives import bind
from jax_metal_ops._src.typing import Shape

from . import window, xla_form
from .family import KERNEL_DTYPES, AttentionParams, Operands
from .forward import ATTENTION
from .variants import Dropout, tracing
from .window import Edges
from .xla_form import cleaned

_NAME = "dot_product_attention"
Given = Any  # An argument as the user gives it: an array, a number, a list or None.


class Extras(NamedTuple):
    """The arrays of a call that are not yet operands."""

    edges: Edges
    offsets: Array | None  # The user's functions see the queries' positions moved by these.
    captured: list[Array]  # Those functions close over these.
    dropout: Dropout | None


def _with_rank(name: str, x: Given, rank: int) -> Given:
    if x is not None and np.ndim(x) > rank:
        raise ValueError(f"{_NAME}: {name} must have at most {rank} axes; got shape {x.shape}")
    return None if x is None else lax.broadcast_to_rank(jnp.asarray(x), rank)


def _check_heads(query: Array, key: Array, value: Array) -> None:
    if not dtypes.is_float(query.dtype):
        raise TypeError(f"{_NAME}: query must be real floats; got dtype {query.dtype}")
    for name, x in (("key", key), ("value", value)):
        if x.dtype != query.dtype:
            raise ValueError(f"{_NAME}: {name} has dtype {x.dtype}, but query has {query.dtype}")
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"{_NAME}: value has shape {value.shape}, but key has {key.shape}; "
            "only their head sizes may differ"
        )
    if (query.shape[:-3], query.shape[-1]) != (key.shape[:-3], key.shape[-1]):
        raise ValueError(
            f"{_NAME}: query and key must agree in their batch and head size; got shapes "
            f"{query.shape} and {key.shape}"
        )
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2] != 0:
        raise ValueError(
            f"{_NAME}: the number of query heads must be a multiple of the key and value heads; "
            f"got {query.shape[-2]} and {key.shape[-2]}"
        )


def _like_scores(name: str, x: Given, scores: Shape) -> Given:
    if x is not None and not arguments.broadcasts_to(np.shape(x), scores):
        raise ValueError(
            f"{_NAME}: {name} of shape {x.shape} does not broadcast to the scores, {scores}"
        )
    return _with_rank(name, x, len(scores))


def _mask(mask: Given, scores: Shape) -> Given:
    if mask is not None and mask.dtype != np.bool_:
        raise ValueError(f"{_NAME}: mask must be boolean; got dtype {mask.dtype}")
    return _like_scores("mask", mask, scores)


def _bias(bias: Given, scores: Shape, wide: np.dtype) -> Given:
    if (bias := _like_scores("bias", bias, scores)) is None:
        return None
    if dtypes.is_complex(bias.dtype):
        raise TypeError(f"{_NAME}: bias must be real; got dtype {bias.dtype}")
    return bias.astype(bias.dtype if bias.dtype in KERNEL_DTYPES else wide)


def _scale(scale: Given, query: Array, key: Array, scores: Shape) -> Array:
    wide, size = dtypes.arithmetic(query.dtype), query.shape[-1]
    if scale is None:
        scale = max(size, 1) ** -0.5 if isinstance(size, int) else jnp.asarray(size, wide) ** -0.5
    elif dtypes.is_complex(scale.dtype):
        raise ValueError(f"{_NAME}: scale must be real; got dtype {scale.dtype}")
    elif scale.size != 1:
        if scale.shape[-3:-2] == key.shape[-2:-1]:  # As in JAX, each key head may have one.
            scores = (*scores[:-3], key.shape[-2], *scores[-2:])
        return _like_scores("scale", scale.astype(wide), scores)
    return jnp.asarray(scale).astype(wide).reshape((1,) * query.ndim)


def _per_batch(x: Given, rank: int) -> Given:
    if x is None:
        return None
    return lax.broadcast_to_rank(jnp.expand_dims(x, (-3, -2, -1)).astype(np.int32), rank)


def _checked_lengths(name: str, x: Given, batch: Shape) -> Given:
    if x is not None and (x.dtype, x.shape) != (np.int32, batch):
        raise ValueError(f"{_NAME}: {name} must be int32 of shape {batch}; got {x.dtype} {x.shape}")
    return _per_batch(x, len(batch) + 3)


def _sinks(sinks: Given, scores: Shape, wide: np.dtype) -> Given:
    if sinks is None:
        return None
    if sinks.shape != scores[-3:-2]:
        raise ValueError(
            f"{_NAME}: sinks must have one logit for each query head, so shape {scores[-3:-2]}; "
            f"got {sinks.shape}"
        )
    if sinks.dtype == np.bool_ or dtypes.is_complex(sinks.dtype):
        raise TypeError(f"{_NAME}: sinks must be real; got dtype {sinks.dtype}")
    return lax.broadcast_to_rank(sinks.astype(wide)[:, None, None], len(scores))


def _only_derivatives(shift: Array) -> Array:
    """Gives zeros that have the derivatives of a bias."""
    shift = masked(jnp.isfinite(shift), shift)
    return shift - lax.stop_gradient(shift)


def _residual(statistics: Array, shift: Array | None, dtype: np.dtype) -> Array:
    """Gives each query's logsumexp, which is never -inf, so that residuals can merge several calls.
    A query with no key gets JAX's very low value, or the dtype's lowest if that is higher.

    `shift` has the derivatives of a bias that is the same for all of a query's keys, which the
    statistics lack.
    """
    row_max, total = statistics[..., 0], statistics[..., 1]
    if shift is not None:
        row_max += shift[..., 0].astype(row_max.dtype)
    has_keys, lowest = total != 0, max(float(jnp.finfo(x).min) for x in (dtype, total.dtype))
    very_low = -0.7 * float(jnp.finfo(row_max.dtype).max)
    residual = masked(has_keys, row_max, very_low) + jnp.log(masked(has_keys, total, 1))
    return jnp.swapaxes(masked(~(residual < lowest), residual, lowest), -1, -2).astype(dtype)


def _applied(x: Operands[Array], params: AttentionParams) -> list[Array]:
    """Applies the op, or hands a call that its operands cannot express straight to the XLA form."""
    if x.scale.size == 1 and (x.dropout is None or x.dropout_starts is not None):
        return bind(ATTENTION, x, params)
    lacking = f"dropout with {keys.OTHER_KEYS}" if x.scale.size == 1 else "an array of scales"
    marked = primitives.without_kernel(_NAME, params.implementation, lacking)
    output, statistics = xla_form.attention(cleaned(x, params), params)
    return [marked(output), statistics]


@compat.inlined_jit(static_argnums=(2, 3, 4, 5))
def assemble(
    x: Operands[Array],
    extras: Extras,
    traced: tracing.Traced | None,
    rank: int,
    residual_dtype: np.dtype | None,
    params: AttentionParams,
) -> Array | tuple[Array, Array]:
    """Gives the output, and also the residual unless `residual_dtype` is None."""
    edges, offsets, captured, drawn = extras
    x, drawn = jax.tree.map(jnp.asarray, (x, drawn))
    query, key, value = (_with_rank(name, getattr(x, name), rank) for name in x._fields[:3])
    _check_heads(query, key, value)
    scores = x._replace(query=query, key=key).scores_shape()
    scale, mask = _scale(x.scale, query, key, scores), _mask(x.mask, scores)
    if any(edge is not None for edge in edges):
        mask = window.as_mask([_per_batch(edge, rank) for edge in edges], scores, mask)
    bias = _bias(x.bias, scores, scale.dtype)
    # A bias that is the same for all of a query's keys has no gradient in the kernels. It moves the
    # residual and nothing else, unless sinks or a score function give it a larger part.
    shift = _only_derivatives(bias) if bias is not None and bias.shape[-1] == 1 else None
    operands = Operands(
        query,
        key,
        value,
        scale,
        bias if shift is None else lax.stop_gradient(bias),
        mask,
        _checked_lengths("query_seq_lengths", x.query_lengths, scores[:-3]),
        _checked_lengths("key_value_seq_lengths", x.key_lengths, scores[:-3]),
        _per_batch(x.offsets, rank),
        _sinks(x.sinks, scores, scale.dtype),
    )
    is_shifted = shift is not None and (x.sinks is not None or bool(traced and traced.has_score))
    if traced or is_shifted:
        traced = traced or tracing.trace(None, None, query)[0]
        functions, fields = tracing.split(
            traced, captured, scores, _per_batch(offsets, rank), shift if is_shifted else None
        )
        operands = operands._replace(**fields)
        params = dataclasses.replace(params, functions=functions)
    if drawn:
        settings, starts = drawn.operands(scores, query.dtype)
        operands = operands._replace(dropout=settings, dropout_starts=starts)
        params = dataclasses.replace(params, dropout_bits=drawn.bits)
    output, statistics = _applied(operands, params)
    output = drawn.corrected(output) if drawn else output
    added = tuple(range(rank - x.query.ndim))
    if residual_dtype is None:
        return lax.squeeze(output, added)
    residual = _residual(statistics, None if is_shifted else shift, residual_dtype)
    return lax.squeeze(output, added), lax.squeeze(residual, added[: rank - 1])
