"""The fill that writes the loss's gradient, with the loss's oracle and cases."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.core import cases, twins
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.core.op import Op
from jax_metal_ops._src.core.rounding import less_peak
from jax_metal_ops._src.ops.fill import fields
from jax_metal_ops._src.ops.fill.family import Fill
from jax_metal_ops._src.ops.softmax.family import oracle as exact_softmax


def from_terms(
    x: Array, is_label: Array, peak: Array, scale: Array, miss: Array, hit: Array
) -> Array:
    value = jnp.exp(less_peak(x, peak)) * scale - jnp.where(is_label, hit, miss)
    return keep(scale != 0, value).astype(x.dtype)


def _training(loss: Callable[[Array, Array], Array], x: Array) -> cases.Ways:
    labels = jnp.asarray(np.random.default_rng(0).integers(0, x.shape[-1], x.shape[:-1], np.int32))
    return cases.jitted(jax.value_and_grad(lambda *a: loss(*a).mean()), x, labels)


def optax_loss(x: Array, labels: Array) -> Array:
    """Without optax, the formula that it uses."""
    x = x.astype(np.float32)
    if cases.is_installed("optax"):
        return importlib.import_module("optax").softmax_cross_entropy_with_integer_labels(x, labels)
    return jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


def _one_hot_loss(x: Array, labels: Array) -> Array:
    """Its gradient fuses into one pass, where a gather's needs a scatter."""
    x = x.astype(np.float32)
    picked = jnp.where(jnp.arange(x.shape[-1]) == labels[..., None], x, 0).sum(-1)
    return jax.nn.logsumexp(x, -1) - picked


def _tuned(portable: cases.Ours, case: cases.Case, x: Array) -> cases.Ways:
    losses = optax_loss, portable("cross_entropy"), _one_hot_loss
    return [way for loss in losses for way in _training(loss, x)]


@np.errstate(all="ignore")
def oracle(
    logits: Any, labels: Any, *, ignore_index: int | None = None, label_smoothing: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss, and the gradient of their sum. The classes lie along the last axis."""
    x, labels = np.asarray(logits).astype(np.float64), np.asarray(labels)[..., None]
    classes = np.arange(x.shape[-1])
    hits = (classes == labels) | (classes - x.shape[-1] == labels)
    targets = (1 - label_smoothing) * hits + label_smoothing / x.shape[-1]
    loss = -np.sum(targets * exact_softmax(x, log=True), -1, keepdims=True, where=targets > 0)
    loss, gradient = (
        np.where(labels == ignore_index, 0, np.where(hits.any(-1, keepdims=True), values, np.nan))
        for values in (loss, exact_softmax(x) - targets)
    )
    return loss[..., 0], gradient


def _element(settings: fields.Reader, i: Array, dtype: np.dtype, x: Array) -> Array:
    is_label, wide = i == settings.number(), dtypes.arithmetic(dtype)
    return from_terms(x, is_label, *(settings.number(wide) for _ in range(4)))


def _answers(ours: cases.Ours, x: np.ndarray, *_: Any) -> tuple[Any, ...]:
    labels = np.arange(len(x))
    return jax.grad(lambda x: ours("cross_entropy")(x, labels).sum())(x), oracle(x, labels)[1]


_TRAINING = cases.Benchmark(
    "cross_entropy",
    cpu={50: cases.each((512, 50257))},
    gpu={50: cases.each((8192, 50257), (2048, 128256))},
    ours=lambda ours, _, x: _training(ours("cross_entropy"), x),
    jax=lambda _, __, x: _training(optax_loss, x),
    tuned_jax=_tuned,
    passes=3,
)


def scattered_labels(rows: int, classes: int, key: Array) -> Array:
    return ((jnp.arange(rows, dtype=key.dtype) * 7919 + key[0]) % classes).astype(np.int32)


def _of_rows(loss: Callable[[Array, Array], Array]) -> twins.Function:
    def function(x: Array, _: int, key: Array) -> Array:
        return loss(x, scattered_labels(len(x), x.shape[1], key))[:, None]

    return function


_TWIN = twins.Twin(
    "cross_entropy",
    lambda ours: _of_rows(ours("cross_entropy")),
    _of_rows(optax_loss),
    backward="cross_entropy",
    layout=twins.any_rows,
)
GRADIENT = Fill(
    "cross_entropy_gradient", element=_element, is_derivative=True, costs_like="cross_entropy"
)
# It runs as the statistics of softmax, and then this gradient.
LOSS = Op(
    "cross_entropy",
    oracle=oracle,
    checks=cases.in_rows(),
    answers=_answers,
    benchmarks=[_TRAINING],
    twins=[_TWIN],
)
