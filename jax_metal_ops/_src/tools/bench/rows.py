"""The rows of the report: each is one case of a benchmark."""

import math
from collections.abc import Iterable
from importlib import import_module
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_metal_ops._src.backends import PLATFORMS, implementations
from jax_metal_ops._src.core.cases import Benchmark, Case, Ways
from jax_metal_ops._src.tools import catalog
from jax_metal_ops._src.tools.explain import explain


class Row(NamedTuple):
    benchmark: Benchmark
    case: Case

    def __str__(self) -> str:
        dtype, shape, axis, _, setting = self.case
        name = f"{self.benchmark.name} {dtype} {'x'.join(map(str, shape))} {setting or ''}".strip()
        along = "all axes" if axis is None else f"axis={axis}"
        return f"{name} {along}" if self.benchmark.names_axis else name

    def scaled(self, factor: int) -> "Row":
        first, *rest = self.case.shape
        return self._replace(case=self.case._replace(shape=(factor * first, *rest)))

    @property
    def least_bytes(self) -> float:
        """What any implementation must move."""
        if self.benchmark.least_bytes:
            return self.benchmark.least_bytes(self.case)
        dtype, shape, axis, *_ = self.case
        size = math.prod(shape) * jnp.dtype(dtype).itemsize
        if self.benchmark.passes:
            return size * self.benchmark.passes
        lines = 1 if axis is None else math.prod(shape) // shape[axis]
        return size + lines * jnp.dtype(self.benchmark.result_dtype or dtype).itemsize

    def default(self) -> str:
        """What a call that names no implementation would run."""
        x = self.benchmark.operand(self.case)
        way, *_ = self.benchmark.ours(catalog.ours(None), self.case, x)
        return explain(way.func, *way.args).implementation

    def ways(self, names: Iterable[str], platform: str = "cpu") -> dict[str, Ways]:
        """Leaves out a peer that has none. "cpu" and "metal" are ours, with that implementation."""
        benchmark, x = self.benchmark, self.benchmark.operand(self.case)
        kernels = next(name for name in implementations() if PLATFORMS.get(name) == platform)
        contenders = {
            "ours": (benchmark.ours, catalog.ours, kernels),
            "default": (benchmark.cudnn and benchmark.ours, catalog.ours, None),
            "cpu": (benchmark.ours, catalog.ours, "cpu"),
            "metal": (benchmark.ours, catalog.ours, "metal"),
            "jax": (benchmark.jax, import_module, "jax"),
            "tuned jax": (benchmark.tuned_jax, catalog.ours, "xla"),
            "cudnn": (benchmark.cudnn, import_module, "jax"),
            "torch": (benchmark.torch, import_module, "torch"),
            "mlx": (benchmark.mlx, import_module, "mlx.core"),
        }
        chosen: list[Any] = [(name, *contenders[name]) for name in names]
        return {name: ways(load(key), self.case, x) for name, ways, load, key in chosen if ways}


def every_row(on_gpu: bool) -> list[Row]:
    groups = [(*x, b) for b in catalog.benchmarks() for x in (b.gpu if on_gpu else b.cpu).items()]
    groups.sort(key=lambda group: group[0])
    return [Row(benchmark, case) for _, cases, benchmark in groups for case in cases]
