"""Small arrays that reach every strategy of the kernels that work along lines.

A GPU's planner picks a strategy by the size of the array. Most strategies need far more elements
than the emulator can afford, so each layout comes with a tuning that lowers those sizes.
"""

import dataclasses
import math

import _jax_metal_ops as native
import numpy as np
import pytest

from tests import plans


def groups_of(threads):
    names = ("threads", "resident_threads", "stream_threads", "part_threads", "reduce_threads")
    return dict.fromkeys(names, threads)


ONE_TILE = dict(row_tiles=1, weighted_row_tiles=1, edged_row_tiles=1, column_tiles=1)
ONE_TILE |= dict(column_bytes=32, held_bytes=32, busy_threads=0)
STREAMED = groups_of(64) | dict(
    resident_threads=32, depth=2, stream_depth=2, stash_bytes=64, column_bytes=64
)
STREAMED |= dict(held_bytes=64, busy_groups=0, busy_threads=0)
SPLIT = groups_of(32) | dict(depth=1, split_from=2, column_bytes=64, held_bytes=64)
SPLIT_SEARCH = SPLIT | dict(split_search_from=0, search_threads=32, search_depth=4)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A shape and the axes to work along, with what it takes to reach one strategy."""

    name: str
    strategy: str  # What a GPU must run, under `tuning`.
    shape: tuple
    axes: tuple
    tuning: dict = dataclasses.field(default_factory=dict)
    # The CPU kernels are not tuned from outside, so some strategies need a larger array there.
    cpu_shape: tuple | None = None
    cpu_strategy: str | None = None

    def __str__(self):
        return self.name

    def on(self, backend):
        """Applies the tuning, and returns the layout as that backend should run it."""
        if backend.is_gpu:
            native.override_tuning(self.tuning)
            return self
        strategy = self.cpu_strategy if backend.name == "cpu" else None
        return dataclasses.replace(self, shape=self.cpu_shape or self.shape, strategy=strategy)

    @property
    def length(self):
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def lines(self):
        return math.prod(self.shape) // self.length

    def arrange(self, lines):
        """An array of this shape whose lines are the given ones, repeated as needed."""
        order = [*(i for i in range(len(self.shape)) if i not in self.axes), *self.axes]
        lines = np.resize(np.asarray(lines), (self.lines, self.length))
        return lines.reshape([self.shape[i] for i in order]).transpose(np.argsort(order)).copy()

    def batches(self, lines):
        """Stacks as many arranged arrays as it takes to hold all the lines."""
        starts = range(0, len(lines), self.lines)
        return np.stack([self.arrange(lines[i : i + self.lines]) for i in starts])


LAYOUTS = [
    Layout("tiny", "tiny", (37, 24), (1,), cpu_strategy="rows"),
    Layout("tiny_odd", "tiny", (41, 3), (1,)),
    Layout("tiny_ragged", "tiny", (19, 69), (1,)),
    Layout("resident", "resident", (5, 1024), (1,), ONE_TILE),
    Layout("resident_ragged", "resident", (9, 1001), (1,), ONE_TILE),
    Layout("resident_trimmed", "resident", (3, 2501), (1,), ONE_TILE),
    Layout("streamed", "streamed", (3, 4104), (1,), STREAMED),
    Layout("streamed_ragged", "streamed", (9, 3301), (1,), STREAMED | dict(framed_from=256)),
    Layout(
        "few_lanes",
        "streamed",
        (5, 2101),
        (1,),
        STREAMED | dict(framed_from=256, stream_bytes=2**20),
    ),
    Layout("split", "split", (3, 1301), (1,), SPLIT, (1, 400_001), "split_rows"),
    Layout("split_merged", "split", (1, 9000), (1,), SPLIT, (2, 300_000)),
    Layout(
        "resident_columns",
        "resident_columns",
        (3, 20, 48),
        (1,),
        ONE_TILE,
        cpu_strategy="columns",
    ),
    Layout("odd_columns", "resident_columns", (2, 45, 37), (1,), ONE_TILE),
    Layout("streamed_columns", "streamed_columns", (301, 48), (0,), STREAMED),
    Layout(
        "split_columns",
        "split_columns",
        (2, 301, 16),
        (1,),
        SPLIT,
        (1, 40_001, 16),
        "split_columns",
    ),
    Layout("narrow_columns", "split_columns", (1000, 3), (0,), SPLIT, (200_000, 3)),
    Layout("nested_rows", "streamed", (11, 3, 197), (0, 2), STREAMED),
    Layout("nested_columns", "split_columns", (13, 3, 11, 16), (0, 2), SPLIT),
    Layout("many_launches", "tiny", (700, 24), (1,), dict(max_grid_threads=1024)),
]


def for_each(layouts):
    return pytest.mark.parametrize("layout", layouts, ids=str, indirect=True)


every_layout = for_each(LAYOUTS)


def boundary_lengths(gpu, op, dtype, lines=2, limit=20_000):
    """Row lengths on both sides of each point where the plan changes its strategy or its groups."""

    def shape_of_plan(length):
        plan = plans.plan(gpu, op, dtype, (lines, length), (1,))
        return plan.strategy, plan.launches[0].threads, plan.launches[0].groups == 1

    steps = range(8, limit, 8)
    return [n + d for n in steps if shape_of_plan(n) != shape_of_plan(n + 8) for d in (0, 1, 8)]


LENGTHS = [1, 31, 32, 33, 127, 128, 129, 1023, 1024, 1025, 4095, 4096, 4097]
