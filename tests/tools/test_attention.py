"""`check` and `bench` cover attention."""

from functools import partial

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.cases import ENTRIES
from jax_metal_ops._src.cases.attention import benchmarks, oracle
from jax_metal_ops._src.tools import check
from jax_metal_ops._src.tools.bench import report
from jax_metal_ops._src.tools.bench.rows import Row

ATTENTION = ENTRIES["dot_product_attention"]
FORWARD, BACKWARD = ATTENTION.checks


def test_check_reaches_every_strategy(backend):
    if backend.name == "xla" or backend.instruction_set not in (None, native.instruction_sets()[0]):
        pytest.skip("this backend has no strategies, or shares them with one that is tested")
    before = native.counts()
    for each in ATTENTION.checks:
        assert {check._fault(ATTENTION, each, case, backend.name) for case in each.cases} == {None}
    expected = {"attention", "split_attention", "attention_gradient"}
    expected |= {"decoding"} if backend.name == "cpu" else set()
    assert set(check.launches_since(before)[backend.name]) >= expected


@pytest.mark.parametrize("op, result", [(FORWARD, "output"), (BACKWARD, "query's gradient")])
def test_check_sees_a_small_error_in_bfloat16(on_the_cpu, monkeypatch, op, result):
    slightly_wrong = partial(jmo.dot_product_attention, scale=0.135)
    monkeypatch.setattr(jmo, "dot_product_attention", slightly_wrong)
    [case] = (case for case in BACKWARD.cases if case.masked)
    assert f"wrong in the {result}" in check._fault(ATTENTION, op, case, "cpu")


@pytest.mark.usefixtures("kernels_by_default")
@pytest.mark.parametrize(
    "setting", [dict(bias="shared", causal=True, backward=True), dict(filled=3)], ids=str
)
def test_bench_times_what_its_row_says(on_the_cpu, setting):
    case = benchmarks._timed("float32", (2, 5, 4, 8), key_heads=2, keys=7, **setting)
    options = dict(is_causal=case.setting.causal, key_value_seq_lengths=case.setting.filled)
    contenders = Row(ATTENTION, ATTENTION.benchmarks[0], case).contenders(
        ["ours", "default", "jax"]
    )
    assert len(contenders) == 3
    for [call] in contenders.values():
        arrays, cotangent, _ = call.args
        expected = [oracle.attention(*arrays, **options)]
        if case.setting.backward:
            expected += oracle.gradients(cotangent, *arrays, **options)[:4]
        for actual, right in zip(jax.tree.leaves(call()), expected, strict=True):
            np.testing.assert_allclose(actual, right, atol=1e-5)


@pytest.mark.usefixtures("kernels_by_default")
def test_bench_goes_on_where_cudnn_refuses(on_the_cpu):
    bandwidth = {"copy": 1e9, "read": 1e9}
    row = Row(
        ATTENTION, ATTENTION.benchmarks[0], benchmarks._timed("float32", (1, 5, 2, 8), causal=True)
    )
    timed = report._timed(row, "cpu", ["jax", "cudnn"], bandwidth)
    table = report._table(dict(machine={}, platform="cpu", bandwidth=bandwidth, rows=[timed]))
    header, line = table.splitlines()[-2:]
    assert header.endswith("vs cudnn  default") and line.endswith("refuses  cpu")
    assert line.startswith("attention float32 1x5x2x8 kv=5x2 causal")
