"""The cases of `top_k`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.cases import oracles
from jax_metal_ops._src.cases.builders import jitted
from jax_metal_ops._src.cases.entry import Benchmark, Check, Comparison, Entry, Function, Workload
from jax_metal_ops._src.cases.inputs import FLOATS, Case


class Setting(NamedTuple):
    k: int

    def __str__(self) -> str:
        return f"k={self.k}"


def _case(dtype: str, rows: int, length: int, k: int) -> Case:
    return Case(dtype, (rows, length), -1, setting=Setting(k))


def _timed(*sizes: tuple[int, int, int]) -> list[Case]:
    return [_case(dtype, *size) for size in sizes for dtype in FLOATS[:2]]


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
    _case("float32", 300, 64, 2),
    _case("bfloat16", 40, 251, 8),
    _case("int16", 40, 1001, 100),
    _case("float16", 3, 50_257, 50),
    _case("float32", 1, 600_001, 5000),
]
_ON_GPU = (65536, 64, 2), (65536, 256, 8), (1, 128256, 50), (32, 128256, 50), (256, 10**6, 100)
_BENCHMARK = Benchmark(
    "top_k",
    cpu={55: _timed((16384, 64, 2), (16384, 256, 8), (8, 128256, 50), (16, 10**6, 100))},
    gpu={55: _timed(*_ON_GPU)},
    call=lambda f, case, x: jitted(f, x, k=case.setting.k),
    # On the CPU, XLA's top_k is fast only for f32.
    tuned_jax=lambda _, case, x: [
        *jitted(lax.top_k, x, k=case.setting.k),
        *jitted(lambda x: lax.top_k(x.astype(np.float32), case.setting.k), x),
    ],
    torch=lambda t, case, x: [partial(t.topk, t.from_dlpack(x).clone(), case.setting.k)],
)

ENTRIES = [
    Entry(
        "top_k",
        lax.top_k,
        oracles.top_k,
        checks=[Check("top_k", _CHECKED, _compare)],
        benchmarks=[_BENCHMARK],
        workloads=[
            _workload("top_k", lambda length: length.bit_length() // 2, kind="top_k"),
            _workload("top_k of an eighth", lambda length: length // 8 + 1),
        ],
    )
]
