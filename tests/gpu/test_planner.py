"""Tests the GPU planner's arithmetic, including sizes that no test machine could hold."""

import math
import re
import struct
import types

import _jax_metal_ops as native
import jax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jax_metal_ops._src.backends import cuda
from jax_metal_ops._src.tools import check
from tests import plans
from tests.strategies import LAYOUTS

GPUS = ["metal", "cuda"]
SIZES = st.one_of(st.integers(1, 70), st.integers(1, 5000), st.integers(1, 2**22))
ITEM_BYTES = {"int8": 1, "bfloat16": 2, "float32": 4, "int64": 8}


def assert_within_limits(gpu, plan):
    assert plan.launches
    for launch in plan.launches:
        assert launch.threads in range(32, (256 if gpu == "metal" else 1024) + 1, 32)
        assert 0 < launch.groups < 2**31
        assert launch.shared_bytes % 16 == 0
        assert 0 < launch.shared_bytes <= (32 if gpu == "metal" else 227) * 1024
        assert gpu == "cuda" or launch.groups * launch.threads < 2**32


@pytest.mark.parametrize("gpu", GPUS)
@settings(max_examples=750)
@given(st.lists(SIZES, min_size=1, max_size=4).filter(lambda s: math.prod(s) < 2**38), st.data())
def test_every_plan_is_within_the_limits(gpu, shape, source):
    axes = sorted(source.draw(st.sets(st.integers(0, len(shape) - 1))))
    op = source.draw(st.sampled_from(["softmax", "softmax_tangent", "max", "argmax"]))
    dtype = source.draw(st.sampled_from(["bfloat16", "float32"] if "soft" in op else [*ITEM_BYTES]))
    aligned = source.draw(st.booleans())
    plan = plans.plan(gpu, op, dtype, shape, axes, index="int64", aligned=aligned)

    assert plan.workspace_bytes <= max(math.prod(shape) * ITEM_BYTES[dtype] / 100, 2**20)
    assert_within_limits(gpu, plan)


@pytest.mark.parametrize("gpu", GPUS)
@settings(max_examples=500)
@given(SIZES, SIZES, st.sampled_from(["sample", "full", "normal", "cross_entropy_gradient"]))
def test_every_plan_with_settings_is_within_the_limits(gpu, rows, length, op):
    options = dict(settings=(rows,))
    options["output"] = "float32" if op == "sample" else "bfloat16"
    assert_within_limits(gpu, plans.plan(gpu, op, "bfloat16", (rows, length), (1,), **options))


@pytest.mark.parametrize("gpu", GPUS)
@settings(max_examples=500)
@given(SIZES, SIZES | st.just(2**31), SIZES, st.sampled_from([*ITEM_BYTES][:3]), st.booleans())
def test_every_plan_of_top_k_is_within_the_limits(gpu, rows, length, k, dtype, aligned):
    rows, k = min(rows, 2**40 // length), min(k, length, 2**15)
    plan = plans.plan(gpu, "top_k", dtype, (rows, length), (1,), k=k, aligned=aligned)
    assert plan.workspace_bytes <= max(rows * length * ITEM_BYTES[dtype] / 10, 2**20)
    assert_within_limits(gpu, plan)


@pytest.mark.parametrize("gpu", GPUS)
def test_a_few_long_rows_are_searched_by_many_groups(gpu):
    def plan(op, rows, **options):
        return plans.plan(gpu, op, "float32", (rows, 128256), (1,), **options)

    assert plan("top_k", 1, k=50).launches[0].groups > 1
    assert plan("top_k", 1, k=50, workspace=0).strategy == "top_k"
    one, both = (plan("sample", 1, settings=(1,), searches=n) for n in (1, 2))
    assert one.strategy == "split_search" and len(both.launches) == len(one.launches) + 3
    assert plan("sample", 1, settings=(1,), workspace=0).strategy == "sample"
    for rows in range(1, 100):
        assert plan("sample", rows, settings=(rows,)).workspace_bytes <= 2**20


@settings(max_examples=500)
@given(SIZES, SIZES, st.sampled_from(["softmax", "var"]), st.integers(0, 1))
@example(33000, 4099, "softmax", 0)
def test_the_workspace_that_a_plan_asks_for_gives_that_plan(rows, columns, op, axis):
    def launches(**options):
        plan = plans.plan("cuda", op, "bfloat16", (rows, columns), (axis,), **options)
        return plan.workspace_bytes, [(launch.name, launch.groups) for launch in plan.launches]

    size, wanted = launches()
    assert launches(workspace=size) == (size, wanted)


def test_a_grid_too_large_for_metal_is_launched_in_pieces():
    first, *rest = plans.plan("metal", "sum", "float32", (1, 32, 4096, 2**22), (1,)).launches
    assert rest
    # The fourth word of the constants is Params.first_group.
    starts = [struct.unpack_from("4Q", bytes(launch.constants))[3] for launch in rest]
    assert starts == [first.groups * (i + 1) for i in range(len(rest))]
    # Each thread takes four adjacent columns.
    assert (starts[-1] + rest[-1].groups) * first.threads * 4 == 4096 * 2**22


def test_ordinals_widen_only_when_they_must():
    def are_wide(*shape):
        plan = plans.plan("cuda", "argmax", "uint8", shape, (0,), index="int64")
        return ["_wide" in launch.name for launch in plan.launches]

    assert not are_wide(2**31 + 8)[0]
    assert are_wide(2**32)[0]
    # Bundling rounds the length up past 2^32, and the launch that merges the parts must widen too.
    assert all(are_wide(2**32 - 100, 3))


def kernels(gpu, op, shapes):
    made = (plans.plan(gpu, op, "float32", shape, (1,)) for shape in shapes)
    return {launch.name for plan in made for launch in plan.launches}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("op", ["softmax", "sum"])
def test_new_sizes_share_kernels(gpu, op):
    assert len(kernels(gpu, op, [(rows, 1000) for rows in range(1, 5000)])) <= 2
    assert len(kernels(gpu, op, [(10_000, n) for n in range(100_001, 110_000, 2)])) == 1
    assert len(kernels(gpu, op, [(10_000, n) for n in range(1, 20_000)])) < 100


@pytest.mark.parametrize("gpu", GPUS)
def test_check_reaches_every_strategy(gpu):
    cases = [(op.name, case) for _, op, case in check.cases() if op.name.startswith("softmax")]
    reached = {plans.plan(gpu, op, c.dtype, c.shape, c.axis).strategy for op, c in cases}
    assert reached == {layout.strategy for layout in LAYOUTS}


@pytest.mark.parametrize("fields", [{"threads": 48}, {"depth": 0}, {"no_such_field": 1}])
def test_a_bad_tuning_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        native.override_tuning(fields)


@pytest.mark.parametrize("shape", [(2**40, 2**40), (2**32, 2**32 + 1), (2**30, 2**25)])
def test_a_size_that_no_device_could_address_is_refused(shape):
    with pytest.raises(ValueError, match=re.escape(f"shape {shape} is too large")):
        plans.plan("metal", "sum", "float32", shape, (1,))


def require_nvrtc():
    if not cuda.load_nvrtc(13, [80]):
        pytest.skip("needs NVRTC")


def assert_nvrtc_compiles(plan):
    require_nvrtc()
    for name, launch in {launch.name: launch for launch in plan.launches}.items():
        assert name.encode() in launch.cubin(80)


@pytest.mark.parametrize("capability, usable", [("9.0", True), ("12.0", True), ("99.0", False)])
def test_an_nvrtc_must_know_the_gpu(monkeypatch, capability, usable):
    require_nvrtc()
    gpus = [types.SimpleNamespace(compute_capability=c) for c in ("8.6", capability)]
    monkeypatch.setattr(jax, "local_devices", lambda backend: gpus)
    monkeypatch.setattr(native, "cuda_driver_version", lambda: 13000)
    reason = cuda.why_unavailable.__wrapped__()
    assert reason is None if usable else "compile for sm_86 and sm_990" in reason


@pytest.mark.parametrize("op", ["softmax", "log_softmax_vjp", "var", "logsumexp", "max_with_index"])
@pytest.mark.parametrize("shape, axes", [((3, 400_001), (1,)), ((9, 9, 9, 16), (0, 2))])
def test_nvrtc_compiles_the_same_text(op, shape, axes):
    assert_nvrtc_compiles(plans.plan("cuda", op, "bfloat16", shape, axes, mask=shape))


@pytest.mark.parametrize(
    "op", ["sample", "sequence", "trig", "normal", "randint4", "cross_entropy_gradient"]
)
def test_nvrtc_compiles_the_ops_with_settings(op):
    dtype = "uint4" if op == "randint4" else "float32"
    assert_nvrtc_compiles(plans.plan("cuda", op, dtype, (3, 4002), (1,), settings=(1,)))


@pytest.mark.parametrize(
    "op, dtype, length, options",
    [
        ("top_k", "float32", 100, dict(k=2)),
        ("top_k", "uint8", 100_001, dict(k=50)),
        ("top_k", "bfloat16", 3000, dict(k=500)),
        ("sample_with_min_p", "float16", 100_001, dict(settings=(1,), output="float32")),
    ],
)
def test_nvrtc_compiles_the_searches(op, dtype, length, options):
    assert_nvrtc_compiles(plans.plan("cuda", op, dtype, (3, length), (1,), **options))
