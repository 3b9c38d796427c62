"""The cases of `pairwise`. A case's shape is the number of rows, of columns, and of features."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_metal_ops as jmo

from . import inputs, oracles
from .calls import Calls, Function
from .entry import Benchmark, Check, Comparison, Entry, Workload
from .inputs import Case, Layout, Setting

_SOFTENING, _NEAREST = 0.01, 10


def stored(f: Function, x: object, y: object) -> Array:
    """Computes every pair, as users of plain JAX do."""
    return jax.vmap(jax.vmap(f, (None, 0)), (0, None))(x, y)


def _square(a: Array, b: Array) -> Array:
    return jnp.sum((a - b) ** 2)


def _force(a: Array, b: tuple[Array, Array]) -> Array:
    d = b[0] - a
    return d * (b[1] * lax.rsqrt(jnp.sum(d * d) + _SOFTENING) ** 3)


def _plain_forces(squares: Array, x: Array, y: Array, w: Array, is_unrolled: bool) -> Array:
    weights = w * lax.rsqrt(squares + _SOFTENING) ** 3
    if not is_unrolled:
        return jnp.sum(weights[..., None] * (y - x[:, None]), 1)
    parts = [jnp.sum(weights * (y[:, k] - x[:, None, k]), 1) for k in range(x.shape[1])]
    return jnp.stack(parts, 1)


class _Work(NamedTuple):
    """One computation on two sets of points, x and y, with a weight w for each of y."""

    ours: Callable[..., Array]  # It takes our function first.
    plain: Callable[..., Array]  # It takes the squared distances first, and then `is_unrolled`.
    keops: Callable[..., Any]  # It takes lazy squared distances, differences and weights.


_WORKS = {
    "gaussians": _Work(
        lambda f, x, y, w: f(lambda a, b: jnp.exp(-_square(a, b)), x, y) @ w,
        lambda s, x, y, w, _: jnp.exp(-s) @ w,
        lambda s, d, w: ((-s).exp() * w).sum(1),
    ),
    "logsumexp": _Work(
        lambda f, x, y, w: jmo.logsumexp(f(lambda a, b: b[1] - _square(a, b[0]), x, (y, w)), 1),
        lambda s, x, y, w, _: jax.nn.logsumexp(w - s, 1),
        lambda s, d, w: (w - s).logsumexp(1),
    ),
    "forces": _Work(
        lambda f, x, y, w: jmo.sum(f(_force, x, (y, w)), 1),
        _plain_forces,
        lambda s, d, w: (d * w * (s + _SOFTENING).rsqrt() ** 3).sum(1),
    ),
    "nearest": _Work(
        lambda f, x, y, w: jmo.argmin(f(_square, x, y), 1),
        lambda s, *_: jnp.argmin(s, 1),
        lambda s, d, w: s.argmin(1),
    ),
    "least distance": _Work(
        lambda f, x, y, w: jmo.min(f(_square, x, y), 1),
        lambda s, *_: jnp.min(s, 1),
        lambda s, d, w: s.argmin(1),  # KeOps has no gradient of a min, so it is spared that.
    ),
    "ten nearest": _Work(
        lambda f, x, y, w: jmo.top_k(f(lambda a, b: -_square(a, b), x, y), _NEAREST)[1],
        lambda s, *_: lax.top_k(-s, _NEAREST)[1],
        lambda s, d, w: s.argKmin(_NEAREST, dim=1),
    ),
}


def _points(case: Case) -> list[Array]:
    rows, columns, features = case.shape
    return inputs.timed_arrays(case.dtype, (rows, features), (columns, features), (columns,))


def _calls(case: Case, points: Sequence[Array], *functions: Function, **options: Any) -> Calls:
    def with_gradients(function: Function) -> Function:
        return jax.value_and_grad(lambda *xs: jnp.sum(function(*xs) ** 2), (0, 1, 2))

    timed = map(with_gradients, functions) if case.setting.gradients else functions
    return [partial(jax.jit(function, **options), *points) for function in timed]


def _is_on_gpu(x: Array) -> bool:
    return any(device.platform != "cpu" for device in x.devices())


def _plain_calls(case: Case, points: Sequence[Array], *functions: Function) -> Calls:
    # On a GPU, XLA's autotuner can take minutes over these.
    on_gpu = _is_on_gpu(points[0])
    return _calls(
        case, points, *functions, compiler_options={"xla_gpu_autotune_level": 0} if on_gpu else None
    )


def _written_simply(_: Function, case: Case, points: Sequence[Array]) -> Calls:
    def plain(x: Array, y: Array, w: Array) -> Array:
        return _WORKS[case.setting.work].plain(((x[:, None] - y) ** 2).sum(-1), x, y, w, False)

    # With many features, the differences of all the pairs would not fit in memory.
    return _plain_calls(case, points, plain if case.shape[2] <= 8 else _in_blocks(plain, 256))


def _in_blocks(function: Function, rows: int) -> Function:
    def blocked(x: Array, y: Array, w: Array) -> Array:
        block = jax.checkpoint(lambda part: function(part, y, w))
        return lax.map(block, x.reshape(-1, math.gcd(rows, len(x)), x.shape[1]))

    return blocked


def _tuned(_: Function, case: Case, points: Sequence[Array]) -> Calls:
    """Unrolls the features, or expands many of them into a matrix product. It may take the rows in
    blocks."""

    def plain(x: Array, y: Array, w: Array) -> Array:
        if x.shape[1] <= 8:
            squares = sum((x[:, None, k] - y[:, k]) ** 2 for k in range(x.shape[1]))
        else:
            products = jnp.dot(x, y.T, precision="highest")
            squares = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * products
        return _WORKS[case.setting.work].plain(squares, x, y, w, True)

    sizes = (4096,) if _is_on_gpu(points[0]) else (32, 256)
    return _plain_calls(case, points, plain, *(_in_blocks(plain, rows) for rows in sizes))


def _in_keops(keops: ModuleType, case: Case, points: Sequence[Array]) -> Calls:
    torch = import_module("torch")
    has_gradients = case.setting.gradients and case.setting.work != "least distance"
    x, y, w = (torch.from_dlpack(each).clone().requires_grad_(has_gradients) for each in points)

    def run() -> object:
        d = keops.LazyTensor(y[None]) - keops.LazyTensor(x[:, None])
        result = _WORKS[case.setting.work].keops(d.sqnorm2(), d, keops.LazyTensor(w[None, :, None]))
        if has_gradients:
            result = torch.autograd.grad((result**2).sum(), (x, y, w))[0]
        return result.sum().item()  # This waits for a GPU.

    return [partial(run)]


def _timed_cases(count: int) -> list[Case]:
    def case(work: str, gradients: bool = False, features: int = 3) -> Case:
        return Case(
            "float32", (count, count, features), 1, setting=Setting(work=work, gradients=gradients)
        )

    sums = "gaussians", "logsumexp", "forces"
    return [
        *map(case, (*sums, "nearest", "ten nearest")),
        *(case(work, True) for work in (*sums, "least distance")),
        case("ten nearest", features=64),
    ]


_BENCHMARK = Benchmark(
    "pairwise",
    cpu=_timed_cases(8192),
    gpu=_timed_cases(32768),
    call=lambda f, case, points: _calls(case, points, partial(_WORKS[case.setting.work].ours, f)),
    jax=_written_simply,
    tuned_jax=_tuned,
    keops=_in_keops,
    operands=_points,
    least_bytes=lambda case: 4 * sum(case.shape[:2]) * (case.shape[2] + 1),
)


def _check(op: str, compare: Callable[..., list[Comparison]]) -> Check:
    """The points are small whole numbers, so every device finds the same ties."""

    def on_points(ours: Function, oracle: Function, case: Case) -> list[Comparison]:
        rng, (rows, columns, features) = np.random.default_rng(0), case.shape
        x, y = (
            rng.integers(-4, 5, (n, features)).astype(jnp.dtype(case.dtype))
            for n in (rows, columns)
        )

        def closeness(a: Any, b: Any) -> Any:
            return -((a - b) ** 2).sum(-1) / 8

        return compare(ours(closeness, x, y), oracle(closeness, x, y), y)

    shapes = (300, 90, 3), (150, 5000, 2), (2, 40_001, 3)
    return Check(
        op,
        [Case(dtype, shape, 1) for dtype, shape in zip(inputs.FLOATS[::-1], shapes, strict=True)],
        on_points,
    )


def _compare_products(pairs: Any, exact: np.ndarray, y: np.ndarray) -> list[Comparison]:
    terms = np.abs(exact).sum(1).max()
    return [Comparison(pairs @ y, exact @ y.astype(np.float64), scale=terms)]


def _compare_all(actual: Sequence[Array], expected: Sequence[np.ndarray]) -> list[Comparison]:
    results = zip(actual, expected, ("values", "indices"), strict=True)
    return [Comparison(ours, exact, name=name) for ours, exact, name in results]


_CHECKS = [
    _check("pairwise_sum", _compare_products),
    _check(
        "pairwise_statistics",
        lambda pairs, exact, _: [
            Comparison(jmo.logsumexp(pairs, 1), np.logaddexp.reduce(exact, 1), scale=1)
        ],
    ),
    _check(
        "pairwise_max",
        lambda pairs, exact, _: _compare_all(
            jmo.max_with_index(pairs, 1), (exact.max(1), exact.argmax(1))
        ),
    ),
    _check(
        "pairwise_top_k",
        lambda pairs, exact, _: _compare_all(jmo.top_k(pairs, 7), oracles.top_k(exact, 7)),
    ),
]


def _smoothed(pairwise: Function, x: Array, *_: object) -> Array:
    pairs = pairwise(lambda a, b: jnp.exp(-_square(a, b)), x, x)
    return pairs @ x / len(x)


def _draw_points(rng: np.random.Generator, pairs: int) -> Layout:
    return (math.isqrt(pairs), int(rng.integers(1, 9))), 1


_WORKLOAD = Workload(
    "pairwise",
    _smoothed,
    kind="pairwise",
    layout=_draw_points,
    typical=lambda pairs: ((math.isqrt(pairs), 3), 1),
    metal_scale=4,
)

ENTRIES = [Entry("pairwise", stored, oracles.pairwise, _CHECKS, [_BENCHMARK], [_WORKLOAD])]
