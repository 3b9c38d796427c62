"""How an op states its cases for `check` and `bench`."""

import importlib.util
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Gives the public function of that name, with an implementation chosen.
Ours = Callable[[str], Callable[..., Any]]
# A library's ways to compute a case, ready to call. The fastest counts.
Ways = list[partial[Any]]


class Case(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    axis: Any
    masked: bool = False
    setting: Any = None  # the rest, for an op of several arrays. It prints as part of a name


class Comparison(NamedTuple):
    """One result of a case of `check`."""

    actual: Any
    expected: Any
    scale: float = 0  # the size of its terms, if they cancel
    ulps: float = 64  # of f32, by which the arithmetic may be off
    name: str = ""


FLOATS = ["float32", "bfloat16", "float16"]
ROWS, _LONG_ROWS = ((40, 1001), (1,)), ((2, 300_001), (1,))
# Between them these reach every strategy under each device's own tuning.
_LAYOUTS = [
    ((300, 24), (1,)),
    ROWS,
    ((270, 16_501), (1,)),
    _LONG_ROWS,
    ((5, 24, 96), (1,)),
    ((270, 1100, 8), (1,)),
    ((9000, 40), (0,)),
    ((14_001, 301), (0,)),
    ((7, 5, 333), (0, 2)),
]


def everywhere(turn: int = 0, masks: bool = True) -> list[Case]:
    """For `check`. Each layout takes the next dtype, and every other one a mask. Ops that start
    at different turns cover the combinations between them."""
    return [Case(FLOATS[i % 3], *x, masks and i % 2 == 0) for i, x in enumerate(_LAYOUTS, turn)]


def in_rows(turn: int = 0) -> list[Case]:
    """The same, for an op that takes no axis and no mask."""
    return [Case(FLOATS[i % 3], *layout) for i, layout in enumerate((ROWS, _LONG_ROWS), turn)]


def each(*shapes: tuple[int, ...], axis: int | None = -1) -> list[Case]:
    """For `bench`."""
    return [Case(dtype, shape, axis) for shape in shapes for dtype in FLOATS[:2]]


CPU_COLUMNS = each((4096, 1024), axis=0) + each((64, 256, 256), axis=1)
CPU_OTHER_AXES = CPU_COLUMNS + each((2**24,), axis=None)
CPU_AXES = each((4096, 1024)) + CPU_OTHER_AXES
GPU_COLUMNS = each((32768, 4096), (33000, 4099), axis=0) + each((128, 1024, 1024), axis=1)
GPU_AXES = each((32768, 4096), (33000, 4099)) + GPU_COLUMNS + each((2**27,), axis=None)


@cache
def normal_blocks(count: int) -> np.ndarray:
    """To be repeated: drawing every element of an input would take longer than the timing."""
    return np.random.default_rng(0).standard_normal((count, 1_000_003), np.float32)


def make_inputs(dtype: str, *shapes: tuple[int, ...]) -> list[Array]:
    repeat = jax.jit(lambda blocks: list(map(jnp.resize, blocks.astype(dtype), shapes)))
    return repeat(normal_blocks(len(shapes)))


def make_input(case: Case) -> Array:
    return make_inputs(case.dtype, case.shape)[0]


class Benchmark(NamedTuple):
    name: str
    # Each platform's cases, by their place in the report.
    cpu: dict[int, list[Case]]
    gpu: dict[int, list[Case]]
    # Each gives `Ways` from its library (`Ours`, or else the module), a case and the operand.
    ours: Callable[..., Ways]
    jax: Callable[..., Ways]  # what users commonly write
    tuned_jax: Callable[..., Ways] | None = None  # given our "xla": the fastest plain JAX we know
    torch: Callable[..., Ways] | None = None  # its own kernels, without torch.compile
    mlx: Callable[..., Ways] | None = None
    # If there is one, the default may choose it. So the default is timed too.
    cudnn: Callable[..., Ways] | None = None
    operand: Callable[[Case], Any] = make_input
    # How often an op that writes a whole array must read or write one. Others read theirs once.
    passes: float | None = None
    result_dtype: str | None = None  # of those others, if it is not the input's
    least_bytes: Callable[[Case], float] | None = None  # where neither of the two can tell
    multiply_adds: Callable[[Case], float] | None = None  # where those bound it
    names_axis: bool = False
    title: str | None = None  # for the chart, where the name says too little


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def jitted(function: Callable[..., Any], *arrays: Any, **options: Any) -> Ways:
    return [partial(jax.jit(partial(function, **options)), *arrays)]


def in_mlx(mx: Any, x: Array) -> Any:
    return mx.array(np.asarray(x, np.float32)).astype(getattr(mx, x.dtype.name))


def compiled_by_mlx(mx: Any, function: Callable[..., Any], *arrays: Any) -> Ways:
    compiled = mx.compile(function)
    return [partial(lambda *arrays: mx.eval(compiled(*arrays)), *arrays)]


def along(
    name: str, of_jax: Any, cpu: Any, gpu: Any, torch: Any = None, **fields: Any
) -> Benchmark:
    """For a function of an array and an axis, which MLX and PyTorch have by the same name, unless
    `torch` finds it there. A place alone, for `cpu` or `gpu`, stands for the usual cases."""
    find = torch or operator.attrgetter(name)
    return Benchmark(
        name,
        {cpu: CPU_AXES} if isinstance(cpu, int) else cpu,
        {gpu: GPU_AXES} if isinstance(gpu, int) else gpu,
        ours=lambda ours, case, x: jitted(ours(name), x, axis=case.axis),
        jax=lambda _, case, x: jitted(of_jax, x, axis=case.axis),
        torch=lambda t, case, x: [partial(find(t), t.from_dlpack(x).clone(), case.axis or 0)],
        mlx=lambda mx, case, x: compiled_by_mlx(
            mx, lambda a: getattr(mx, name)(a, axis=case.axis), in_mlx(mx, x)
        ),
        names_axis=True,
        **fields,
    )
