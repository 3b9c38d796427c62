"""The benchmarks of sampling, with each filter."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src.core import cases, twins

_TOP_P, _TOP_K, _MIN_P = 0.9, 50, 0.1


def _by_sorting(key: Array, x: Array) -> Array:
    descending = jnp.sort(x, descending=True, stable=False)
    masses = jax.nn.softmax(descending.astype(np.float32))
    cutoff = jnp.where(masses.cumsum(-1) - masses < _TOP_P, descending, jnp.inf).min(
        -1, keepdims=True
    )
    return jax.random.categorical(key, jnp.where(x >= cutoff, x, -jnp.inf))


def _by_top_k(key: Array, x: Array) -> Array:
    values, indices = jax.lax.top_k(x, min(_TOP_K, x.shape[-1]))
    return jnp.take_along_axis(indices, jax.random.categorical(key, values)[..., None], -1)[..., 0]


def _by_min_p(key: Array, x: Array) -> Array:
    p = jax.nn.softmax(x.astype(np.float32))
    is_likely = p >= _MIN_P * p.max(-1, keepdims=True)
    return jax.random.categorical(key, jnp.where(is_likely, x.astype(np.float32), -jnp.inf))


def _benchmark(name: str, place: int, *forms: Any, **filters: float) -> cases.Benchmark:
    """`forms` are the common ones in JAX."""

    def of_ours(ours: cases.Ours, _: cases.Case, x: Array) -> cases.Ways:
        return cases.jitted(ours("sample"), jax.random.key(0), x, **filters)

    def of_jax(_: Any, __: cases.Case, x: Array) -> cases.Ways:
        return [way for form in forms for way in cases.jitted(form, jax.random.key(0), x)]

    cpu = {place: [cases.Case("float32", (1, 50257), -1), *cases.each((8, 128256))]}
    gpu = {place: cases.each((1, 50257), (1, 128256), (32, 128256), (512, 32000))}
    return cases.Benchmark(name, cpu, gpu, of_ours, of_jax, lambda *a: of_jax(*a) + of_ours(*a))


TOP_P = _benchmark("top_p", 60, _by_sorting, top_p=_TOP_P)
# On the CPU, XLA's top_k is fast for f32 only.
TOP_K = _benchmark(
    "sample_top_k", 61, _by_top_k, lambda key, x: _by_top_k(key, x.astype("f4")), top_k=_TOP_K
)


def _twin(name: str, of_jax: Any, **filters: float) -> twins.Twin:
    return twins.Twin(
        name,
        lambda ours: lambda x, _, key: ours("sample")(key, x, **filters)[:, None],
        lambda x, _, key: of_jax(key, x)[:, None],
        has_gradient=False,
        is_drop_in=False,
        layout=twins.any_rows,
    )


TWINS = [
    _twin("categorical", lambda key, x: jax.random.categorical(key, x.astype("f4"))),
    _twin("top_p", _by_sorting, top_p=_TOP_P),
    _twin("sample_top_k", lambda key, x: _by_top_k(key, x.astype("f4")), top_k=_TOP_K),
    _twin("min_p", _by_min_p, min_p=_MIN_P),
]
