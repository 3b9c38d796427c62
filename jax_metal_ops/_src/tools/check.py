"""Compares every available implementation with the oracle, and prints a report."""

import sys
from collections.abc import Sequence
from typing import Any

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src.backends import PLATFORMS, implementations
from jax_metal_ops._src.core.cases import FLOATS, Case, Comparison
from jax_metal_ops._src.core.op import DEFINED, Op
from jax_metal_ops._src.dtypes import is_float
from jax_metal_ops._src.tools import catalog, machine


def cases() -> list[tuple[Op, Case]]:
    return [(op, case) for op in DEFINED for case in op.checks]


@np.errstate(all="ignore")
def mismatches(actual: Any, expected: Any, *, ulps: float = 64, scale: float = 0) -> np.ndarray:
    """Where a result is wrong. Halves may be off by one eps, wider floats by `ulps`.

    `scale` is the size of the terms, where a result comes from their cancelling.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    rounded = expected.astype(actual.dtype)
    if not is_float(actual.dtype):
        return actual != rounded
    info = jnp.finfo(actual.dtype)
    # In f64 the oracle's own rounding shows.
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


def _comparisons(op: Op, case: Case, name: str) -> Sequence[Comparison]:
    if op.compare:
        return op.compare(catalog.ours(name), case)
    rng = np.random.default_rng(0)
    x, g = (3 * rng.standard_normal((2, *case.shape))).astype(jnp.dtype(case.dtype))
    where = rng.random(case.shape[-1]) < 0.8 if case.masked else None
    if case.dtype in FLOATS:
        x.flat[[1, x.size - 1]] = np.nan, -np.inf
    answers = op.answers(catalog.ours(name), x, g, {"axis": case.axis, "where": where})
    actual, expected, *scale = map(np.asarray, answers)
    expected = expected.astype(np.float64) if is_float(actual.dtype) else expected
    return [Comparison(actual, expected, float(*scale))]


def _fault(op: Op, case: Case, name: str) -> str | None:
    before = native.counts()
    try:
        comparisons = _comparisons(op, case, name)
    except Exception as error:  # whatever it is belongs in the report
        return f"{type(error).__name__}: {error}"
    if name != "xla" and name not in launches_since(before):
        return "no kernel ran"
    for actual, expected, scale, ulps, result in comparisons:
        wrong = mismatches(actual, expected, scale=scale, ulps=ulps)
        if wrong.any():
            first = tuple(map(int, np.argwhere(wrong)[0]))
            count = f"{wrong.sum()} of {wrong.size} wrong" + (result and f" in the {result}")
            return f"{count}; at {first}, {actual[first]} for {expected[first]}"
    return None


def _describe(op: Op, case: Case) -> str:
    rest = case.setting or f"axes={case.axis}, masked={case.masked}"
    return f"Case(op={op.name!r}, dtype={case.dtype!r}, shape={case.shape}, {rest})"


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
    for name in [only] if only else implementations():
        before, faults, todo = native.counts(), [], cases()
        device = jax.devices(PLATFORMS[name])[0] if name in PLATFORMS else None
        for done, (op, case) in enumerate(todo):
            if sys.stderr.isatty():
                print(f"{name}: {done}/{len(todo)}", end="\r", file=sys.stderr)
            with jax.default_device(device):
                if fault := _fault(op, case, name):
                    faults.append(f"  {_describe(op, case)}: {fault}")
        strategies = launches_since(before).get(name)
        reached = f" ({', '.join(strategies)})" if strategies else ""
        summary = f"\n{name}: {len(todo) - len(faults)} of {len(todo)} cases right{reached}"
        print(summary, *faults, sep="\n", flush=True)
        passed &= not faults
    return passed
