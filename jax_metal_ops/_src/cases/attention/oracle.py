"""Attention and its gradients in NumPy and float64, with the arguments of `dot_product_attention`.

In shapes, B is the batch size, N is the number of query heads, T is the number of queries, S is the
number of keys, and H is the size of a head. A live pair is a query and a key that it can see.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jax_metal_ops._src.cases.oracles import MaybeArray


class Gradients(NamedTuple):
    """Each gradient has the shape of its argument."""

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    bias: np.ndarray | None
    scale: np.ndarray


class Terms(NamedTuple):
    """The intermediate values that the output and the gradients share.

    Heads come before positions, and each query head has its own copy of the keys and values.
    Queries and keys that are in no live pair are set to zero.
    """

    query: np.ndarray  # (B, N, T, H)
    key: np.ndarray  # (B, N, S, H)
    value: np.ndarray
    scale: float
    live: np.ndarray  # (B, N, T, S)
    weights: np.ndarray
    logsumexp: np.ndarray  # (B, N, T)


def _four_axes(x: ArrayLike) -> np.ndarray:
    return np.array(x, ndmin=4).astype(np.float64)


def heads_first(x: ArrayLike) -> np.ndarray:
    return _four_axes(x).swapaxes(1, 2)


def used(x: np.ndarray, live: np.ndarray, other_axis: int) -> np.ndarray:
    """Zeroes the queries or keys that are in no live pair, since they may hold anything."""
    return np.where(np.expand_dims(live.any(other_axis), 3), x, 0)


def live_pairs(
    shape: tuple[int, ...],
    mask: MaybeArray = None,
    *,
    is_causal: bool = False,
    query_seq_lengths: MaybeArray = None,
    key_value_seq_lengths: MaybeArray = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_offset: MaybeArray = None,
) -> np.ndarray:
    """Returns a mask of the keys that each query sees, in the shape (B, N, T, S)."""

    def per_entry(x: ArrayLike) -> np.ndarray:
        return np.asarray(x).astype(np.int64).reshape(-1, 1, 1, 1)

    i, j = np.ogrid[: shape[2], : shape[3]]
    ahead = j - i - per_entry(0 if query_offset is None else query_offset)
    live = np.ones(shape, bool)
    if mask is not None:
        live &= np.asarray(mask)
    if is_causal:
        live &= ahead <= 0
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2).tolist()
        live &= (-left <= ahead) & (ahead <= right)
    if query_seq_lengths is not None:
        live &= i < per_entry(query_seq_lengths)
    if key_value_seq_lengths is not None:
        live &= j < per_entry(key_value_seq_lengths)
    return live


@np.errstate(all="ignore")
def terms(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: MaybeArray = None,
    mask: MaybeArray = None,
    *,
    scale: float | None = None,
    **options: Any,
) -> Terms:
    q, k, v = map(heads_first, (query, key, value))
    live = live_pairs((*q.shape[:3], k.shape[2]), mask, **options)
    if bias is not None:
        live &= _four_axes(bias) != -np.inf
    q = used(q, live, 3)
    k, v = (used(x.repeat(q.shape[1] // x.shape[1], 1), live, 2) for x in (k, v))

    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    scores = scale * (q @ k.swapaxes(2, 3)) + (0 if bias is None else _four_axes(bias))
    scores = np.where(live, scores, -np.inf)
    row_max = scores.max(3, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - np.where(np.isinf(row_max), 0, row_max))
    total = powers.sum(3, keepdims=True)
    weights = np.where(live & (total != 0), powers / total, 0)
    return Terms(q, k, v, scale, live, weights, (row_max + np.log(total))[..., 0])


@np.errstate(all="ignore")
def attention(query: ArrayLike, *arrays: Any, return_residual: bool = False, **options: Any) -> Any:
    t = terms(query, *arrays, **options)
    output = (t.weights @ t.value).swapaxes(1, 2).reshape(np.shape(query))
    residual = t.logsumexp.swapaxes(1, 2).reshape(np.shape(query)[:-1])
    dtype = np.asarray(query).dtype
    no_key = -0.7 * float(np.finfo(np.float64 if dtype == np.float64 else np.float32).max)
    residual = np.where(residual == -np.inf, no_key, residual)
    residual = np.maximum(residual, float(jnp.finfo(dtype).min))
    return (output, residual) if return_residual else output


def summed_like(x: np.ndarray, operand: ArrayLike) -> np.ndarray:
    """Sums over the axes along which the operand was broadcast against the scores."""
    shape = np.shape(operand)
    ones = tuple(axis - len(shape) for axis in range(len(shape)) if shape[axis] == 1)
    return x.sum((*range(x.ndim - len(shape)), *ones)).reshape(shape)


def laid_out_like(x: np.ndarray, operand: ArrayLike) -> np.ndarray:
    """Undoes `heads_first`, and sums over the query heads that share one of the operand's."""
    batch, heads, length, size = x.shape
    own_heads = heads_first(operand).shape[1]
    grouped = x.reshape(batch, own_heads, heads // own_heads, length, size)
    return grouped.sum(2).swapaxes(1, 2).reshape(np.shape(operand))


@np.errstate(all="ignore")
def gradients(
    cotangent: ArrayLike,
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: MaybeArray = None,
    mask: MaybeArray = None,
    *,
    residual_cotangent: MaybeArray = None,
    **options: Any,
) -> Gradients:
    """Differentiates `sum(cotangent * output) + sum(residual_cotangent * residual)`."""
    t = terms(query, key, value, bias, mask, **options)
    g = used(heads_first(cotangent), t.live, 3)
    of_weights = g @ t.value.swapaxes(2, 3)
    mean = (t.weights * of_weights).sum(3, keepdims=True)
    if residual_cotangent is not None:
        mean -= heads_first(np.asarray(residual_cotangent)[..., None])
    of_scores = np.where(t.live, t.weights * (of_weights - mean), 0)
    of_scaled_query = of_scores @ t.key
    return Gradients(
        query=laid_out_like(t.scale * of_scaled_query, query),
        key=laid_out_like(t.scale * of_scores.swapaxes(2, 3) @ t.query, key),
        value=laid_out_like(t.weights.swapaxes(2, 3) @ g, value),
        bias=None if bias is None else summed_like(of_scores, bias),
        scale=np.asarray((of_scaled_query * t.query).sum()),
    )
