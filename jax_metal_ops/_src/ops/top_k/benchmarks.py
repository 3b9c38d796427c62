"""The cases of `top_k` for `check`, `bench` and the sweep."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.core import cases, twins


class Setting(NamedTuple):
    k: int

    def __str__(self) -> str:
        return f"k={self.k}"


def _case(dtype: str, rows: int, length: int, k: int) -> cases.Case:
    return cases.Case(dtype, (rows, length), -1, setting=Setting(k))


def _each(*sizes: tuple[int, int, int]) -> list[cases.Case]:
    return [_case(dtype, *size) for size in sizes for dtype in cases.FLOATS[:2]]


CHECKS = [
    _case("float32", 300, 64, 2),
    _case("bfloat16", 40, 251, 8),
    _case("int16", 40, 1001, 100),
    _case("float16", 3, 50_257, 50),
    _case("float32", 1, 600_001, 5000),
]

BENCHMARK = cases.Benchmark(
    "top_k",
    cpu={55: _each((16384, 64, 2), (16384, 256, 8), (8, 128256, 50), (16, 10**6, 100))},
    gpu={
        55: _each(
            (65536, 64, 2), (65536, 256, 8), (1, 128256, 50), (32, 128256, 50), (256, 10**6, 100)
        )
    },
    ours=lambda ours, case, x: cases.jitted(ours("top_k"), x, k=case.setting.k),
    jax=lambda _, case, x: cases.jitted(lax.top_k, x, k=case.setting.k),
    # On the CPU, XLA's is fast for f32 only.
    tuned_jax=lambda _, case, x: [
        *cases.jitted(lax.top_k, x, k=case.setting.k),
        *cases.jitted(lambda x: lax.top_k(x.astype(np.float32), case.setting.k), x),
    ],
    torch=lambda t, case, x: [partial(t.topk, t.from_dlpack(x).clone(), case.setting.k)],
)


def _least_of(top_k: Callable[..., Any], choose_k: Callable[[int], int]) -> twins.Function:
    def function(x: Array, axis: int, _: Array) -> Array:
        x = jnp.moveaxis(x, axis, -1)
        values, indices = top_k(x, min(choose_k(x.shape[-1]), x.shape[-1]))
        # Every result counts, or XLA could leave some out.
        summary = jnp.min(values + (indices % 2).astype(x.dtype), -1, keepdims=True)
        return jnp.moveaxis(summary, -1, axis)

    return function


def _twin(name: str, choose_k: Callable[[int], int]) -> twins.Twin:
    return twins.Twin(
        name,
        lambda ours: _least_of(ours("top_k"), choose_k),
        _least_of(lax.top_k, choose_k),
        other_dtypes=twins.AND_INTEGERS,
    )


TWINS = [
    _twin("top_k", lambda length: length.bit_length() // 2),
    _twin("top_k of an eighth", lambda length: length // 8 + 1),
]
