"""The cases of attention. A case's shape is its query's: (batch, length, heads, head size)."""

import math
from functools import partial

import jax
import numpy as np

from jax_metal_ops._src.cases.entry import Entry, Workload
from jax_metal_ops._src.cases.inputs import Layout, draw_size

from . import oracle
from .benchmarks import BENCHMARKS
from .checks import CHECKS


def _draw_sequences(rng: np.random.Generator, elements: int) -> Layout:
    """Draws a shape whose attention scores have about that many elements."""
    length, heads, size = draw_size(rng, 2, 4096), draw_size(rng, 1, 16), 8 * draw_size(rng, 1, 16)
    length = min(length, math.isqrt(elements // heads))
    return (max(1, elements // (heads * length * max(length, size))), length, heads, size), 1


def _with_multiply_adds(count: int) -> Layout:
    length = min(512, math.isqrt(count // 64))
    return (1, length, count // (64 * length**2), 64), 1


_WORKLOAD = Workload(
    "attention",
    lambda f, x, *_: f(x, x, x, is_causal=True),
    kind="attention",
    other_dtypes=(),  # JAX's own function does not take f16 on the CPU.
    layout=_draw_sequences,
    typical=_with_multiply_adds,
    metal_scale=2**7,
)

ENTRIES = [
    Entry(
        "dot_product_attention",
        partial(jax.nn.dot_product_attention, implementation="xla"),
        oracle.attention,
        checks=CHECKS,
        benchmarks=BENCHMARKS,
        workloads=[_WORKLOAD],
    ),
    # This runs the same kernels. Its reference is Flax, which only the tests require.
    Entry("flax_attention"),
]
