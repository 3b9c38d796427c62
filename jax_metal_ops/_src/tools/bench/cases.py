"""What the benchmark times."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

Shape = tuple[int, ...]

SCALE = 0.125  # of the causal rows
TOP_P, TOP_K = 0.9, 50
_DTYPES = ("float32", "bfloat16")
_FAMILIES = dict.fromkeys(("full", "uniform", "normal"), "fill")
_FAMILIES |= dict.fromkeys(("cross_entropy", "top_p", "top_k"), "tokens")
# How many times an op that writes a whole array must read or write one. Others read theirs once.
_PASSES = {"softmax": 2, "causal": 1.5, "backward": 3, "cross_entropy": 3}
_PASSES |= dict.fromkeys(("full", "uniform", "normal"), 1)


class Case(NamedTuple):
    op: str  # a function's name, "causal", "backward", "top_p" or "top_k"
    dtype: str
    shape: Shape
    axis: int | None

    def __str__(self) -> str:
        axis = "all axes" if self.axis is None else f"axis={self.axis}"
        name = f"{self.op} {self.dtype} {'x'.join(map(str, self.shape))}"
        return f"{name} {axis}" if self.family == "array" else name

    def scaled(self, factor: int) -> "Case":
        return self._replace(shape=(factor * self.shape[0], *self.shape[1:]))

    @property
    def family(self) -> str:
        return _FAMILIES.get(self.op, "array")

    @property
    def reduces(self) -> bool:
        return self.op not in _PASSES

    @property
    def least_bytes(self) -> float:
        """What any implementation must move."""
        size = math.prod(self.shape) * jnp.dtype(self.dtype).itemsize
        if not self.reduces:
            return size * _PASSES[self.op]
        lines = 1 if self.axis is None else math.prod(self.shape) // self.shape[self.axis]
        return size + lines * (4 if self.op == "argmax" else jnp.dtype(self.dtype).itemsize)


def _each(op: str, *layouts: tuple[Shape, int | None]) -> Iterator[Case]:
    return (Case(op, dtype, *layout) for layout in layouts for dtype in _DTYPES)


def _rows(*shapes: Shape) -> list[tuple[Shape, int | None]]:
    return [(shape, -1) for shape in shapes]


def _constants(*shapes: Shape) -> Iterator[Case]:
    yield from (Case("full", dtype, (1024, 1024), None) for dtype in ("uint8", "float32"))
    yield from (Case("full", dtype, s, None) for s in shapes for dtype in ("uint8", *_DTYPES))


def for_cpu() -> Iterator[Case]:
    rows, columns, middle = ((4096, 1024), -1), ((4096, 1024), 0), ((64, 256, 256), 1)
    whole, odd = ((2**24,), None), ((4099, 1001), -1)
    yield from _each("softmax", rows, odd, *_rows((32, 128256), (1, 50257)), columns, middle)
    yield from _each("causal", *_rows((12, 512, 512), (12, 500, 500)))
    yield from _each("backward", *_rows((12, 512, 512)))
    yield from _each("argmax", rows, odd, *_rows((32, 128256)), columns, middle, whole)
    for op in ("logsumexp", "var", "sum", "max"):
        yield from _each(op, rows, columns, middle, whole)
    yield from _constants((4096, 1024))
    for op in ("uniform", "normal"):
        yield from _each(op, ((4096, 1024), None), ((4099, 1001), None))
    yield from _each("cross_entropy", *_rows((512, 50257)))
    for op in ("top_p", "top_k"):
        yield Case(op, "float32", (1, 50257), -1)
        yield from _each(op, *_rows((8, 128256)))


def for_gpu() -> Iterator[Case]:
    lengths = (32, 77, 128, 200, 1000, 1024, 2049, 4096)
    yield from _each("softmax", *_rows(*((2**27 // n, n) for n in lengths)))
    yield from _each("softmax", *_rows((8192, 32768), (8192, 50257), (4096, 128256)))
    yield from _each("softmax", *_rows((1, 50257), (32, 128256)))
    rows, columns, middle = ((32768, 4096), -1), ((32768, 4096), 0), ((128, 1024, 1024), 1)
    whole, odd_rows, odd_columns = ((2**27,), None), ((33000, 4099), -1), ((33000, 4099), 0)
    yield from _each("softmax", columns, odd_columns, middle)
    yield from _each("causal", *_rows((8, 16, 1024, 1024), (8, 16, 1001, 1001)))
    yield from _each("backward", *_rows((8, 16, 1024, 1024)))
    for op in ("sum", "max", "argmax", "var", "logsumexp"):
        yield from _each(op, rows, odd_rows, columns, odd_columns, middle, whole)
    yield from _each("argmax", *_rows((4194304, 32), (4096, 128256)))
    yield from _each("logsumexp", *_rows((8192, 50257)))
    yield from _constants((2**27,), (33000, 4099))
    for op in ("uniform", "normal"):
        yield from _each(op, whole)
    yield from _each("cross_entropy", *_rows((8192, 50257), (2048, 128256)))
    for op in ("top_p", "top_k"):
        yield from _each(op, *_rows((1, 50257), (32, 128256), (512, 32000)))
