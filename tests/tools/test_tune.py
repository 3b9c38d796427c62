"""`tune` finds the crossovers, and the setting that it prints puts them into effect."""

import math

import pytest

from jax_metal_ops._src.dispatch import recording, settings
from jax_metal_ops._src.dispatch.crossovers import KINDS, NEVER
from jax_metal_ops._src.tools import tune
from tests.backends import Backend
from tests.fresh_process import command, script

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
@pytest.mark.parametrize("kind", [kind for kind, rows in KINDS.items() if rows.cpu])
def test_each_trial_lies_within_the_crossover_that_it_measures(monkeypatch, kind):
    others = {name: NEVER * name.startswith(f"{kind}.") for name in settings.cpu_sizes()}
    for row in (row for row in KINDS[kind].cpu if row.versions.hold):
        monkeypatch.setattr(settings, "cpu_sizes", (others | {f"{kind}.{row.name}": 7}).copy)
        with Backend("cpu").selected(), recording() as records:
            tune._trial(kind, row, 2**16).of_ours(None)
        assert any("the kernel wins from 7 " in record.reason for record in records), row


def test_a_size_for_metal_serves_the_ops_that_cost_alike():
    setting = tune.metal_setting({"sum": 8, "var": NEVER}).split("=", 1)[1]
    assert sorted(setting.split(",")) == ["mean=8", "sum=8", f"var={NEVER}"]


def test_the_command_prints_a_setting_that_the_default_follows():
    result = command("tune", "--only", "logsumexp")
    assert "[CPU 1/1] logsumexp.any beats XLA" in result.stderr
    name, value = result.stdout.splitlines()[0].removeprefix("export ").split("=", 1)
    assert value in [f"logsumexp.any={size}" for size in (*tune._CPU_SIZES, NEVER)]
    environment = {name: "logsumexp.any=16", "JAX_PLATFORMS": "cpu"}
    assert script(PROBE, **environment).stdout.split() == ["xla", "cpu"]
