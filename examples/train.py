"""Trains a small Flax Linen transformer twice, and compares the losses and the times.

The first run uses Flax's attention and optax's loss, and the second uses ours. The training text
is synthetic: each token follows from the one before it, with some noise.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import linen
from jax import Array

import jax_metal_ops as jmo

WIDTH, HEADS, LAYERS = 64, 4, 2


class Ops(NamedTuple):
    attention: Callable[..., Array]
    loss: Callable[[Array, Array], Array]


PLAIN = Ops(linen.dot_product_attention, optax.softmax_cross_entropy_with_integer_labels)
OURS = Ops(jmo.flax_attention, jmo.cross_entropy)


class Transformer(linen.Module):
    ops: Ops
    vocabulary: int

    @linen.compact
    def __call__(self, tokens: Array) -> Array:
        x = linen.Embed(self.vocabulary, WIDTH)(tokens)
        causal = linen.make_causal_mask(tokens[:1], dtype=bool)
        for _ in range(LAYERS):
            attention = linen.MultiHeadDotProductAttention(HEADS, attention_fn=self.ops.attention)
            x += attention(linen.LayerNorm()(x), mask=causal)
            hidden = linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x)))
            x += linen.Dense(WIDTH)(hidden)
        return linen.Dense(self.vocabulary)(linen.LayerNorm()(x))


def make_batch(rng: np.random.Generator, rows: int, length: int, vocabulary: int) -> np.ndarray:
    steps = rng.choice([1, 2], (rows, length + 1), p=[0.9, 0.1])
    return np.int32(steps.cumsum(1) % vocabulary)


def train(
    ops: Ops, steps: int, rows: int, length: int, vocabulary: int
) -> tuple[list[float], float]:
    """Returns the loss at each step, and the median time of a step in seconds."""
    model = Transformer(ops, vocabulary)
    parameters = jax.jit(model.init)(jax.random.key(0), np.zeros((rows, length), np.int32))
    optimizer = optax.adamw(3e-3)

    def loss(parameters: optax.Params, tokens: Array) -> Array:
        return ops.loss(model.apply(parameters, tokens[:, :-1]), tokens[:, 1:]).mean()

    @jax.jit
    def step(parameters: optax.Params, state: optax.OptState, tokens: Array) -> tuple:
        value, gradient = jax.value_and_grad(loss)(parameters, tokens)
        updates, state = optimizer.update(gradient, state, parameters)
        return optax.apply_updates(parameters, updates), state, value

    rng, state = np.random.default_rng(0), optimizer.init(parameters)
    losses, times = [], []
    for _ in range(steps):
        tokens = make_batch(rng, rows, length, vocabulary)
        start = time.perf_counter()
        parameters, state, value = jax.block_until_ready(step(parameters, state, tokens))
        times.append(time.perf_counter() - start)
        losses.append(float(value))
    return losses, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 40), ("rows", 4), ("length", 256), ("vocabulary", 8192)):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args())
    if min(sizes.values()) < 1:
        parser.error("every size must be at least 1")

    (plain, plain_time), (ours, our_time) = (train(ops, **sizes) for ops in (PLAIN, OURS))
    print(f"{'step':>6}{'plain JAX':>12}{'jmo':>12}")
    for step in sorted({*range(0, len(ours), 10), len(ours) - 1}):
        print(f"{step:>6}{plain[step]:>12.5f}{ours[step]:>12.5f}")
    print(f"{'ms':>6}{plain_time * 1e3:>12.2f}{our_time * 1e3:>12.2f}")


if __name__ == "__main__":
    main()
