"""Measures the sizes from which the CPU kernels beat XLA, and Metal beats both, on this machine."""

import bisect
import functools
from collections.abc import Callable, Collection, Sequence
from functools import partial

import _jax_metal_ops as native
import jax

from jax_metal_ops._src.backends import why_unavailable
from jax_metal_ops._src.cases import Entry, Layout, Workload, workloads
from jax_metal_ops._src.dispatch import crossovers, recording, settings
from jax_metal_ops._src.dispatch.crossovers import KINDS, NEVER, Crossover
from jax_metal_ops._src.primitives import DEFINED

from .bench import clocks
from .bench.trials import Trial

Progress = Callable[[str], None]

_CPU_SIZES = [4**power for power in range(4, 11)]
_METAL_SIZES = [2**power for power in range(18, 25)]
_DTYPES = {crossovers.WIDE_FLOATS: "float32", crossovers.HALF_PRECISION: "bfloat16"}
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


def _trial(kind: str, row: Crossover, size: int) -> Trial:
    """Makes a trial that the row covers, in the context where a kernel loses the most fusion."""
    entry, workload = _workload_for(kind)
    is_backward = kind == workload.backward_kind
    stored = "alone" if workload.is_fill else "before"
    contexts = ("vjp", "grad between") if is_backward else (stored, "between")
    dtype = next((name for family, name in _DTYPES.items() if family in row.dtypes), "int32")
    layout = workload.typical(size) if workload.typical else _within(row, size)
    return Trial(entry, workload, contexts[row.computed], dtype, *layout)


def _is_fastest(trial: Trial, first: str, *others: str) -> bool:
    arguments = trial.arguments()
    runs = {name: partial(trial.of_ours(name).compile(), *arguments) for name in (first, *others)}
    seconds = clocks.in_pairs(runs, error=0.03, most_seconds=0.1)
    return all(seconds[first] < seconds[other] for other in others)


def _least(sizes: Sequence[int], wins: Callable[[int], bool]) -> int:
    """Finds the least size that wins, or NEVER. It assumes that all larger sizes win too."""
    return [*sizes, NEVER][bisect.bisect_left(sizes, True, key=wins)]


def _shown(size: int) -> str:
    return "never" if size == NEVER else f"from {size}"


def cpu_sizes(progress: Progress, kinds: Collection[str]) -> dict[str, int]:
    """For each crossover of these kinds, finds the size from which the CPU kernel beats XLA."""
    rows = [(kind, row) for kind in kinds for row in KINDS[kind].cpu if row.versions.hold]
    beats_xla = functools.cache(lambda trial: _is_fastest(trial, "cpu", "xla"))

    def least(kind: str, row: Crossover) -> int:
        return _least(_CPU_SIZES, lambda size: beats_xla(_trial(kind, row, size)))

    sizes = {}
    for number, (kind, row) in enumerate(rows, 1):
        name = KINDS[kind].setting_name(row)
        sizes[name] = least(kind, row)
        progress(f"[CPU {number}/{len(rows)}] {name} beats XLA {_shown(sizes[name])}")
    return sizes


def _ops_of(kind: str) -> list[str]:
    """Lists the ops that cost about the same, and so get the same size for Metal."""
    kinds = {op: table.kind for table in KINDS.values() for op in table.metal}
    kinds |= {name: op.crossovers.kind for name, op in DEFINED.items()}
    return [op for op in native.ops() if kinds[op] == kind]


def _metal_size(kind: str) -> int:
    """Metal's size holds whatever made the operand, so it is timed where XLA could fuse that."""
    _, workload = _workload_for(kind)

    def trial(size: int) -> Trial:
        return _trial(kind, crossovers.fused_or_not("", 0), size * workload.metal_scale)

    wins = functools.cache(lambda size: _is_fastest(trial(size), "metal", "cpu", "xla"))
    # Most kinds never win, which the largest size shows at once.
    if not wins(_METAL_SIZES[-1]):
        return NEVER
    least = trial(_least(_METAL_SIZES, wins))
    # The setting is in the extension's own measure of a call, so we need the calls that were made.
    with recording() as records:
        least.of_ours("metal")
    made = (x.custom_call() for x in records if x.custom_call and x.op in _ops_of(kind))
    return max(native.metal_size(*call) for call in made)


def metal_sizes(progress: Progress, kinds: Collection[str]) -> dict[str, int]:
    """For each kind, finds the size from which Metal beats both the CPU kernel and XLA."""
    timed = list(filter(_ops_of, kinds))
    sizes = {}
    for number, kind in enumerate(timed, 1):
        sizes[kind] = _metal_size(kind)
        progress(f"[Metal {number}/{len(timed)}] {kind} beats the CPU {_shown(sizes[kind])}")
    return sizes


def _export(setting: str, sizes: dict[str, int]) -> str:
    return f"export {setting}=" + ",".join(f"{name}={size}" for name, size in sizes.items())


def metal_setting(sizes: dict[str, int]) -> str:
    """Turns a size for each kind into the shell's line that sets it for each op."""
    each = {op: size for kind, size in sizes.items() for op in _ops_of(kind)}
    return _export(settings.METAL_SETTING, each)


def run(progress: Progress, kinds: Collection[str]) -> str:
    """Measures these kinds, and gives the shell commands that put the results into effect."""
    with jax.default_device(jax.devices("cpu")[0]):
        lines = [_export(settings.CPU_SETTING, cpu_sizes(progress, kinds))]
        if reason := why_unavailable("metal"):
            progress(f"Metal is not available: {reason}")
        else:
            lines.append(metal_setting(metal_sizes(progress, kinds)))
    return "\n".join(lines)
