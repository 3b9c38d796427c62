"""The cases of `sample`. JAX has no filters, so each is timed against what users commonly write."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import inputs, oracles
from .calls import Calls, Function, jitted
from .entry import Benchmark, Check, Entry, Workload
from .inputs import Case, timed


def _by_sorting(key: Array, x: Array, top_p: float) -> Array:
    descending = jnp.sort(x, descending=True, stable=False)
    masses = jax.nn.softmax(descending.astype(np.float32))
    kept = jnp.where(masses.cumsum(-1) - masses < top_p, descending, jnp.inf)
    return jax.random.categorical(key, jnp.where(x >= kept.min(-1, keepdims=True), x, -jnp.inf))


def _by_top_k(key: Array, x: Array, top_k: int) -> Array:
    values, indices = jax.lax.top_k(x, min(top_k, x.shape[-1]))
    return jnp.take_along_axis(indices, jax.random.categorical(key, values)[..., None], -1)[..., 0]


def _by_top_k_in_f32(key: Array, x: Array, top_k: int) -> Array:
    """On the CPU, XLA's top_k is fast only for f32."""
    return _by_top_k(key, x.astype(np.float32), top_k)


def _by_min_p(key: Array, x: Array, min_p: float) -> Array:
    p = jax.nn.softmax(x.astype(np.float32))
    is_likely = p >= min_p * p.max(-1, keepdims=True)
    return jax.random.categorical(key, jnp.where(is_likely, x.astype(np.float32), -jnp.inf))


def _benchmark(name: str, *references: Function, **filters: float) -> Benchmark:
    def calls(x: Array, *functions: Function) -> Calls:
        return [call for f in functions for call in jitted(f, jax.random.key(0), x, **filters)]

    return Benchmark(
        name,
        cpu=[Case("float32", (1, 50257), -1), *timed((8, 128256))],
        gpu=timed((1, 50257), (1, 128256), (32, 128256), (512, 32000)),
        call=lambda f, _, x: calls(x, f),
        jax=lambda _, __, x: calls(x, *references),
        tuned_jax=lambda xla_form, _, x: calls(x, *references, xla_form),
    )


def _workload(name: str, reference: Function | None, kind: str = "", **filters: float) -> Workload:
    def call(sample: Function, x: Array, _: int, key: Array) -> Array:
        return sample(key, x, **filters)[:, None]

    rows = inputs.draw_rows
    return Workload(name, call, reference, kind, has_gradient=False, is_drop_in=False, layout=rows)


_KEY = np.array([1, 2], np.uint32)

ENTRIES = [
    Entry(
        "sample",
        lambda key, x: jax.random.categorical(key, x.astype(np.float32)),
        lambda key, x, **filters: oracles.sample(key, x, oracles.support(x, **filters)),
        checks=[
            Check.on_rows("sample", 2, lambda f, x: f(_KEY, x, top_k=500, top_p=0.7)),
            Check.on_rows("sample_with_min_p", 0, lambda f, x: f(_KEY, x, min_p=0.1)),
        ],
        benchmarks=[
            _benchmark("top_p", _by_sorting, top_p=0.9),
            _benchmark("sample_top_k", _by_top_k, _by_top_k_in_f32, top_k=50),
        ],
        workloads=[
            _workload("categorical", None, kind="categorical"),
            _workload("top_p", _by_sorting, kind="top_p", top_p=0.9),
            _workload("sample_top_k", _by_top_k_in_f32, top_k=50),
            _workload("min_p", _by_min_p, min_p=0.1),
        ],
    )
]
