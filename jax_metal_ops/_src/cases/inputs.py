"""The shapes and the arrays that several families use."""

import math
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Shape = tuple[int, ...]
Layout = tuple[Shape, int]  # This is a shape and one of its axes.


class Setting(SimpleNamespace):
    """Holds what a family needs to say about a case besides its main array, such as a `k`."""

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in vars(self).items())


class Case(NamedTuple):
    """Describes the inputs of one call. The dtype and the shape are those of the main array."""

    dtype: str
    shape: Shape
    axis: int | tuple[int, ...] | None
    masked: bool = False
    setting: Setting = Setting()


FLOATS = "float32", "bfloat16", "float16"
ROWS, _LONG_ROWS = ((40, 1001), (1,)), ((2, 300_001), (1,))
# Between them, these layouts reach every strategy under each device's own tuning.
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


def every_strategy(turn: int = 0, masks: bool = True) -> list[Case]:
    """Returns cases for `check` that reach every strategy of a kernel.

    Each layout takes the next dtype, and every other layout takes a mask. Ops that start at
    different turns cover the combinations between them.
    """
    return [Case(FLOATS[i % 3], *x, masks and i % 2 == 0) for i, x in enumerate(_LAYOUTS, turn)]


def short_and_long_rows(turn: int = 0) -> list[Case]:
    """Returns cases for `check`, for an op that takes neither an axis nor a mask."""
    return [Case(FLOATS[i % 3], *layout) for i, layout in enumerate((ROWS, _LONG_ROWS), turn)]


def checked_arrays(case: Case) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Draws an array, a cotangent and a mask for `check`. Floats include a NaN and a -inf."""
    rng = np.random.default_rng(0)
    x, cotangent = (3 * rng.standard_normal((2, *case.shape))).astype(jnp.dtype(case.dtype))
    if case.dtype in FLOATS:
        x.flat[[1, x.size - 1]] = np.nan, -np.inf
    return x, cotangent, rng.random(case.shape[-1]) < 0.8 if case.masked else None


def timed(*shapes: Shape, axis: int | None = -1, **setting: int) -> list[Case]:
    """Returns cases for `bench`, with each shape in f32 and in bf16."""
    rest = Setting(**setting)
    return [Case(dtype, shape, axis, setting=rest) for shape in shapes for dtype in FLOATS[:2]]


CPU_COLUMNS = timed((4096, 1024), axis=0) + timed((64, 256, 256), axis=1)
GPU_COLUMNS = timed((32768, 4096), (33000, 4099), axis=0) + timed((128, 1024, 1024), axis=1)


@cache
def normal_blocks(count: int) -> np.ndarray:
    """Draws blocks for a large input to repeat. Drawing all of it would outlast the timing."""
    return np.random.default_rng(0).standard_normal((count, 1_000_003), np.float32)


def timed_arrays(dtype: str, *shapes: Shape) -> list[Array]:
    repeat = jax.jit(lambda blocks: list(map(jnp.resize, blocks.astype(dtype), shapes)))
    return repeat(normal_blocks(len(shapes)))


def timed_array(case: Case) -> Array:
    return timed_arrays(case.dtype, case.shape)[0]


_LONGEST_LINE = 32000


def draw_size(rng: np.random.Generator, least: float, most: float) -> int:
    """Draws a size whose logarithm is uniform. Half of the sizes are made powers of two."""
    size = math.exp(rng.uniform(math.log(least), math.log(most)))
    return 2 ** math.floor(math.log2(1.3 * size)) if rng.random() < 0.5 else round(size)


def draw_rows(rng: np.random.Generator, elements: int) -> Layout:
    length = draw_size(rng, 2, min(_LONGEST_LINE, elements))
    return (max(1, elements // length), length), 1


def draw_any_axis(rng: np.random.Generator, elements: int) -> Layout:
    """Takes the last axis half of the time, and otherwise the first or a middle one."""
    (lines, length), _ = draw_rows(rng, elements)
    inner = draw_size(rng, 1, lines)
    outer = max(1, lines // inner)
    rows = (lines, length), 1
    return [rows, rows, ((length, lines), 0), ((outer, length, inner), 1)][rng.integers(4)]
