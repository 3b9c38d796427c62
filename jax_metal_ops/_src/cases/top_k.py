"""The cases of `top_k`."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import oracles
from .calls import Function, jitted
from .entry import Benchmark, Check, Comparison, Entry, Workload
from .inputs import FLOATS, Case, Setting, timed


def _compare(ours: Function, oracle: Function, case: Case) -> list[Comparison]:
    x = np.random.default_rng(0).normal(0, 30, case.shape).astype(jnp.dtype(case.dtype))
    if case.dtype in FLOATS:
        x.flat[[1, 2, x.size - 1]] = np.nan, np.inf, -np.inf
    k = case.setting.k
    results = zip(ours(x, k), oracle(x, k), ("values", "indices"), strict=True)
    return [Comparison(actual, expected, name=name) for actual, expected, name in results]


def _workload(name: str, choose_k: Callable[[int], int], kind: str = "") -> Workload:
    def call(top_k: Function, x: Array, axis: int, _: Array) -> Array:
        x = jnp.moveaxis(x, axis, -1)
        values, indices = top_k(x, min(choose_k(x.shape[-1]), x.shape[-1]))
        # The summary depends on every result, because XLA could leave out any that go unused.
        summary = jnp.min(values + (indices % 2).astype(x.dtype), -1, keepdims=True)
        return jnp.moveaxis(summary, -1, axis)

    return Workload(name, call, kind=kind, other_dtypes=("float16", "int32"))


_CHECKED = [
    Case("float32", (300, 64), -1, setting=Setting(k=2)),
    Case("bfloat16", (40, 251), -1, setting=Setting(k=8)),
    Case("int16", (40, 1001), -1, setting=Setting(k=100)),
    Case("float16", (3, 50_257), -1, setting=Setting(k=50)),
    Case("float32", (1, 600_001), -1, setting=Setting(k=5000)),
]
# Each of these is a number of rows, their length, and k.
_ON_CPU = (16384, 64, 2), (16384, 256, 8), (8, 128256, 50), (16, 10**6, 100)
_ON_GPU = (65536, 64, 2), (65536, 256, 8), (1, 128256, 50), (32, 128256, 50), (256, 10**6, 100)
_BENCHMARK = Benchmark(
    "top_k",
    cpu=[case for rows, length, k in _ON_CPU for case in timed((rows, length), k=k)],
    gpu=[case for rows, length, k in _ON_GPU for case in timed((rows, length), k=k)],
    call=lambda f, case, x: jitted(f, x, k=case.setting.k),
    # On the CPU, XLA's top_k is fast only for f32.
    tuned_jax=lambda _, case, x: [
        *jitted(lax.top_k, x, k=case.setting.k),
        *jitted(lambda x: lax.top_k(x.astype(np.float32), case.setting.k), x),
    ],
    torch=lambda t, case, x: [partial(t.topk, t.from_dlpack(x).clone(), case.setting.k)],
)
_WORKLOADS = [
    _workload("top_k", lambda length: length.bit_length() // 2, kind="top_k"),
    _workload("top_k of an eighth", lambda length: length // 8 + 1),
]
_CHECK = Check("top_k", _CHECKED, _compare)

ENTRIES = [Entry("top_k", lax.top_k, oracles.top_k, [_CHECK], [_BENCHMARK], _WORKLOADS)]
