"""Trains a small Flax Linen transformer, with dropout, on documents that are packed into rows.

It trains three times, and compares the losses, the times and the memory. The first run uses Flax's
attention and optax's loss. The second changes only the attention, and the third the loss too. The
text is synthetic: each token follows from the one before it, with some noise.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import Array

import jax_metal_ops as jmo

WIDTH, HEADS, LAYERS = 64, 4, 2
DROPOUT_RATE = 0.1
DOCUMENTS_IN_A_ROW = 4
Batch = tuple[np.ndarray, np.ndarray]


class Ops(NamedTuple):
    attention: Callable[..., Array]
    loss: Callable[[Array, Array], Array]


PLAIN = Ops(linen.dot_product_attention, optax.softmax_cross_entropy_with_integer_labels)
OURS = Ops(jmo.flax_attention, jmo.cross_entropy)
RUNS = {
    "Flax": PLAIN,
    "jmo attention": PLAIN._replace(attention=OURS.attention),
    "and jmo loss": OURS,
}


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # This is the median time of a step.
    temporary_bytes: int


class Transformer(linen.Module):
    ops: Ops
    vocabulary: int

    @linen.compact
    def __call__(self, tokens: Array, documents: Array) -> Array:
        x = linen.Embed(self.vocabulary, WIDTH)(tokens)
        same_document = linen.make_attention_mask(documents, documents, jnp.equal, dtype=bool)
        mask = same_document & linen.make_causal_mask(tokens, dtype=bool)
        for _ in range(LAYERS):
            attention = linen.MultiHeadDotProductAttention(
                HEADS,
                dropout_rate=DROPOUT_RATE,
                deterministic=False,
                attention_fn=self.ops.attention,
            )
            x += attention(linen.LayerNorm()(x), mask=mask)
            hidden = linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm()(x)))
            x += linen.Dense(WIDTH)(hidden)
        return linen.Dense(self.vocabulary)(linen.LayerNorm()(x))


def make_batch(rng: np.random.Generator, rows: int, length: int, vocabulary: int) -> Batch:
    """Returns rows of tokens, and the number of the document that each token belongs to."""
    starts = rng.random((rows, length + 1)) < DOCUMENTS_IN_A_ROW / length
    steps = rng.choice([1, 2], starts.shape, p=[0.9, 0.1]) + starts * rng.integers(
        vocabulary, size=starts.shape
    )
    return np.int32(steps.cumsum(1) % vocabulary), np.int32(starts.cumsum(1))


def train(ops: Ops, steps: int, rows: int, length: int, vocabulary: int) -> Run:
    model, optimizer = Transformer(ops, vocabulary), optax.adamw(3e-3)
    zeros, keys = np.zeros((rows, length), np.int32), jax.random.split(jax.random.key(0), steps + 1)
    parameters = jax.jit(model.init)({"params": keys[-1], "dropout": keys[-1]}, zeros, zeros)

    def loss(parameters: optax.Params, batch: Batch, key: Array) -> Array:
        tokens, documents = batch
        logits = model.apply(parameters, tokens[:, :-1], documents[:, :-1], rngs={"dropout": key})
        # A document's last token does not predict the next document's first.
        return ops.loss(logits, tokens[:, 1:]).mean(where=documents[:, 1:] == documents[:, :-1])

    def step(parameters: optax.Params, state: optax.OptState, batch: Batch, key: Array) -> tuple:
        value, gradient = jax.value_and_grad(loss)(parameters, batch, key)
        updates, state = optimizer.update(gradient, state, parameters)
        return optax.apply_updates(parameters, updates), state, value

    rng, state = np.random.default_rng(0), optimizer.init(parameters)
    batches = [make_batch(rng, rows, length, vocabulary) for _ in range(steps)]
    compiled = jax.jit(step).lower(parameters, state, batches[0], keys[0]).compile()
    losses, times = [], []
    for batch, key in zip(batches, keys, strict=False):
        start = time.perf_counter()
        parameters, state, value = jax.block_until_ready(compiled(parameters, state, batch, key))
        times.append(time.perf_counter() - start)
        losses.append(float(value))
    return Run(losses, statistics.median(times), compiled.memory_analysis().temp_size_in_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 40), ("rows", 4), ("length", 512), ("vocabulary", 8192)):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args())
    if min(sizes.values()) < 1:
        parser.error("every size must be at least 1")

    def show(label: str, figures: Iterable[object], form: str = "") -> None:
        print(f"{label:<20}" + "".join(f"{figure:>15{form}}" for figure in figures))

    runs = [train(ops, **sizes) for ops in RUNS.values()]
    show("", RUNS)
    for step in sorted({*range(0, sizes["steps"], 10), sizes["steps"] - 1}):
        show(f"Loss at step {step}", (run.losses[step] for run in runs), ".5f")
    show("ms for each step", (run.seconds * 1e3 for run in runs), ".2f")
    show("Speed-up", (runs[0].seconds / run.seconds for run in runs), ".2f")
    show("Temporaries, MB", (run.temporary_bytes / 1e6 for run in runs), ".1f")


if __name__ == "__main__":
    main()
