"""The cases of the reductions. Those that share a kernel's code do not all have a check."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src.cases import inputs, oracles
from jax_metal_ops._src.cases.builders import (
    benchmark_along_axis,
    compare_along_axis,
    reduction_workload,
)
from jax_metal_ops._src.cases.entry import Benchmark, Check, Comparison, Entry, Function, Workload
from jax_metal_ops._src.cases.inputs import ROWS, Case, every_strategy, timed


def _compare_sums(ours: Function, oracle: Function, case: Case) -> list[Comparison]:
    """The terms of a sum cancel, so its error grows with the square root of their number."""
    [sums] = compare_along_axis(ours, oracle, case)
    return [sums._replace(scale=3 * math.sqrt(math.prod(case.shape) / np.size(sums.actual)))]


def _entry(
    name: str,
    workload: partial[Workload] | None = None,
    checked: Sequence[Case] = (),
    benchmark: Benchmark | None = None,
) -> Entry:
    compare = _compare_sums if name == "sum" else compare_along_axis
    return Entry(
        name,
        getattr(jax.nn if name == "logsumexp" else jnp, name, None),
        partial(oracles.reduce, name),
        checks=[Check(name, checked, compare)] if checked else [],
        benchmarks=[benchmark] if benchmark else [],
        workloads=[workload(name)] if workload else [],
    )


_CPU_OTHER_AXES = inputs.CPU_COLUMNS + timed((2**24,), axis=None)
_ON_CPU = timed((4096, 1024)) + _CPU_OTHER_AXES
_ON_GPU = timed((32768, 4096), (33000, 4099)) + inputs.GPU_COLUMNS + timed((2**27,), axis=None)

_of_floats = partial(reduction_workload)
_of_numbers = partial(reduction_workload, other_dtypes=("float16", "int32"))

ENTRIES = [
    _entry(
        "sum",
        partial(_of_numbers, kind="sum", is_common=True),
        [*every_strategy(turn=2), Case("int8", *ROWS)],
        benchmark_along_axis("sum", {23: _ON_CPU}, {20: _ON_GPU}),
    ),
    _entry("prod", partial(_of_floats, has_gradient=False)),
    _entry(
        "max",
        partial(_of_numbers, kind="max", is_common=True),
        [*every_strategy(turn=3, masks=False), Case("int32", *ROWS)],
        benchmark_along_axis("max", {24: _ON_CPU}, {21: _ON_GPU}, lambda torch: torch.amax),
    ),
    _entry("min", _of_numbers),
    _entry("any", partial(_of_floats, kind="any", has_gradient=False)),
    _entry("all", checked=[Case("bool", *ROWS)]),
    _entry("mean", partial(_of_floats, is_common=True)),
    _entry(
        "var",
        partial(_of_floats, kind="var", is_common=True),
        every_strategy(turn=4),
        benchmark_along_axis(
            "var", {22: _ON_CPU}, {23: _ON_GPU}, lambda torch: partial(torch.var, correction=0)
        ),
    ),
    _entry("std", _of_floats),
    _entry(
        "logsumexp",
        partial(_of_floats, kind="logsumexp", is_common=True),
        every_strategy(turn=5),
        benchmark_along_axis("logsumexp", {21: _ON_CPU}, {24: _ON_GPU, 26: timed((8192, 50257))}),
    ),
    _entry(
        "argmax",
        partial(_of_numbers, kind="argmax", is_common=True, has_gradient=False),
        benchmark=benchmark_along_axis(
            "argmax",
            {20: timed((4096, 1024), (4099, 1001), (32, 128256)) + _CPU_OTHER_AXES},
            {22: _ON_GPU, 25: timed((4194304, 32), (4096, 128256))},
        )._replace(result_dtype="int32"),
    ),
    _entry(
        "argmin",
        partial(_of_numbers, has_gradient=False),
        [*every_strategy(), Case("uint16", *ROWS)],
    ),
    _entry("max_with_index"),
    _entry("min_with_index"),
]
