"""The cases of attention. A case's shape is that of its query, (B, T, N, H)."""

from functools import partial

import jax

from jax_metal_ops._src.cases.attention import benchmarks, checks, oracle
from jax_metal_ops._src.cases.entry import Entry

ENTRIES = [
    Entry(
        "dot_product_attention",
        partial(jax.nn.dot_product_attention, implementation="xla"),
        oracle.attention,
        checks=[checks.FORWARD, checks.BACKWARD],
        benchmarks=[benchmarks.FORWARD, benchmarks.BOTH_PASSES],
        workloads=[benchmarks.WORKLOAD],
    ),
    # It runs the same kernels. Its reference is Flax, which only the tests require.
    Entry("flax_attention", None, None),
]
