"""Makes the ladders that `tune` times. A ladder is one kind of call at sizes that double."""

import bisect
from collections.abc import Collection, Sequence
from typing import NamedTuple

import _jax_metal_ops as native

from jax_metal_ops._src.backends import why_unavailable
from jax_metal_ops._src.cases import Entry, Layout, Workload, workloads
from jax_metal_ops._src.dispatch import crossovers, recording
from jax_metal_ops._src.dispatch.crossovers import KINDS, Crossover
from jax_metal_ops._src.primitives import DEFINED
from jax_metal_ops._src.tools.bench.trials import Trial

SIZES = {
    "cpu": [2**power for power in range(6, 21)],
    "metal": [2**power for power in range(18, 25)],
}
_DTYPES = {
    crossovers.WIDE_FLOATS: "float32",
    crossovers.HALF_PRECISION: "bfloat16",
    "bfloat16": "bfloat16",
}
_TYPICAL_SIDE = 256


def _workload_for(kind: str) -> tuple[Entry, Workload]:
    """Finds the call that measures a kind of crossover, by itself or by its gradient."""
    return next((e, each) for e, each in workloads() if kind in (each.kind, each.backward_kind))


def _side(allowed: Sequence[int], most: int) -> int:
    """Picks the longest allowed side up to `most` and the typical one, or else the shortest."""
    return allowed[max(0, bisect.bisect(allowed, min(_TYPICAL_SIDE, most)) - 1)]


def _within(row: Crossover, size: int) -> Layout:
    """Lays out about that many elements in lines that the row covers."""
    length = _side(row.lengths, size // row.widths[0])
    if row.widths[0] == 1:
        return (max(1, size // length), length), 1
    width = _side(row.widths, size // length)
    return (max(1, size // (length * width)), length, width), 1


def trial(kind: str, row: Crossover, size: int) -> Trial:
    """Makes a trial that the row covers, in the context where a kernel loses the most fusion."""
    entry, workload = _workload_for(kind)
    is_backward = kind == workload.backward_kind
    contexts = ("alone" if workload.is_fill else "before", "between")
    if is_backward:
        contexts = "vjp", "grad between"
    elif size >= row.before_broadcast or not row.unguarded:
        # This row would not apply in the usual contexts, because they broadcast the result back, or
        # compute the input by an addition.
        contexts = "alone", "after"
    dtype = next((name for family, name in _DTYPES.items() if family in row.dtypes), "int32")
    layout = workload.typical(size) if workload.typical else _within(row, size)
    return Trial(entry, workload, contexts[row.computed], dtype, *layout)


def _ops_of(kind: str) -> list[str]:
    """Lists the ops that cost about the same, and so get the same size for Metal."""
    kinds = {op: table.kind for table in KINDS.values() for op in table.metal}
    kinds |= {name: op.crossovers.kind for name, op in DEFINED.items()}
    return [op for op in native.ops() if kinds[op] == kind]


class Ladder(NamedTuple):
    kernels: str  # It is "cpu" or "metal", which also names the section of the tuning.
    names: Sequence[str]  # These entries of the tuning share the result.
    kind: str
    row: Crossover

    @property
    def rivals(self) -> tuple[str, ...]:
        return ("xla",) if self.kernels == "cpu" else ("cpu", "xla")

    def rungs(self) -> dict[int, Trial]:
        """Gives the trials from the smallest up, each under its size in the unit of the tuning."""
        scale = _workload_for(self.kind)[1].metal_scale if self.kernels == "metal" else 1
        # A row's shortest lines may be too long for the least sizes, which then share one trial.
        sizes = {trial(self.kind, self.row, size * scale): size for size in SIZES[self.kernels]}
        if self.kernels == "cpu":
            return {size: each for each, size in sizes.items()}
        return {self._size_for_metal(each): each for each in sizes}

    def _size_for_metal(self, each: Trial) -> int:
        """Gives the extension's own measure of the largest call that a trial makes."""
        with recording() as records:
            each.of_ours("metal")
        made = (x.custom_call() for x in records if x.custom_call and x.op in self.names)
        return max(native.metal_size(*call) for call in made)


def of_kinds(kinds: Collection[str]) -> list[Ladder]:
    """Lists a ladder for each CPU crossover of these kinds, and one for each kind on Metal."""
    rows = [(kind, row) for kind in kinds for row in KINDS[kind].cpu if row.versions.hold]
    ladders = [Ladder("cpu", [KINDS[kind].setting_name(row)], kind, row) for kind, row in rows]
    if why_unavailable("metal"):
        return ladders
    # Metal's size holds whatever made the operand, so it is timed where XLA could fuse that.
    any_call = crossovers.fused_or_not("", 0)
    return ladders + [Ladder("metal", ops, k, any_call) for k in kinds if (ops := _ops_of(k))]
