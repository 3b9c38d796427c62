"""Compares every available implementation with the oracle, and prints a report."""

import sys

import _jax_metal_ops as native
import jax
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops._src import reference
from jax_metal_ops._src.core.implementations import PLATFORMS
from jax_metal_ops._src.tools import machine
from jax_metal_ops._src.tools.check_cases import Case, answers, cases


def _fault(case: Case, name: str) -> str | None:
    before = native.counts()
    try:
        actual, expected = answers(case, name)
    except Exception as error:  # whatever it is belongs in the report
        return f"{type(error).__name__}: {error}"
    if name != "xla" and name not in launches_since(before):
        return "no kernel ran"
    # Where terms cancel, the error follows their size and not the result's.
    scale = {"sum": 3 * np.sqrt(np.prod(case.shape) / actual.size), "softmax_tangent": 1}
    wrong = reference.mismatches(actual, expected, scale=scale.get(case.op, 0))
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return f"{wrong.sum()} of {wrong.size} wrong; at {first}, {actual[first]} for {expected[first]}"


def launches_since(before: dict[str, int]) -> dict[str, list[str]]:
    """The strategies that have run since `native.counts()` gave `before`, by implementation."""
    ran: dict[str, list[str]] = {}
    for key, count in native.counts().items():
        name, event = key.split("/")
        if event != "compile" and count != before.get(key):
            ran.setdefault(name, []).append(event)
    return ran


def run(only: str | None = None) -> bool:
    print(machine.report())
    passed = True
    for name in [only] if only else jmo.implementations():
        before, faults, todo = native.counts(), [], list(cases())
        device = jax.devices(PLATFORMS[name])[0] if name in PLATFORMS else None
        for done, case in enumerate(todo):
            if sys.stderr.isatty():
                print(f"{name}: {done}/{len(todo)}", end="\r", file=sys.stderr)
            with jax.default_device(device):
                if fault := _fault(case, name):
                    faults.append(f"  {case}: {fault}")
        strategies = launches_since(before).get(name)
        reached = f" ({', '.join(strategies)})" if strategies else ""
        summary = f"\n{name}: {len(todo) - len(faults)} of {len(todo)} cases right{reached}"
        print(summary, *faults, sep="\n", flush=True)
        passed &= not faults
    return passed
