"""Decides whether a call that names no implementation takes a kernel."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_metal_ops._src.core.crossovers import HALVES, INTEGERS, NEVER, WIDER_FLOATS, WINS, Win
from jax_metal_ops._src.dtypes import is_float

SETTING = "JAX_METAL_OPS_CPU_MIN_SIZE"

Table = Mapping[str, Sequence[Win]]


class Work(NamedTuple):
    """What the choice rests on."""

    kind: str  # of kernel: a key of the table
    dtype: np.dtype
    size: int
    length: int = 1  # of a line
    width: int = 1  # how many lines lie side by side
    unit: str = "elements"
    is_reread: bool = False  # a derivative takes the same steps over the operand
    selected: int = 1  # entries that it gives of each line

    @property
    def lines(self) -> int:
        return self.size // max(self.length, 1)


class Verdict(NamedTuple):
    takes_kernel: bool
    reason: str


def along(kind: str, dtype: np.dtype, shape: Sequence[int], axes: Sequence[int]) -> Work:
    inner = shape[max(axes, default=len(shape)) + 1 :]
    length = math.prod(shape[axis] for axis in axes)
    return Work(kind, dtype, math.prod(shape), length, math.prod(inner))


def _covers(win: Win, work: Work) -> bool:
    floats = HALVES if work.dtype.itemsize < 4 else WIDER_FLOATS
    return (
        min(work.length, NEVER - 1) in win.lengths
        and min(work.width, NEVER - 1) in win.widths
        and min(work.lines, NEVER - 1) in win.lines
        and work.selected in win.selected
        and (floats if is_float(work.dtype) else INTEGERS) in win.dtypes
        and (win.reread or not work.is_reread)
        and win.versions.hold
    )


def decide(table: Table, work: Work, is_computed: bool) -> Verdict:
    """`is_computed` says that XLA could fuse the op with what makes its operand, or with what reads
    a fill, and then never write that array."""
    wins = [win for win in table[work.kind] if _covers(win, work)]
    least = min((win.least for win in wins if win.computed or not is_computed), default=NEVER)
    if work.size >= least:
        return Verdict(True, f"the kernel wins from {least} {work.unit}, and this has {work.size}")
    if least < NEVER:
        return Verdict(False, f"XLA wins below {least} {work.unit}, and this has {work.size}")
    if any(work.size >= win.least for win in wins):
        return Verdict(False, "the kernel would need an array in memory that XLA can fuse away")
    return Verdict(False, "the kernel gains less here than it could cost in lost fusion")


def with_sizes(table: Table, setting: str) -> Table:
    """The setting is a comma-separated list of `size`, `kind=size` and `kind.name=size`."""
    sizes = {(kind, win.name): win.least for kind, wins in table.items() for win in wins}
    for entry in filter(None, setting.split(",")):
        name, _, size = entry.rpartition("=")
        named = [key for key in sizes if name in ("", key[0], ".".join(key))]
        if not named or not (size.isascii() and size.isdigit()):
            known = ", ".join(".".join(key) for key in sizes)
            raise ValueError(
                f"{SETTING} takes a number, or name=number, not {entry!r}. The names are {known}"
            )
        sizes |= dict.fromkeys(named, int(size))
    return {
        kind: [win._replace(least=sizes[kind, win.name]) for win in wins]
        for kind, wins in table.items()
    }


@functools.cache
def table_for(platform: str) -> Table:
    return with_sizes(WINS[platform], os.environ.get(SETTING, "") if platform == "cpu" else "")
