"""The sizes at which programs run: some fixed ones, and a pair around each crossover.

This is the only file of these tests that reads the table of crossovers.
"""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_metal_ops._src.dispatch.crossovers import KINDS, NEVER, Work, judge

# A crossover above this many elements is left out. Only GPUs have crossovers that large.
MOST_ELEMENTS = 2**25


class Size(NamedTuple):
    """Describes a program's main operand."""

    shape: tuple[int, ...]
    axis: int = 1
    dtype: str = "float32"
    is_stored: bool = False  # A reduction makes it, so the default takes it to be in memory.

    def __str__(self):
        shape = "x".join(map(str, self.shape))
        return f"{self.dtype}_{shape}_axis{self.axis}" + "_stored" * self.is_stored

    @property
    def is_rows(self):
        return self.axis == len(self.shape) - 1


class Crossover(NamedTuple):
    """Two neighbouring sizes. The default should take a kernel only for the second."""

    name: str
    below: Size
    above: Size

    def __str__(self):
        return self.name

    @property
    def is_cheap(self):
        return math.prod(self.above.shape) <= 2**20


SMALL = Size((6, 20))
# XLA's CPU compiler hands arrays of more than 4,096 elements to other code generators.
SQUARE = Size((200, 200))
COLUMNS = Size((200, 200), axis=0)
# Several ops leave lines of this length to XLA, however many lines there are.
SHORT_ROWS = Size((1000, 20))
POINTS = 23  # A pairwise program has this many columns.


def _platform():
    return "cpu" if jax.default_backend() == "cpu" else "cuda"


@functools.cache
def table():
    """Returns the rows for each kind of kernel, on JAX's default device."""
    return {kind: getattr(rows, _platform()) for kind, rows in KINDS.items()}


def line_work(kind, size):
    """Measures an op that treats each line of its operand separately.

    The programs compute that operand in ways that could end in a product.
    """
    work = Work.on_lines(KINDS[kind], jnp.dtype(size.dtype), size.shape, [size.axis])
    return work._replace(is_guarded=True)


def top_k_work(kind, size, k):
    return line_work(kind, size)._replace(selected=k)


def fill_work(kind, size):
    return Work.on_lines(KINDS[kind], jnp.dtype(size.dtype), size.shape, range(len(size.shape)))


def attention_work(kind, size, heads):
    tokens, features = size.shape
    each = tokens * tokens * (features // heads)
    return Work(KINDS[kind], jnp.dtype(size.dtype), heads * each, each, tokens)


def pairwise_work(kind, size):
    return Work(KINDS[kind], jnp.dtype(size.dtype), size.shape[0] * POINTS)


def _stacked(count, length, width, **fields):
    return Size((count, length, width) if width > 1 else (count, length), **fields)


def _crossover(program, kind, row):
    """Searches for a size that takes a kernel because of `row` alone, next to one that takes none.

    It finds nothing if the program cannot meet the conditions of `row`, or if other rows of the
    table already give a kernel to all those calls.
    """

    def takes_kernel(rows, size):
        others = {f"{kind}.{each.name}": NEVER for each in table()[kind] if each not in rows}
        return judge(_platform(), program.work(kind, size), not size.is_stored, others).accepts

    rows = table()[kind]
    others = [other for other in rows if other is not row]
    lengths = 100, 20, 6, 4, row.lengths[0]
    widths = (1, 3, row.widths[0]) if program.takes_columns else (1,)
    for dtype, length, width in itertools.product(program.dtypes, lengths, widths):
        stacked = functools.partial(_stacked, dtype=dtype, is_stored=not row.computed)
        counts = range(1, MOST_ELEMENTS // (length * width) + 1)
        first = bisect.bisect(
            counts,
            False,
            key=lambda n, line=(length, width): takes_kernel([row], stacked(n, *line)),
        )
        if first == len(counts):
            continue
        count = counts[first]
        above = stacked(count, length, width)
        if takes_kernel(others, above):
            continue
        shorter, narrower = (count, length - 1, width), (count, length, width - 1)
        for sides in (count - 1, length, width), shorter, narrower:
            if math.prod(sides) and not takes_kernel(rows, stacked(*sides)):
                return Crossover(f"{kind}.{row.name}", stacked(*sides), above)
    return None


@functools.cache
def crossovers(program, kind):
    """Finds a pair of sizes for each row of the table that decides some call of this program."""
    found = (_crossover(program, kind, row) for row in table().get(kind, ()))
    return [crossover for crossover in found if crossover]
