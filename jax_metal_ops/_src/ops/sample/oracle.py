"""Sampling in NumPy and float64."""

from typing import Any

import numpy as np

from jax_metal_ops._src.ops.fill.family import exact_indices
from jax_metal_ops._src.ops.random.keys import exact_unit


@np.errstate(all="ignore")
def scores(logits: Any, temperature: Any) -> np.ndarray:
    x = np.asarray(logits).astype(np.float64)
    peak = x.max(-1, keepdims=True)
    return np.where(x == peak, 0, (x - peak) / np.asarray(temperature, np.float64)[..., None])


@np.errstate(all="ignore")
def support(
    logits: Any, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, min_p: Any = None
) -> np.ndarray:
    """Which entries may be drawn, found by sorting."""
    x = np.asarray(logits).astype(np.float64)
    descending = -np.sort(-x, -1)
    kept = (x > -np.inf) & ~np.isnan(x).any(-1, keepdims=True)
    kept &= (np.asarray(temperature)[..., None] > 0) | (x == descending[..., :1])
    if top_k is not None:
        k = np.where(np.asarray(top_k) > 0, np.minimum(top_k, x.shape[-1]), x.shape[-1])
        last = np.broadcast_to(k[..., None] - 1, (*x.shape[:-1], 1))
        kept &= x >= np.take_along_axis(descending, last, -1)
    if top_p is not None:
        p = np.asarray(top_p, np.float64)[..., None]
        masses = np.cumsum(-np.sort(-np.where(kept, np.exp(scores(x, temperature)), 0), -1), -1)
        last = np.argmax(masses >= p * masses[..., -1:], -1, keepdims=True)
        kept &= (x >= np.take_along_axis(descending, last, -1)) | (p >= 1)
    if min_p is not None:
        kept &= np.exp(scores(x, temperature)) >= np.asarray(min_p, np.float64)[..., None]
    return kept


def sample(key: Any, logits: Any, kept: np.ndarray, temperature: Any = 1.0) -> np.ndarray:
    """The Gumbel-max draw among the kept entries. `key` is a key's two words."""
    u = exact_unit(key, exact_indices(kept.shape), np.float32)
    noise = -np.log(-np.log(np.maximum(u, np.finfo(np.float32).tiny)))
    noisy = scores(logits, temperature) + noise * (np.asarray(temperature)[..., None] > 0)
    return np.where(kept.any(-1), np.argmax(np.where(kept, noisy, -np.inf), -1), -1)
