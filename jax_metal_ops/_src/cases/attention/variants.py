"""The variants of attention that today's models use, for NumPy, JAX and PyTorch alike."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src.cases.inputs import Shape


class Variant(NamedTuple):
    """One way to change attention.

    Attributes:
        array: Makes the one array that the variant needs, from the shape (B, N, T, S).
        options: Makes attention's arguments from an array library, and that array in its form.
    """

    array: Callable[[Shape], np.ndarray]
    options: Callable[[ModuleType, Any], dict[str, Any]]


def _documents(scores: Shape) -> np.ndarray:
    """Packs eight documents of uneven lengths into each sequence."""
    batch, length = scores[0], max(scores[2:])
    shares = np.random.default_rng(0).uniform(0.5, 1.5, (batch, 8)).cumsum(1)
    ends = shares / shares[:, -1:] * length
    return (np.arange(length)[:, None] >= ends[:, None]).sum(-1, np.int32)


VARIANTS = {
    "none": Variant(lambda _: np.zeros((), np.float32), lambda xp, _: {}),
    "soft cap": Variant(
        lambda _: np.zeros((), np.float32),
        lambda xp, _: {"score_mod": lambda s, b, h, i, j: 50 * xp.tanh(s / 50)},
    ),
    "ALiBi": Variant(
        lambda scores: np.geomspace(2 ** (-8 / scores[1]), 2**-8, scores[1], dtype=np.float32),
        lambda xp, slopes: {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i)},
    ),
    "documents": Variant(
        _documents, lambda xp, ids: {"mask_mod": lambda b, h, i, j: ids[b, i] == ids[b, j]}
    ),
    "sinks": Variant(
        lambda scores: np.linspace(-1, 3, scores[1], dtype=np.float32),
        lambda xp, sinks: {"sinks": sinks},
    ),
    "dropout": Variant(
        lambda _: np.array([1, 2], np.uint32),
        lambda xp, key: {"dropout_rate": 0.1, "dropout_key": key},
    ),
}


def in_plain_jax(
    query: Array,
    key: Array,
    value: Array,
    *,
    is_causal: bool = False,
    score_mod: Callable[..., Array] | None = None,
    mask_mod: Callable[..., Array] | None = None,
    sinks: Array | None = None,
    dropout_rate: float = 0,
    dropout_key: Any = None,
) -> Array:
    """Computes attention as users write it when `jax.nn` lacks an option, with one key head for
    each query head."""
    scores = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=np.float32)
    scores *= query.shape[-1] ** -0.5
    b, h, i, j = jnp.indices(scores.shape, sparse=True)
    scores = score_mod(scores, b, h, i, j) if score_mod else scores
    scores = jnp.where(mask_mod(b, h, i, j), scores, -1e30) if mask_mod else scores
    scores = jnp.where(j <= i, scores, -1e30) if is_causal else scores
    if sinks is None:
        weights = jax.nn.softmax(scores)
    else:
        column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
        weights = jax.nn.softmax(jnp.concatenate([scores, column], -1))[..., :-1]
    if dropout_rate:
        weights *= jax.random.bernoulli(dropout_key, 1 - dropout_rate, weights.shape) / (
            1 - dropout_rate
        )
    return jnp.einsum("bnts,bsnh->btnh", weights.astype(value.dtype), value)
