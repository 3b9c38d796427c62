"""The cases of every public function, which `check`, `bench`, `tune` and the tests all share.

`ENTRIES` has one `Entry` for each function. To cover a new function:

1. Write its oracle in `oracles.py`, in NumPy and float64.
2. Add an `Entry` to its family's module. Give the function's name, JAX's own function, and the
   oracle. The tests fail until every public function has an entry.
3. Add a `Check` if it brings a new kernel, so that `check` compares that kernel with the oracle.
4. Add a `Workload`, so that the sweep times the function inside ordinary expressions. If the
   function has a new kind of crossover, name it as the workload's `kind`, so that `tune` finds it.
5. Add a `Benchmark` if the function deserves rows in the table that `bench` prints.

`top_k.py` is a short example with all of these. A new reduction needs only a line in `reduce.py`.
The tests will then ask for a call of the new function in each of their own tables, which hold the
argument forms and the references that only they need: `tests/calls.py`, `tests/pairs.py` and
`tests/default/programs.py`.

The cases reach the ops only through the public API, and `import jax_metal_ops` does not load them.
"""

from . import fill, loss, pairwise, reduce, sample, softmax, top_k
from .attention import cases as attention
from .calls import Calls, Function, is_installed, jitted
from .entry import Benchmark, Check, Entry, Workload
from .inputs import Case, Layout

_FAMILIES = softmax, reduce, top_k, fill, loss, sample, attention, pairwise
ENTRIES: dict[str, Entry] = {entry.name: entry for module in _FAMILIES for entry in module.ENTRIES}


def workloads() -> list[tuple[Entry, Workload]]:
    """Lists the workloads by name, so that moving an entry does not change what a seed draws."""
    pairs = [(entry, workload) for entry in ENTRIES.values() for workload in entry.workloads]
    return sorted(pairs, key=lambda pair: pair[1].name)
