"""Every op in NumPy and float64: the oracle for the tests and for `check`."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src.core.dtypes import extreme, is_float


def _live(shape: tuple[int, ...], where: Any, is_causal: bool = False) -> np.ndarray:
    live = np.broadcast_to(True if where is None else np.asarray(where), shape)
    return live & np.tri(shape[-2], shape[-1], dtype=np.bool_) if is_causal else live


@np.errstate(all="ignore")
def softmax(
    x: Any,
    axis: Any = -1,
    where: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    log: bool = False,
) -> np.ndarray:
    z = np.asarray(x).astype(np.float64) * (1.0 if scale is None else float(scale))
    live = _live(z.shape, where, is_causal)
    z = z - np.max(z, axis, keepdims=True, where=live, initial=-np.inf)
    total = np.sum(np.exp(z), axis, keepdims=True, where=live)
    if log:
        return np.where(live, z - np.log(total), -np.inf)
    return np.where(live, np.exp(z) / total, 0)


@np.errstate(all="ignore")
def softmax_tangent(
    op: str,
    y: Any,
    g: Any,
    axis: Any = -1,
    where: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
) -> np.ndarray:
    """`y` is the softmax's result for "softmax_tangent", and else the logits."""
    y, g = (np.asarray(v).astype(np.float64) for v in (y, g))
    if op != "softmax_tangent":
        y = softmax(y, axis, where, scale=scale, is_causal=is_causal)
    live = _live(y.shape, where, is_causal)

    def total(terms: np.ndarray) -> np.ndarray:
        return np.sum(terms, axis, keepdims=True, where=live)

    if op == "softmax_tangent":
        out = y * (g - total(y * g))
    elif op == "log_softmax_jvp":
        out = g - total(y * g)
    else:
        out = g - y * total(g)
    return np.where(live, out * (1.0 if scale is None else float(scale)), 0)


def _position(x: np.ndarray, live: np.ndarray, best: np.ndarray) -> np.ndarray:
    hits = live & ((x == best[..., None]) | (x != x))
    return np.where(hits.any(-1), hits.argmax(-1), -1)


@np.errstate(all="ignore")
def reduce(op: str, a: Any, axis: Any = None, where: Any = None, *, ddof: float = 0) -> Any:
    """Integer sums and products wrap at 64 bits. A line with nothing live gives the identity."""
    a = np.asarray(a)
    axes = range(a.ndim) if axis is None else sorted(i % a.ndim for i in np.atleast_1d(axis))
    kept = [i for i in range(a.ndim) if i not in axes]
    lines = (*(a.shape[i] for i in kept), math.prod(a.shape[i] for i in axes))
    x, live = (v.transpose(*kept, *axes).reshape(lines) for v in (a, _live(a.shape, where)))
    if is_float(a.dtype) or op in ("mean", "var", "std", "logsumexp"):
        x = x.astype(np.float64)

    if op in ("sum", "prod", "any", "all"):
        return getattr(np, op)(x, -1, where=live)
    if op == "logsumexp":
        peak = np.max(x, -1, where=live, initial=-np.inf)
        total = np.sum(np.exp(x - peak[..., None]), -1, where=live)
        return np.where(np.isfinite(peak), peak + np.log(total), peak)
    if op in ("mean", "var", "std"):
        count = live.sum(-1)
        mean = np.sum(x, -1, where=live) / count
        squares = np.sum((x - mean[..., None]) ** 2, -1, where=live)
        var = np.where(count > max(ddof, 0), squares / (count - ddof), np.nan)
        return {"mean": mean, "var": var, "std": np.sqrt(var)}[op]

    least = "min" in op
    identity: Any = extreme(x.dtype, highest=least)
    best = np.asarray((np.min if least else np.max)(x, -1, where=live, initial=identity))
    if op in ("max", "min"):
        return best
    position = _position(x, live, best)
    return position if op.startswith("arg") else (best, position)


@np.errstate(all="ignore")
def mismatches(actual: Any, expected: Any, *, ulps: float = 64, scale: float = 0) -> np.ndarray:
    """Where a result is wrong. Halves may be off by one eps, wider floats by `ulps`.

    `scale` is the size of the terms, where a result comes from their cancelling.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    rounded = expected.astype(actual.dtype)
    if not is_float(actual.dtype):
        return actual != rounded
    info = jnp.finfo(actual.dtype)
    # In f64 the oracle's own rounding shows.
    arithmetic = ulps * float(16 * info.eps if info.bits == 64 else np.finfo(np.float32).eps)
    rounding = float(info.eps) if info.bits < 32 else 0
    # Subnormals may count as zero, except in f16.
    floor = float(info.smallest_subnormal if actual.dtype == np.float16 else info.tiny)
    return ~np.isclose(
        actual.astype(np.float64),
        np.where(np.isinf(rounded), rounded.astype(np.float64), expected),
        rtol=arithmetic + rounding,
        atol=floor + arithmetic * scale,
        equal_nan=True,
    )
