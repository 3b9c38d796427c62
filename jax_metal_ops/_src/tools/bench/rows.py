"""The rows of the table that `bench` prints. Each row is one case of a benchmark."""

import math
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import NamedTuple

import jax.numpy as jnp

from jax_metal_ops._src.backends import PLATFORMS, implementations
from jax_metal_ops._src.cases import ENTRIES, Benchmark, Calls, Case, Entry
from jax_metal_ops._src.tools.explain import explain


class Row(NamedTuple):
    entry: Entry
    benchmark: Benchmark
    case: Case

    def __str__(self) -> str:
        dtype, shape, axis, _, setting = self.case
        name = f"{self.benchmark.name} {dtype} {'x'.join(map(str, shape))} {setting}".strip()
        axes = "all axes" if axis is None else f"axis={axis}"
        return f"{name} {axes}" if self.benchmark.names_axis else name

    def scaled(self, factor: int) -> "Row":
        first, *rest = self.case.shape
        return self._replace(case=self.case._replace(shape=(factor * first, *rest)))

    @property
    def least_bytes(self) -> float:
        """The number of bytes that any implementation must read and write."""
        if self.benchmark.least_bytes:
            return self.benchmark.least_bytes(self.case)
        dtype, shape, axis, *_ = self.case
        size = math.prod(shape) * jnp.dtype(dtype).itemsize
        if self.benchmark.passes:
            return size * self.benchmark.passes
        lines = math.prod(shape) // shape[axis] if isinstance(axis, int) else 1
        return size + lines * jnp.dtype(self.benchmark.result_dtype or dtype).itemsize

    def default(self) -> str:
        """Returns the implementation that a call would run if it named none."""
        operands = self.benchmark.operands(self.case)
        call, *_ = self.benchmark.call(self.entry.ours(), self.case, operands)
        return explain(call.func, *call.args).implementation

    def contenders(self, names: Iterable[str], platform: str = "cpu") -> dict[str, Calls]:
        """Builds the calls of each named contender that this benchmark has."""
        entry, benchmark = self.entry, self.benchmark
        kernels = next(name for name in implementations() if PLATFORMS.get(name) == platform)
        # Each contender has a builder, and something that loads the builder's first argument.
        table: dict[str, tuple[Callable[..., Calls] | None, Callable[[], object]]] = {
            "ours": (benchmark.call, lambda: entry.ours(kernels)),
            "default": (benchmark.call if benchmark.cudnn else None, entry.ours),
            "cpu": (benchmark.call, lambda: entry.ours("cpu")),
            "metal": (benchmark.call, lambda: entry.ours("metal")),
            "jax": (benchmark.jax or benchmark.call, lambda: entry.reference),
            "tuned jax": (benchmark.tuned_jax, lambda: entry.ours("xla")),
            "cudnn": (benchmark.cudnn, lambda: entry.reference),
            "torch": (benchmark.torch, lambda: import_module("torch")),
            "plain": (benchmark.plain, lambda: entry.ours(kernels)),
            "flex": (benchmark.flex, lambda: import_module("torch")),
            "mlx": (benchmark.mlx, lambda: import_module("mlx.core")),
            "keops": (benchmark.keops, lambda: import_module("pykeops.torch")),
        }
        operands, chosen = benchmark.operands(self.case), [(name, *table[name]) for name in names]
        built = {name: build(load(), self.case, operands) for name, build, load in chosen if build}
        return {name: calls for name, calls in built.items() if calls}


def every_row(on_gpu: bool) -> list[Row]:
    return [
        Row(entry, benchmark, case)
        for entry in ENTRIES.values()
        for benchmark in entry.benchmarks
        for case in (benchmark.gpu if on_gpu else benchmark.cpu)
    ]
