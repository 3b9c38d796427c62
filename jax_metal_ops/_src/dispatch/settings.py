"""Reads the two environment variables that override the sizes from which kernels are used.

Each takes effect when the first call needs it, and later changes to it are ignored.
"""

import contextlib
import functools
import os
from collections.abc import Mapping

import _jax_metal_ops as native

from .crossovers import KINDS, NEVER

CPU_SETTING = "JAX_METAL_OPS_CPU_MIN_SIZE"
METAL_SETTING = "JAX_METAL_OPS_METAL_MIN_BYTES"


def parse(variable: str, defaults: Mapping[str, int]) -> dict[str, int]:
    """Gives the sizes in `defaults`, with those that the environment variable sets replaced.

    The variable holds a comma-separated list. A number alone sets every size. `name=number` sets
    the size of that name. A kind's name, such as `softmax`, stands for all of its rows, such as
    `softmax.rows`.
    """
    sizes = dict(defaults)
    for entry in filter(None, os.environ.get(variable, "").split(",")):
        name, _, size = entry.rpartition("=")
        named = [key for key in sizes if name in ("", key, key.partition(".")[0])]
        if not named or not (size.isascii() and size.isdigit()):
            raise ValueError(
                f"{variable} takes a number, or name=number, not {entry!r}. "
                f"The names are {', '.join(sorted(sizes))}"
            )
        sizes |= dict.fromkeys(named, min(int(size), NEVER))
    return sizes


@functools.cache
def cpu_sizes() -> dict[str, int]:
    """For each crossover, the size from which the CPU kernel is used in place of XLA."""
    rows = ((table, row) for table in KINDS.values() for row in table.cpu)
    return parse(CPU_SETTING, {table.setting_name(row): row.least for table, row in rows})


@functools.cache
def metal_sizes() -> dict[str, int]:
    """For each op, the size from which Metal is used in place of the CPU."""
    defaults = dict.fromkeys(native.ops(), NEVER)
    for table in KINDS.values():
        defaults.update(table.metal)
    sizes = parse(METAL_SETTING, defaults)
    for op, size in sizes.items():
        native.set_metal_size(op, size if size < NEVER else 2**64 - 1)
    return sizes


def give_metal_sizes_to_handlers() -> None:
    """Tells the handlers the sizes for Metal at import, without fixing them for later calls.

    A program that was exported before 0.3.0 leaves the choice of Metal to the handlers, and may run
    before any call is lowered. If the setting is malformed, the first lowered call reports that.
    """
    with contextlib.suppress(ValueError):
        metal_sizes.__wrapped__()
