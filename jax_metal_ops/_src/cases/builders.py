"""Helpers that build the usual checks, benchmarks and workloads."""

import importlib.util
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_metal_ops._src.cases.entry import Benchmark, Calls, Check, Comparison, Function, Workload
from jax_metal_ops._src.cases.inputs import Case, checked_arrays


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def jitted(function: Function, *arrays: object, **options: object) -> Calls:
    """The arrays become arguments of the compiled program, and the options become constants."""
    return [partial(jax.jit(partial(function, **options)), *arrays)]


def to_mlx(mx: ModuleType, x: Array) -> object:
    return mx.array(np.asarray(x, np.float32)).astype(getattr(mx, x.dtype.name))


def compiled_by_mlx(mx: ModuleType, function: Function, *arrays: object) -> Calls:
    compiled = mx.compile(function)
    return [partial(lambda *arrays: mx.eval(compiled(*arrays)), *arrays)]


def check_call(
    name: str, cases: Sequence[Case], call: Callable[[Function, np.ndarray], Array]
) -> Check:
    """Applies `call` to our function and to the oracle, with the case's array."""

    def compare(ours: Function, oracle: Function, case: Case) -> list[Comparison]:
        x = checked_arrays(case).x
        return [Comparison(call(ours, x), call(oracle, x))]

    return Check(name, cases, compare)


def compare_along_axis(ours: Function, oracle: Function, case: Case) -> list[Comparison]:
    """Serves as `Check.compare` for a function that takes an array, `axis` and `where`."""
    x, _, where = checked_arrays(case)
    return [Comparison(*(f(x, axis=case.axis, where=where) for f in (ours, oracle)))]


def benchmark_along_axis(
    name: str,
    cpu: Mapping[int, Sequence[Case]],
    gpu: Mapping[int, Sequence[Case]],
    find_in_torch: Callable[[ModuleType], Function] | None = None,
) -> Benchmark:
    """Times a function of an array and an axis, which MLX and PyTorch have under the same name."""
    find = find_in_torch or operator.attrgetter(name)
    return Benchmark(
        name,
        cpu,
        gpu,
        call=lambda f, case, x: jitted(f, x, axis=case.axis),
        torch=lambda t, case, x: [partial(find(t), t.from_dlpack(x).clone(), case.axis or 0)],
        mlx=lambda mx, case, x: compiled_by_mlx(
            mx, lambda a: getattr(mx, name)(a, axis=case.axis), to_mlx(mx, x)
        ),
        names_axis=True,
    )


def reduction_workload(name: str, **fields: Any) -> Workload:
    return Workload(name, lambda f, x, axis, _: f(x, axis, keepdims=True), **fields)
