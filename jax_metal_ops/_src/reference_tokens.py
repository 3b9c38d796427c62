"""Cross-entropy and sampling in NumPy and float64: the oracle for the tests and for `check`."""

from typing import Any

import numpy as np

from jax_metal_ops._src import reference, reference_fill


@np.errstate(all="ignore")
def cross_entropy(
    logits: Any, labels: Any, *, ignore_index: int | None = None, label_smoothing: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss, and the gradient of their sum. The classes lie along the last axis."""
    x, labels = np.asarray(logits).astype(np.float64), np.asarray(labels)[..., None]
    hits = np.arange(x.shape[-1]) == labels
    targets = (1 - label_smoothing) * hits + label_smoothing / x.shape[-1]
    loss = -np.sum(targets * reference.softmax(x, log=True), -1, keepdims=True, where=targets > 0)
    loss, gradient = (
        np.where(labels == ignore_index, 0, np.where(hits.any(-1, keepdims=True), values, np.nan))
        for values in (loss, reference.softmax(x) - targets)
    )
    return loss[..., 0], gradient


@np.errstate(all="ignore")
def scores(logits: Any, temperature: Any) -> np.ndarray:
    x = np.asarray(logits).astype(np.float64)
    peak = x.max(-1, keepdims=True)
    return np.where(x == peak, 0, (x - peak) / np.asarray(temperature, np.float64)[..., None])


@np.errstate(all="ignore")
def support(
    logits: Any, temperature: Any = 1.0, top_k: int | None = None, top_p: Any = None
) -> np.ndarray:
    """Which entries may be drawn, found by sorting."""
    x = np.asarray(logits).astype(np.float64)
    descending = -np.sort(-x, -1)
    kept = (x > -np.inf) & ~np.isnan(x).any(-1, keepdims=True)
    kept &= (np.asarray(temperature)[..., None] > 0) | (x == descending[..., :1])
    if top_k is not None:
        kept &= x >= descending[..., [min(top_k, x.shape[-1]) - 1]]
    if top_p is not None:
        p = np.asarray(top_p, np.float64)[..., None]
        masses = np.cumsum(-np.sort(-np.where(kept, np.exp(scores(x, temperature)), 0), -1), -1)
        last = np.argmax(masses >= p * masses[..., -1:], -1, keepdims=True)
        kept &= (x >= np.take_along_axis(descending, last, -1)) | (p >= 1)
    return kept


def sample(key: Any, logits: Any, kept: np.ndarray, temperature: Any = 1.0) -> np.ndarray:
    """The Gumbel-max draw among the kept entries. `key` is a key's two words."""
    u = reference_fill.unit(key, reference_fill.indices(kept.shape), np.float32)
    noise = -np.log(-np.log(np.maximum(u, np.finfo(np.float32).tiny)))
    noisy = scores(logits, temperature) + noise * (np.asarray(temperature)[..., None] > 0)
    return np.where(kept.any(-1), np.argmax(np.where(kept, noisy, -np.inf), -1), -1)
