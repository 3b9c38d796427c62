"""Tests the runtime's care of pairwise reductions: the default, failures and the watchdog."""

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.dispatch import settings
from tests.backends import CPU, Backend
from tests.ffi import pairwise
from tests.gpu.metal import mock
from tests.gpu.metal.fault_probe import nearest, probe
from tests.gpu.metal.test_faults import WARNING, in_fresh_process
from tests.gpu.test_pairwise_kernels import STRATEGIES
from tests.gpu.test_pairwise_planner import chain

pytestmark = pytest.mark.usefixtures("metal_mock")

METAL = Backend("metal")


def distance(a, b):
    return abs(a - b)


def costly(a, b):
    return jax.numpy.sin(a * b) + jax.numpy.cos(a / b)


@pytest.mark.parametrize(
    ("expected", "f", "rows", "columns"),
    [
        ("cpu", distance, 8000, 8000),
        ("metal", distance, 8400, 8400),
        ("metal", costly, 2000, 2000),
        # There is as much arithmetic here as in the second case, but far more memory to wrap.
        ("cpu", distance, 2, 2 * 4200**2),
    ],
)
def test_the_default_takes_metal_by_the_arithmetic(expected, f, rows, columns):
    def total(x, y, **options):
        return jmo.sum(jmo.pairwise(f, x, y), 1, **options)

    points = (jax.ShapeDtypeStruct((count,), "float32") for count in (rows, columns))
    assert jmo.explain(total, *points).implementation == expected


@pytest.mark.parametrize(
    "reduce, features, expected",
    [
        (jmo.sum, 64, "metal"),
        (jmo.sum, 65, "xla"),
        (jmo.logsumexp, 12, "metal"),
        (jmo.logsumexp, 13, "xla"),
    ],
)
def test_the_default_leaves_many_features_to_xla(reduce, features, expected):
    def reduced(x):
        return reduce(jmo.pairwise(jax.numpy.dot, x, x), 1)

    first, *_ = jmo.explain(reduced, jax.ShapeDtypeStruct((9000, features), "float32")).calls
    assert first.implementation == expected


def test_a_call_is_priced_at_its_instructions_less_its_bytes():
    """A pair takes ten subtractions, and one addition for each of its two sums."""
    call = pairwise.described(pairwise.SUM, chain(12, 2), 1000, 3000, fields=1)
    assert native.metal_size(*call) == 1000 * 3000 * 12 - 4 * 4 * (1000 + 3000 + 1 + 2000)


@pytest.mark.parametrize(("excess", "expected"), [(0, METAL), (1, CPU)], ids=str)
def test_the_handler_tries_metal_from_that_price_and_not_below(excess, expected):
    tuning, rows, columns, _ = STRATEGIES["whole"]
    case = pairwise.distances(pairwise.SUM, rows, columns, entries=(2, 1, 2))
    usual = settings.metal_sizes()[case.op]
    native.override_tuning(tuning)
    native.set_metal_size(case.op, native.metal_size(*case.described()) + excess)
    try:
        with expected.expecting_kernels():
            case.check([np.asarray(case.call("auto", workspace=0)[0])])
    finally:
        native.set_metal_size(case.op, usual)


def test_the_default_falls_back_to_the_cpu_kernels():
    report, stderr = in_fresh_process(probe, {"fail_execution": 1}, nearest)
    assert "injected GPU failure" in report["named"]
    assert (report["automatic"], report["afterwards"]) == (["cpu", "cpu"], "metal")
    assert stderr.count(WARNING) == 1 and report["violations"] == []


def test_only_a_long_plan_takes_a_command_buffer_for_each_launch():
    tuning, rows, columns, _ = STRATEGIES["legs"]
    case = pairwise.distances(pairwise.MAX, rows, columns)
    with mock.settings(watchdog=1):
        native.override_tuning(tuning)
        with pytest.raises(RuntimeError, match="the watchdog"):
            case.run(METAL)
        native.override_tuning(tuning | dict(launch_products=100_000))
        assert len(native.plan("metal", *case.described()).launches) > 4
        case.check(case.run(METAL))
