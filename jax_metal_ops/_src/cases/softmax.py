"""The cases of `softmax` and `log_softmax`, including causal softmax and the backward pass."""

import math
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array

from . import inputs, oracles, reduce
from .calls import Calls, Function, compiled_by_mlx, jitted
from .entry import Benchmark, Check, Comparison, Entry, Workload
from .inputs import Case, Layout, timed

_SCALE = 0.125


def _triangle(x: Array) -> Array:
    return jnp.tri(x.shape[-2], x.shape[-1], dtype=bool)


def _causal_by_selection(x: Array, **_: object) -> Array:
    return jax.nn.softmax(jnp.where(_triangle(x), x * _SCALE, -jnp.inf))


def _causal_by_mask(x: Array) -> Array:
    return jax.nn.softmax(x * _SCALE, where=_triangle(x))


def _causal_in_torch(torch: ModuleType, case: Case, x: Array) -> Calls:
    t = torch.from_dlpack(x).clone()
    bias = torch.full(case.shape[-2:], -torch.inf, dtype=t.dtype, device=t.device).triu(1)
    return [partial(lambda t: torch.add(bias, t, alpha=_SCALE).softmax(-1), t)]


def _causal_in_mlx(mx: ModuleType, case: Case, x: Array) -> Calls:
    def causal(a: Array) -> object:
        triangle = mx.tri(*case.shape[-2:], 0, dtype=mx.bool_)
        return mx.softmax(mx.where(triangle, a * _SCALE, -jnp.inf), axis=-1)

    return compiled_by_mlx(mx, causal, x)


def _squares(elements: int, side: int = 256) -> Layout:
    side = min(side, math.isqrt(elements))
    return (elements // side**2, side, side), 2


def _backward(softmax: Function, _: Case, x: Array) -> Calls:
    """The residuals are arguments, so that only the backward pass is timed."""
    pull_back = jax.jit(lambda x: jax.vjp(softmax, x)[1])(x)
    return jitted(lambda pull_back, g: pull_back(g), pull_back, x)


def _backward_from_result(y: Array, g: Array) -> Array:
    return y * (g - (y * g).sum(-1, keepdims=True))


def _backward_in_torch(torch: ModuleType, _: Case, x: Array) -> Calls:
    t = torch.from_dlpack(x).clone()
    return [partial(torch.ops.aten._softmax_backward_data, t, t.softmax(-1), -1, t.dtype)]


def _compare_gradient(ours: Function, _: Function, case: Case) -> list[Comparison]:
    x, g, where = inputs.checked_arrays(case)
    y, pull_back = jax.vjp(partial(ours, axis=case.axis, where=where), x)
    expected = oracles.softmax_tangent("softmax_tangent", y, g, case.axis, where)
    return [Comparison(pull_back(g)[0], expected, scale=1)]


_ON_CPU = timed((4096, 1024), (4099, 1001), (32, 128256), (1, 50257)) + inputs.CPU_COLUMNS
_ON_GPU = timed(*((2**27 // n, n) for n in (32, 77, 128, 200, 1000, 1024, 2049, 4096)))
_ON_GPU += timed((8192, 32768), (8192, 50257), (4096, 128256), (1, 50257), (32, 128256))
_ON_GPU += inputs.GPU_COLUMNS

_PLAIN = reduce.benchmark_along_axis("softmax", _ON_CPU, _ON_GPU)._replace(passes=2)
_CAUSAL = Benchmark(
    "causal",
    cpu=timed((12, 512, 512), (12, 500, 500)),
    gpu=timed((8, 16, 1024, 1024), (8, 16, 1001, 1001)),
    call=lambda f, _, x: jitted(f, x, scale=_SCALE, is_causal=True),
    jax=lambda _, __, x: jitted(_causal_by_mask, x) + jitted(_causal_by_selection, x),
    torch=_causal_in_torch,
    mlx=_causal_in_mlx,
    passes=1.5,
    names_axis=True,
    title="causal softmax",
)
_BACKWARD = Benchmark(
    "backward",
    cpu=timed((12, 512, 512)),
    gpu=timed((8, 16, 1024, 1024)),
    call=_backward,
    jax=lambda f, case, x: _backward(f, case, x) + jitted(_backward_from_result, f(x), x),
    torch=_backward_in_torch,
    mlx=lambda mx, _, x: compiled_by_mlx(mx, _backward_from_result, jax.nn.softmax(x), x),
    passes=3,
    names_axis=True,
    title="softmax backward",
)
_CAUSAL_CALL = Workload(
    "causal",
    lambda f, x, *_: f(x, scale=_SCALE, is_causal=True),
    reference=_causal_by_selection,
    kind="causal",
    layout=lambda rng, size: _squares(size, inputs.draw_size(rng, 8, 4096)),
    typical=_squares,
)
_workload = partial(Workload, call=lambda f, x, axis, _: f(x, axis), is_common=True)

ENTRIES = [
    Entry(
        "softmax",
        jax.nn.softmax,
        oracles.softmax,
        checks=[
            Check("softmax", inputs.every_strategy(), reduce.compare_along_axis),
            Check("softmax_tangent", inputs.every_strategy(turn=1), _compare_gradient),
        ],
        benchmarks=[_PLAIN, _CAUSAL, _BACKWARD],
        workloads=[_workload("softmax", kind="softmax", backward_kind="backward"), _CAUSAL_CALL],
    ),
    Entry(
        "log_softmax",
        jax.nn.log_softmax,
        partial(oracles.softmax, log=True),
        workloads=[_workload("log_softmax", kind="log_softmax", backward_kind="log_backward")],
    ),
]
