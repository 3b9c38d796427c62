"""The suite's own machinery: which cases the quick tier takes, and on which backends."""

import collections
import itertools

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import jax_metal_ops as jmo
from tests import backends, selection
from tests.backends import CPU, XLA, Backend
from tests.fresh_process import script


def product(**parameters):
    rows = itertools.product(*parameters.values())
    return [frozenset(zip(parameters, row, strict=True)) for row in rows]


def values_on(backend, cases):
    return set().union(*(case for case in cases if ("backend", backend) in case))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers())
def test_a_product_is_covered_by_as_many_cases_as_its_longest_parameter(sizes, seed):
    cases = product(**{f"p{i}": range(size) for i, size in enumerate(sizes)})
    chosen = selection.cover(cases, seed)
    assert set().union(*chosen) == set().union(*cases)
    assert len(chosen) == max(sizes)


def test_each_backend_takes_its_share(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    metal = Backend("metal")
    cases = product(backend=[XLA, metal, CPU], layout=range(12), dtype="abc")
    chosen = selection.quick_cases(cases, 0)
    assert collections.Counter(dict(case)["backend"] for case in chosen) == {
        CPU: 12,
        XLA: 3,
        metal: 12,
    }
    assert values_on(CPU, chosen) == values_on(CPU, cases)
    assert values_on(metal, chosen) == values_on(metal, cases)


def test_a_secondary_backend_takes_what_no_other_can():
    cases = product(backend=[XLA], length=range(9))
    assert selection.quick_cases(cases, 0) == set(cases)


def test_pytest_collects_every_row_and_every_value_of_a_fixture():
    """That test has a table of three rows, two implementations, and two kinds of mesh."""
    test = "tests/ops/top_k/test_transformations.py::test_a_split_axis_exchanges_only_candidates"
    output = script("import pytest; pytest.main()", "--collect-only", "-q", test).stdout
    assert "3/12 tests collected" in output
    for value in ("spec0", "spec1", "spec2", "None", "xla", "Auto", "Explicit"):
        assert value in output


def test_cuda_is_tested_even_if_its_kernels_are_unavailable(monkeypatch):
    monkeypatch.setattr(jmo, "implementations", lambda: ("cpu", "xla"))
    monkeypatch.setattr(jax, "devices", lambda platform: [f"a {platform} device"])
    assert Backend("cuda") in backends.on_this_machine()


def test_kernels_are_forced_only_while_a_test_asks_for_them(on_the_cpu):
    x = np.ones(3, np.float32)
    for _ in range(2):
        with XLA.expecting_kernels():
            assert jmo.sum(x) == 3
        with backends.kernels_at_any_size(), CPU.expecting_kernels():
            assert jmo.sum(x) == 3
