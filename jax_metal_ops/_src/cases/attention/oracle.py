"""Attention and its gradients in NumPy and float64, with the arguments of `dot_product_attention`.

In shapes, B is the batch size, N is the number of query heads, T is the number of queries, S is the
number of keys, and H is the size of a head. A live pair is a query and a key that it can see.

A score or mask function must work on NumPy arrays of all the pairs at once. A score function is
differentiated by a complex step, so it must be analytic in the score.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jax_metal_ops._src.cases.oracles import MaybeArray

# The imaginary part of f(x + STEP) / |STEP| is the derivative of f, to the last bit.
STEP = 1e-30j


class Gradients(NamedTuple):
    """Each gradient has the shape of its argument."""

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    bias: np.ndarray | None
    scale: np.ndarray
    sinks: np.ndarray | None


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
    scores: np.ndarray  # These are the scores that the score function sees.
    slopes: np.ndarray  # This is that function's derivative in them.
    factors: np.ndarray  # Dropout multiplies the weights by these.


def _four_axes(x: ArrayLike) -> np.ndarray:
    return np.array(x, ndmin=4).astype(np.float64)


def heads_first(x: ArrayLike) -> np.ndarray:
    return _four_axes(x).swapaxes(1, 2)


def used(x: np.ndarray, live: np.ndarray, other_axis: int) -> np.ndarray:
    """Zeroes the queries or keys that are in no live pair, since they may hold anything."""
    return np.where(np.expand_dims(live.any(other_axis), 3), x, 0)


def _per_entry(x: ArrayLike) -> np.ndarray:
    return np.asarray(x).astype(np.int64).reshape(-1, 1, 1, 1)


def indices(shape: tuple[int, ...], query_offset: MaybeArray) -> tuple[np.ndarray, ...]:
    """Returns the batch entry, the head and the two positions of each pair."""
    b, h, i, j = np.indices(shape, sparse=True)
    return b, h, i + _per_entry(0 if query_offset is None else query_offset), j


def live_pairs(
    shape: tuple[int, ...],
    mask: MaybeArray = None,
    *,
    is_causal: bool = False,
    query_seq_lengths: MaybeArray = None,
    key_value_seq_lengths: MaybeArray = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_offset: MaybeArray = None,
    mask_mod: Callable[..., Any] | None = None,
) -> np.ndarray:
    """Returns a mask of the keys that each query sees, in the shape (B, N, T, S)."""
    b, h, position, j = indices(shape, query_offset)
    i, ahead = np.arange(shape[2])[:, None], j - position
    live = np.ones(shape, bool)
    if mask is not None:
        live &= np.asarray(mask)
    if mask_mod is not None:
        live &= mask_mod(b, h, position, j)
    if is_causal:
        live &= ahead <= 0
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2).tolist()
        live &= (-left <= ahead) & (ahead <= right)
    if query_seq_lengths is not None:
        live &= i < _per_entry(query_seq_lengths)
    if key_value_seq_lengths is not None:
        live &= j < _per_entry(key_value_seq_lengths)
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
    score_mod: Callable[..., Any] | None = None,
    sinks: MaybeArray = None,
    dropout_rate: float = 0,
    dropout_key: Any = None,
    dropout_factors: ArrayLike = 1.0,
    **options: Any,
) -> Terms:
    q, k, v = map(heads_first, (query, key, value))
    live = live_pairs((*q.shape[:3], k.shape[2]), mask, **options)
    if bias is not None:
        live &= _four_axes(bias) != -np.inf
    q = used(q, live, 3)
    k, v = (used(x.repeat(q.shape[1] // x.shape[1], 1), live, 2) for x in (k, v))

    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    scores = given = scale * (q @ k.swapaxes(2, 3)) + (0 if bias is None else _four_axes(bias))
    slopes, factors = np.ones(()), np.asarray(dropout_factors)
    if score_mod is not None:
        pairs = indices(live.shape, options.get("query_offset"))
        scores, slopes = score_mod(given, *pairs), score_mod(given + STEP, *pairs).imag / abs(STEP)
        live &= scores != -np.inf
    if dropout_rate:
        kept = jax.random.bernoulli(dropout_key, 1 - dropout_rate, live.shape)
        factors = np.asarray(kept) / (1 - float(dropout_rate))

    scores = np.where(live, scores, -np.inf)
    sink = _four_axes(-np.inf if sinks is None else sinks).reshape(-1, 1, 1)
    row_max = np.maximum(scores.max(3, keepdims=True, initial=-np.inf), sink)
    origin = np.where(np.isinf(row_max), 0, row_max)
    powers = np.exp(scores - origin)
    total = powers.sum(3, keepdims=True) + np.exp(sink - origin)
    weights = np.where(live & (total != 0), powers / total, 0)
    logsumexp = (row_max + np.log(total))[..., 0]
    return Terms(q, k, v, scale, live, weights, logsumexp, given, slopes, factors)


@np.errstate(all="ignore")
def attention(query: ArrayLike, *arrays: Any, return_residual: bool = False, **options: Any) -> Any:
    t = terms(query, *arrays, **options)
    output = (
        (t.weights * t.factors @ t.value)
        .swapaxes(1, 2)
        .reshape(*np.shape(query)[:-1], t.value.shape[-1])
    )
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
def pulled_back(
    t: Terms, cotangent: ArrayLike, residual_cotangent: MaybeArray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the gradient of the score function's results, and the mean that the softmax's
    derivative subtracts for each query."""
    of_weights = used(heads_first(cotangent), t.live, 3) @ t.value.swapaxes(2, 3) * t.factors
    mean = (t.weights * of_weights).sum(3, keepdims=True)
    if residual_cotangent is not None:
        mean -= heads_first(np.asarray(residual_cotangent)[..., None])
    return np.where(t.live, t.weights * (of_weights - mean), 0), mean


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
    of_results, mean = pulled_back(t, cotangent, residual_cotangent)
    of_scores = np.where(t.live, of_results * t.slopes, 0)
    if (sinks := options.get("sinks")) is not None:
        sink_weights = np.nan_to_num(np.exp(_four_axes(sinks).reshape(-1, 1) - t.logsumexp))
        sinks = -(sink_weights * mean[..., 0]).sum((0, 2))
    of_scaled_query = of_scores @ t.key
    return Gradients(
        query=laid_out_like(t.scale * of_scaled_query, query),
        key=laid_out_like(t.scale * of_scores.swapaxes(2, 3) @ t.query, key),
        value=laid_out_like((t.weights * t.factors).swapaxes(2, 3) @ g, value),
        bias=None if bias is None else summed_like(of_scores, bias),
        scale=np.asarray((of_scaled_query * t.query).sum()),
        sinks=sinks,
    )
