"""The linear loss's oracle, and its cases for `check`, `bench` and the sweep."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src.core import cases, twins
from jax_metal_ops._src.core.op import Op
from jax_metal_ops._src.ops.loss import gradient

# (x, w, labels), giving the mean.
Loss = Callable[[Array, Array, Array], Array]


class Setting(NamedTuple):
    classes: int

    def __str__(self) -> str:
        return f"classes={self.classes}"


def oracle(x: Any, w: Any, labels: Any, weights: Any = 1, **options: Any) -> list[np.ndarray]:
    """Each token's loss, and the gradients of their weighted sum in `x` and `w`."""
    x, w = (np.asarray(v).astype(np.float64) for v in (x, w))
    losses, slopes = gradient.oracle(x @ w, labels, **options)
    slopes = slopes * np.asarray(weights)[..., None]
    tokens = list(range(x.ndim - 1))
    return [losses, slopes @ w.T, np.tensordot(x, slopes, (tokens, tokens))]


def _compare(ours: cases.Ours, case: cases.Case) -> list[cases.Comparison]:
    (tokens, width), classes, rng = case.shape, case.setting.classes, np.random.default_rng(0)
    x, w = (
        rng.normal(0, 0.5, shape).astype(case.dtype) for shape in (case.shape, (width, classes))
    )
    labels = rng.integers(0, classes, tokens)
    with jax.default_matmul_precision("highest"):
        loss, gradients = jax.value_and_grad(ours("linear_cross_entropy"), (0, 1))(x, w, labels)
    losses, *expected = oracle(x, w, labels, 1 / tokens)
    triples = zip((loss, *gradients), (losses.mean(), *expected), ("loss", "dx", "dw"), strict=True)
    return [cases.Comparison(np.asarray(a), e, abs(e).max(), name=name) for a, e, name in triples]


def _in_optax(x: Array, w: Array, labels: Array) -> Array:
    return gradient.optax_loss(x @ w, labels).mean()


def _operands(case: cases.Case) -> list[Array]:
    (tokens, width), classes = case.shape, case.setting.classes
    x, w = cases.make_inputs(case.dtype, case.shape, (width, classes))
    labels = np.random.default_rng(0).integers(0, classes, tokens, np.int32)
    return [x, w / math.sqrt(width), jnp.asarray(labels)]


def _training(loss: Loss, operands: list[Array]) -> cases.Ways:
    return cases.jitted(jax.value_and_grad(loss, (0, 1)), *operands)


def _each(tokens: int, width: int, classes: int) -> list[cases.Case]:
    return [case._replace(setting=Setting(classes)) for case in cases.each((tokens, width))]


_TRAINING = cases.Benchmark(
    "linear_cross_entropy",
    cpu={51: _each(2048, 256, 50257)},
    gpu={51: _each(16384, 768, 50257) + _each(8192, 2048, 128256)},
    ours=lambda ours, _, operands: _training(ours("linear_cross_entropy"), operands),
    jax=lambda _, __, operands: _training(_in_optax, operands),
    operand=_operands,
    least_bytes=lambda case: (
        2 * case.shape[1] * (case.shape[0] + case.setting.classes) * jnp.dtype(case.dtype).itemsize
    ),
    multiply_adds=lambda case: 3 * math.prod(case.shape) * case.setting.classes,
)

_CLASSES_FOR_EACH_COLUMN = 16


def _of_tokens(loss: Loss) -> twins.Function:
    def function(x: Array, _: int, key: Array) -> Array:
        width, classes = x.shape[1], _CLASSES_FOR_EACH_COLUMN * x.shape[1]
        w = jnp.tile(jnp.resize(x, (width, width)) / width, _CLASSES_FOR_EACH_COLUMN)
        return loss(x, w, gradient.scattered_labels(len(x), classes, key)).reshape(1, 1)

    return function


def _layout(rng: np.random.Generator, elements: int) -> twins.Layout:
    """The logits have twice that many elements."""
    width = twins.everyday_size(rng, 16, min(1024, math.sqrt(elements)))
    return (max(1, 2 * elements // (_CLASSES_FOR_EACH_COLUMN * width)), width), 1


# It runs as matrix products, with the kernels of `cross_entropy` between them.
LINEAR_LOSS = Op(
    "linear_cross_entropy",
    oracle=oracle,
    checks=[cases.Case("float32", (40, 16), -1, setting=Setting(1001))],
    compare=_compare,
    benchmarks=[_TRAINING],
    twins=[
        twins.Twin(
            "linear_cross_entropy",
            lambda ours: _of_tokens(ours("linear_cross_entropy")),
            _of_tokens(_in_optax),
            layout=_layout,
        )
    ],
)
