"""The `check` command, which compares every available implementation with the oracles."""

import sys

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jax_metal_ops._src.backends import PLATFORMS, implementations
from jax_metal_ops._src.cases import ENTRIES, Case, Check, Entry
from jax_metal_ops._src.dtypes import is_float

from . import machine


def cases() -> list[tuple[Entry, Check, Case]]:
    checks = [(entry, check) for entry in ENTRIES.values() for check in entry.checks]
    return [(entry, check, case) for entry, check in checks for case in check.cases]


@np.errstate(all="ignore")
def mismatches(
    actual: ArrayLike, expected: ArrayLike, *, ulps: float = 64, scale: float = 0
) -> np.ndarray:
    """Returns a mask of the entries that are wrong.

    Integers must be exact. A float may be off by `ulps` units in the last place of an f32, and in
    half precision by one eps of its own dtype as well. If a result comes from terms that cancel,
    pass their size as `scale`, and the error is measured against that too.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    rounded = expected.astype(actual.dtype)
    if not is_float(actual.dtype):
        return actual != rounded
    info = jnp.finfo(actual.dtype)
    # An f64 result has a unit of 16 eps, because the oracle's own rounding shows there.
    arithmetic = ulps * float(16 * info.eps if info.bits == 64 else np.finfo(np.float32).eps)
    rounding = float(info.eps) if info.bits < 32 else 0
    # Subnormals may count as zero, except in f16.
    floor = float(info.smallest_subnormal if actual.dtype == np.float16 else info.tiny)
    return ~np.isclose(
        actual.astype(np.float64),
        np.where(np.isinf(rounded), rounded.astype(np.float64), expected),
        rtol=arithmetic + rounding,
        atol=floor + arithmetic * scale,
        equal_nan=True,
    )


def _fault(entry: Entry, check: Check, case: Case, name: str) -> str | None:
    """Runs a case with the named implementation, and says what went wrong if anything did."""
    before = native.counts()
    try:
        comparisons = jax.block_until_ready(check.compare(entry.ours(name), entry.oracle, case))
    except Exception as error:  # Any failure belongs in the report.
        return f"{type(error).__name__}: {error}"
    if name != "xla" and name not in launches_since(before):
        return "no kernel ran"
    for actual, expected, scale, ulps, result in comparisons:
        actual, expected = np.asarray(actual), np.asarray(expected)
        wrong = mismatches(actual, expected, scale=scale, ulps=ulps)
        if wrong.any():
            first = tuple(map(int, np.argwhere(wrong)[0]))
            count = f"{wrong.sum()} of {wrong.size} wrong" + (result and f" in the {result}")
            return f"{count}; at {first}, {actual[first]} for {expected[first]}"
    return None


def _describe(check: Check, case: Case) -> str:
    rest = str(case.setting) or f"axes={case.axis}, masked={case.masked}"
    return f"Case(op={check.name!r}, dtype={case.dtype!r}, shape={case.shape}, {rest})"


def launches_since(before: dict[str, int]) -> dict[str, list[str]]:
    """Lists each implementation's strategies that have run since `native.counts()` was `before`."""
    ran: dict[str, list[str]] = {}
    for key, count in native.counts().items():
        name, event = key.split("/")
        if event != "compile" and count != before.get(key):
            ran.setdefault(name, []).append(event)
    return ran


def run(only: str | None = None) -> bool:
    """Prints a report, and returns whether every case was right."""
    print(machine.report())
    passed = True
    for name in [only] if only else implementations():
        before, faults, todo = native.counts(), [], cases()
        device = jax.devices(PLATFORMS[name])[0] if name in PLATFORMS else None
        for done, (entry, check, case) in enumerate(todo):
            if sys.stderr.isatty():
                print(f"{name}: {done}/{len(todo)}", end="\r", file=sys.stderr)
            with jax.default_device(device):
                if fault := _fault(entry, check, case, name):
                    faults.append(f"  {_describe(check, case)}: {fault}")
        strategies = launches_since(before).get(name)
        reached = f" ({', '.join(strategies)})" if strategies else ""
        summary = f"\n{name}: {len(todo) - len(faults)} of {len(todo)} cases right{reached}"
        print(summary, *faults, sep="\n", flush=True)
        passed &= not faults
    return passed
