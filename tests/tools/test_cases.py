"""Every public function has an entry in `_src/cases`, and the tools and tests follow that list."""

import dataclasses

import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src import cases
from jax_metal_ops._src.tools import check
from jax_metal_ops._src.tools.bench import rows
from tests.calls import CALLS
from tests.fresh_process import script
from tests.pairs import PAIRS


def test_every_public_function_has_an_entry():
    public = {*jmo.__all__, *(f"random.{name}" for name in jmo.random.__all__)}
    assert cases.ENTRIES.keys() == public - {
        "PairwiseArray",
        "explain",
        "export_checks",
        "implementations",
        "random",
    }


@pytest.mark.parametrize("table", [CALLS, PAIRS], ids=["calls", "pairs"])
def test_the_tests_tables_have_every_entry(table):
    """A row's name starts with its function's. tests/default checks its own table of programs."""
    # flax_attention is only another way to call dot_product_attention.
    expected = {name.removeprefix("random.") for name in cases.ENTRIES} - {"flax_attention"}
    assert {name.split()[0] for name in table} == expected


def test_importing_the_package_loads_no_case():
    code = "import sys, jax_metal_ops; print(*(m for m in sys.modules if 'jax_metal_ops' in m))"
    loaded = script(code).stdout.split()
    assert "jax_metal_ops" in loaded and cases.__name__ not in loaded


def test_the_tools_cover_a_new_entry(monkeypatch, capsys):
    case, total = cases.Case("float32", (4, 8), 1), cases.ENTRIES["sum"]
    entry = dataclasses.replace(
        total,
        checks=[total.checks[0]._replace(cases=[case])],
        benchmarks=[total.benchmarks[0]._replace(name="total", cpu=[case])],
        workloads=[total.workloads[0]._replace(name="total")],
    )
    monkeypatch.setitem(cases.ENTRIES, "total", entry)
    assert str(rows.every_row(on_gpu=False)[-1]) == "total float32 4x8 axis=1"
    assert (entry, *entry.workloads) in cases.workloads()
    last = check.cases()[-1:]
    assert last == [(entry, *entry.checks, case)]
    monkeypatch.setattr(check, "cases", lambda: last)
    assert check.run("cpu") and "1 of 1" in capsys.readouterr().out
