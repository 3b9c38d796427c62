"""Describes the calls in which a kernel beats XLA by more than the fusion that it gives up.

Each family of ops keeps its own rows, in its `crossovers.py`. They are measurements, and
docs/performance.md gives the method. A call that no row covers is left to XLA.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_metal_ops._src import compat, dtypes

NEVER = 2**62
HALF_PRECISION, WIDE_FLOATS, INTEGERS = "f16 and bf16", "f32 and f64", "integers"
HALF, WIDE, FLOATS = (HALF_PRECISION,), (WIDE_FLOATS,), (HALF_PRECISION, WIDE_FLOATS)


def at_least(least: int, step: int = 1) -> range:
    return range(least, NEVER, step)


def up_to(most: int) -> range:
    return range(1, most + 1)


ROWS, COLUMNS = up_to(1), at_least(2)


class Crossover(NamedTuple):
    """A class of calls that a kernel wins, once they are large enough.

    A line is the set of elements that give one result, such as a row of a softmax.
    """

    name: str  # Users write it in the setting, after the kind's name and a dot.
    least: int  # The size from which the kernel wins, in the unit of the op's `Work`.
    lengths: Sequence[int] = at_least(1)  # The lengths that a line may have.
    widths: range = at_least(1)  # How many lines may lie side by side. Rows have a width of 1.
    lines: range = at_least(1)  # How many lines there may be in all.
    selected: range = at_least(1)  # The values that top-k's `k` may have.
    dtypes: tuple[str, ...] = (*FLOATS, INTEGERS)  # Each is a family, or one dtype's name.
    computed: bool = False  # It wins even if XLA could have fused the op that computes its input.
    # If this is false, the kernel wins only where the XLA form is slowed by a guard from
    # numerics/rounding.py.
    unguarded: bool = True
    reread: bool = True  # It wins even if XLA could have shared its steps with a derivative.
    # If XLA could fuse the op with a matrix product that makes its input, the kernel wins only
    # below this size.
    after_product: int = NEVER
    # The same holds if XLA could fuse a reduction with an op that broadcasts its result back.
    before_broadcast: int = NEVER
    versions: compat.Versions = compat.Versions()  # The versions of jax on which it wins.


# Makes a row that holds whether or not the input is already in memory.
fused_or_not = functools.partial(Crossover, computed=True)
# On a GPU, XLA fuses an op with the elementwise ops on both sides of it. From this size, we assume
# that the op's reader is a matrix product or a sampler, which needs the result in memory anyway.
HUGE = 10**8

KINDS: dict[str, "Crossovers"] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Crossovers:
    """The rows for one kind of kernel. Ops that cost about the same share a kind."""

    kind: str  # Users write this name in the setting, and after `tune --only`.
    cpu: Sequence[Crossover] = ()
    cuda: Sequence[Crossover] = ()
    # For each op that Metal can win, the size from which it should beat the CPU. These are
    # estimates, which docs/metal.md works out. For any other op, wrapping the arrays for Metal
    # takes longer than the CPU kernel does.
    metal: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        KINDS.setdefault(self.kind, self)

    def setting_name(self, row: Crossover) -> str:
        return f"{self.kind}.{row.name}"


class Work(NamedTuple):
    """Describes a call by the quantities that a crossover tests."""

    crossovers: Crossovers
    dtype: np.dtype
    size: int
    length: int = 1  # The length of a line.
    width: int = 1  # The number of lines that lie side by side.
    is_reread: bool = False  # A derivative takes the same steps over the same input.
    follows_product: bool = False  # XLA could fuse it with a matrix product that makes its input.
    is_guarded: bool = False  # The input may be a product, so the XLA form needs a rounding guard.
    is_broadcast_back: bool = False  # The program combines a reduction's result with its input.
    selected: int = 1  # The number of entries that the op gives for each line.
    unit: str = "elements"
    metal_unit: str = "bytes"  # The unit in which the extension measures the call for Metal.

    @classmethod
    def on_lines(
        cls, crossovers: Crossovers, dtype: np.dtype, shape: Sequence[int], axes: Sequence[int]
    ) -> "Work":
        inner = shape[max(axes, default=len(shape)) + 1 :]
        length = math.prod(shape[axis] for axis in axes)
        return cls(crossovers, dtype, math.prod(shape), length, math.prod(inner))


class Verdict(NamedTuple):
    accepts: bool
    reason: str


def _covers(row: Crossover, work: Work) -> bool:
    floats = HALF_PRECISION if work.dtype.itemsize < 4 else WIDE_FLOATS
    family = floats if dtypes.is_float(work.dtype) else INTEGERS
    return (
        min(work.length, NEVER - 1) in row.lengths
        and min(work.width, NEVER - 1) in row.widths
        and min(work.size // max(work.length, 1), NEVER - 1) in row.lines
        and work.selected in row.selected
        and (family in row.dtypes or work.dtype.name in row.dtypes)
        and row.versions.hold
    )


def judge(platform: str, work: Work, is_computed: bool, sizes: Mapping[str, int]) -> Verdict:
    """Tests whether the kernel for the platform "cpu" or "cuda" beats XLA.

    `is_computed` says that XLA could fuse the op with the one that makes its input, or with the one
    that reads a fill, and so never store that array. `sizes` replaces the sizes of the named rows.
    """
    table, size = work.crossovers, work.size
    rows = [
        row._replace(least=sizes.get(table.setting_name(row), row.least))
        for row in (table.cpu if platform == "cpu" else table.cuda)
        if _covers(row, work)
    ]
    is_fused = work.follows_product and compat.FUSES_PRODUCTS
    unshared = [row for row in rows if row.reread or not work.is_reread]
    unfused = [
        row
        for row in unshared
        if (size < row.after_product or not is_fused)
        and (row.computed or not is_computed)
        and (row.unguarded or work.is_guarded)
    ]
    apart = (row for row in unfused if size < row.before_broadcast or not work.is_broadcast_back)
    least = min((row.least for row in apart), default=NEVER)
    if size >= least:
        return Verdict(True, f"the kernel wins from {least} {work.unit}, and this has {size}")
    if any(row.least <= size for row in unfused):
        return Verdict(False, "XLA may fuse this op with one that broadcasts its result")
    if least < NEVER:
        return Verdict(False, f"XLA wins below {least} {work.unit}, and this has {size}")
    if any(row.least < NEVER for row in unshared):
        return Verdict(False, "the kernel would need an array in memory that XLA can fuse away")
    if any(row.least < NEVER for row in rows):
        return Verdict(False, "XLA can share this op's steps with its derivative")
    return Verdict(False, "the kernel gains too little over XLA for this shape and dtype")
