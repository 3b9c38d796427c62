"""Finds where Metal, the CPU kernels and XLA cross on this machine."""

import bisect
import functools
from collections.abc import Callable, Collection, Sequence
from functools import partial

import _jax_metal_ops as native
import jax

from jax_metal_ops._src.backends import why_unavailable
from jax_metal_ops._src.cases import Entry, Workload, workloads
from jax_metal_ops._src.cases.inputs import Layout
from jax_metal_ops._src.core import choice
from jax_metal_ops._src.core.crossovers import HALVES, INTEGERS, NEVER, WIDER_FLOATS, WINS, Win
from jax_metal_ops._src.core.op import DEFINED
from jax_metal_ops._src.tools import calls
from jax_metal_ops._src.tools.bench import clocks
from jax_metal_ops._src.tools.bench.trials import Trial

METAL_SETTING = "JAX_METAL_OPS_METAL_MIN_BYTES"
Progress = Callable[[str], None]

_CPU_SIZES = [4**power for power in range(4, 11)]
_METAL_SIZES = [2**power for power in range(18, 25)]
_DTYPES = {WIDER_FLOATS: "float32", HALVES: "bfloat16", INTEGERS: "int32"}
_TYPICAL_SIDE = 256


def _workload_for(kind: str) -> tuple[Entry, Workload]:
    """Finds the call that measures a kind of crossover, by itself or by its gradient."""
    return next((e, each) for e, each in workloads() if kind in (each.kind, each.backward_kind))


def _side(allowed: Sequence[int], most: int) -> int:
    return allowed[max(0, bisect.bisect(allowed, min(_TYPICAL_SIDE, most)) - 1)]


def _within(win: Win, size: int) -> Layout:
    length = _side(win.lengths, size // win.widths[0])
    if win.widths[0] == 1:
        return (max(1, size // length), length), 1
    width = _side(win.widths, size // length)
    return (max(1, size // (length * width)), length, width), 1


def _trial(kind: str, win: Win, size: int) -> Trial:
    """A case of that win, with the most fusion to lose."""
    entry, workload = _workload_for(kind)
    is_backward = kind == workload.backward_kind
    stored = "alone" if workload.is_fill else "before"
    contexts = ("vjp", "grad between") if is_backward else (stored, "between")
    dtype = next(name for family, name in _DTYPES.items() if family in win.dtypes)
    layout = workload.typical(size) if workload.typical else _within(win, size)
    return Trial(entry, workload, contexts[win.computed], dtype, *layout)


def _is_fastest(trial: Trial, first: str, *others: str) -> bool:
    arguments = trial.arguments()
    ways = {name: partial(trial.of_ours(name).compile(), *arguments) for name in (first, *others)}
    seconds = clocks.in_pairs(ways, error=0.03, most_seconds=0.1)
    return all(seconds[first] < seconds[other] for other in others)


def _least(sizes: Sequence[int], wins: Callable[[int], bool]) -> int | None:
    """By bisection, so it takes a kernel that wins at one size to win at those above."""
    index = bisect.bisect_left(sizes, True, key=wins)
    return sizes[index] if index < len(sizes) else None


def _shown(size: int) -> str:
    return "never" if size == NEVER else f"from {size}"


def cpu_sizes(progress: Progress, kinds: Collection[str]) -> dict[str, int]:
    """For each of the table's wins, the size from which the CPU kernel beats XLA."""
    wins = [(kind, win) for kind in kinds for win in WINS["cpu"][kind] if win.versions.hold]
    beats_xla = functools.cache(lambda trial: _is_fastest(trial, "cpu", "xla"))

    def least(kind: str, win: Win) -> int:
        return _least(_CPU_SIZES, lambda size: beats_xla(_trial(kind, win, size))) or NEVER

    sizes = {}
    for number, (kind, win) in enumerate(wins, 1):
        name = f"{kind}.{win.name}"
        sizes[name] = least(kind, win)
        progress(f"[CPU {number}/{len(wins)}] {name} beats XLA {_shown(sizes[name])}")
    return sizes


def _metal_size(kind: str) -> int:
    """As the handler counts it. Its choice holds whatever made the operand."""
    _, workload = _workload_for(kind)
    ops = {op.name for op in DEFINED if op.costs_like == kind}

    def trial(size: int) -> Trial:
        return _trial(kind, Win("", 0, computed=True), size * workload.metal_scale)

    @functools.cache
    def wins(size: int) -> bool:
        return _is_fastest(trial(size), "metal", "cpu", "xla")

    # Most never win, which the largest size shows at once.
    size = _least(_METAL_SIZES, wins) if wins(_METAL_SIZES[-1]) else None
    if size is None:
        return NEVER
    made = calls.of(trial(size).of_ours("metal"))
    return max(native.metal_size(*call) for call in made if call and call.attributes["op"] in ops)


def metal_sizes(progress: Progress, kinds: Collection[str]) -> dict[str, int]:
    """For each kind of kernel, the size from which Metal beats both the CPU kernel and XLA."""
    timed = [kind for kind in kinds if any(op.costs_like == kind for op in DEFINED)]
    sizes = {}
    for number, kind in enumerate(timed, 1):
        sizes[kind] = _metal_size(kind)
        progress(f"[Metal {number}/{len(timed)}] {kind} beats the CPU {_shown(sizes[kind])}")
    return sizes


def _export(setting: str, sizes: dict[str, int]) -> str:
    return f"export {setting}=" + ",".join(f"{name}={size}" for name, size in sizes.items())


def metal_setting(sizes: dict[str, int]) -> str:
    """Each size is for all the ops that cost about the same."""
    each = {op.name: sizes[op.costs_like] for op in DEFINED if op.costs_like in sizes}
    return _export(METAL_SETTING, each)


def run(progress: Progress, kinds: Collection[str]) -> str:
    """Gives the lines for a shell that put what it finds in force."""
    with jax.default_device(jax.devices("cpu")[0]):
        lines = [_export(choice.SETTING, cpu_sizes(progress, kinds))]
        if reason := why_unavailable("metal"):
            progress(f"Metal is not available: {reason}")
        else:
            lines.append(metal_setting(metal_sizes(progress, kinds)))
    return "\n".join(lines)
