"""tune finds crossovers, and what it prints puts them in force."""

import math

import pytest

from jax_metal_ops._src.core import choice, journal
from jax_metal_ops._src.core.crossovers import NEVER, WINS, Win
from jax_metal_ops._src.core.op import DEFINED
from jax_metal_ops._src.tools import tune
from tests.backends import Backend
from tests.commands import command, python

PROBE = """
import jax, jax_metal_ops as jmo
for rows in 3, 4:
    print(jmo.explain("logsumexp", jax.ShapeDtypeStruct((rows, 4), "float32"), 1).implementation)
"""


def test_it_finds_the_size_from_which_a_kernel_wins(monkeypatch):
    least = {"logsumexp": 5000, "normal": NEVER, "uniform": 0}
    monkeypatch.setattr(
        tune, "_is_fastest", lambda trial, *_: math.prod(trial.shape) >= least[trial.workload.name]
    )
    shown = []
    sizes = tune.cpu_sizes(shown.append, least)
    assert sizes == {"logsumexp.any": 16384, "normal.any": NEVER, "uniform.any": 256}
    assert shown[1] == "[CPU 2/3] normal.any beats XLA never"


@pytest.mark.real_xla
@pytest.mark.parametrize("kind", [kind for kind, wins in WINS["cpu"].items() if wins])
def test_each_case_lies_within_the_win_that_it_measures(monkeypatch, kind):
    for win in (win for win in WINS["cpu"][kind] if win.versions.hold):
        table = {each: [Win("any", 0, computed=True)] for each in WINS["cpu"]}
        monkeypatch.setattr(
            choice, "table_for", {"cpu": table | {kind: [win._replace(least=7)]}}.get
        )
        with Backend("cpu").selected(), journal.kept() as entries:
            tune._trial(kind, win, 2**16).of_ours(None)
        assert any(entry.reason.startswith("the kernel wins from 7 ") for entry in entries), win


def test_a_size_for_metal_serves_the_ops_that_cost_alike():
    setting = tune.metal_setting({"sum": 8, "var": NEVER}).split("=", 1)[1]
    assert sorted(setting.split(",")) == ["mean=8", "sum=8", f"var={NEVER}"]
    assert {op.costs_like for op in DEFINED} - {""} <= WINS["cpu"].keys()


def test_the_command_prints_a_setting_that_the_default_follows():
    result = command("tune", "--only", "logsumexp")
    assert "[CPU 1/1] logsumexp.any beats XLA" in result.stderr
    name, value = result.stdout.splitlines()[0].removeprefix("export ").split("=", 1)
    [win] = choice.with_sizes(WINS["cpu"], value)["logsumexp"]
    assert win.least in (*tune._CPU_SIZES, NEVER)
    environment = {name: "logsumexp.any=16", "JAX_PLATFORMS": "cpu"}
    assert python("-c", PROBE, **environment).stdout.split() == ["xla", "cpu"]
