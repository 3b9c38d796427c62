"""Tests attention's GPU plans, including sizes and limits that no test machine has."""

import itertools
import math
import re
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import plans
from tests.gpu.test_planner import GPUS, assert_nvrtc_compiles, assert_within_limits, require_nvrtc

OPS = ["attention", "attention_gradient"]
LENGTHS = st.one_of(st.integers(1, 70), st.integers(1, 5000))


@st.composite
def problems(draw):
    batch, queries, keys = draw(st.integers(1, 9)), draw(LENGTHS), draw(LENGTHS)
    key_heads, size = draw(st.integers(1, 3)), draw(st.integers(1, 256))
    heads = key_heads * draw(st.integers(1, 7))
    scores = st.tuples(*(st.sampled_from([1, n]) for n in (batch, heads, queries, keys)))
    bias = draw(st.none() | scores)
    return dict(
        op=draw(st.sampled_from(OPS)),
        dtype=draw(st.sampled_from(["float32", "bfloat16"])),
        query=(batch, queries, heads, size),
        key=(batch, keys, key_heads, size),
        bias=bias,
        bias_gradient=bias and (*bias[:-1], keys),
        mask=draw(st.none() | scores),
        value_size=draw(st.just(size) | st.integers(1, 256)),
        variants=draw(st.booleans()),
        exact=draw(st.booleans()),
        aligned=draw(st.booleans()),
    )


def plan(gpu, op, bias_gradient=None, **problem):
    if op == "attention_gradient":
        problem["bias_gradient"] = bias_gradient
    return plans.plan_attention(gpu, op, **problem)


def outline(plan):
    return plan.workspace_bytes, [(launch.name, launch.groups) for launch in plan.launches]


@pytest.mark.parametrize("gpu", GPUS)
@settings(max_examples=150)
@given(problems(), st.floats(0, 1))
def test_a_plan_makes_do_with_any_workspace(gpu, problem, share):
    wanted = plan(gpu, **problem)
    assert_within_limits(gpu, wanted)
    assert outline(plan(gpu, **problem, workspace=wanted.workspace_bytes)) == outline(wanted)

    given = int(share * wanted.workspace_bytes)
    cramped = plan(gpu, **problem, workspace=given)
    assert_within_limits(gpu, cramped)
    assert cramped.workspace_bytes <= given


@pytest.mark.parametrize("op", OPS)
def test_the_longest_arrays_are_covered_by_launches_that_a_grid_can_hold(op):
    shape = 1024, 2**29, 1, 16
    launches = plan("cuda", op, dtype="bfloat16", query=shape, key=shape, left=0, right=0).launches
    rows = 0
    for launch in launches:
        assert 0 < launch.groups < 2**31
        rows += launch.groups * int(re.search(r"_(\d+)x\d+", launch.name)[1])
    assert rows == 1024 * 2**29 * (1 + (op == "attention_gradient"))


@pytest.mark.parametrize("op", OPS)
def test_metals_launches_are_cut_by_the_arithmetic_that_they_do(op):
    def launches(length, size, **window):
        shape = 1, length, 8, size
        return len(plan("metal", op, dtype="bfloat16", query=shape, key=shape, **window).launches)

    # A narrow window over many keys is less work than none over a few.
    assert launches(2**20, 128, left=255, right=0) < launches(2**15, 128) < 2000
    # A matrix product always has sixteen columns, so a smaller head costs as much as one of 16.
    assert launches(2**16, 1) == launches(2**16, 16) > 2


def products_of_a_step(name, config):
    """Counts a kernel's multiply-adds for one pair of tiles. Some of its products span a whole
    head, and the others one slice of a head."""
    heads, slices = dict(
        Attend=(1, 1), QueryGradient=(2, 1), KeyGradient=(2, 2), BiasGradient=(2, 0)
    )[name.split("_")[1]]
    rows = config["block_rows"] * config["blocks"] * config["simdgroups"]
    return rows * config["columns"] * (heads * config["head_size"] + slices * config["slice"])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("query", "key", "bias"),
    [
        ((1, 2**13, 1, 128), (1, 2**18, 1, 128), None),
        ((1, 1, 32, 256), (1, 2**24, 1, 256), None),
        ((1, 2**13, 64, 64), (1, 2**12, 1, 64), None),
        ((1, 2**20, 32, 64), (1, 16, 1, 64), (1, 1, 1, 16)),
        ((256, 512, 16, 64), (256, 512, 16, 64), (1, 1, 512, 512)),
    ],
    ids=["many keys", "decoding", "many heads for a key", "many queries", "a shared bias"],
)
def test_metals_launches_and_their_groups_hold_their_budgets(op, query, key, bias):
    planned = plan(
        "metal", op, dtype="bfloat16", query=query, key=key, bias=bias, bias_gradient=bias
    )
    assert planned.workspace_bytes <= 2**25
    walks = [each for each in planned.launches if re.search(r"_\d+x\d+", each.name)]
    kernels = {launch.name: launch for launch in walks}
    steps = {name: products_of_a_step(name, plans.config_of(x)) for name, x in kernels.items()}
    total = 0
    for launch in walks:
        *_, leg_steps = struct.unpack("4Q", bytes(launch.constants[:32]))
        in_a_group = leg_steps * steps[launch.name]
        assert in_a_group <= 2**25 and launch.groups * in_a_group <= 2**33
        total += launch.groups * in_a_group
    # A long walk is cut into chunks, and the last chunk takes whatever is left. So the budgets hold
    # only if the chunks together account for every product.
    products = 2 if op == "attention" else 9 if bias else 7
    assert total >= products * math.prod(query) * key[1]


def test_summarizing_a_large_mask_takes_several_launches_on_metal():
    shape, mask = (1, 2**16, 1, 16), (1, 1, 2**16, 2**16)
    launches = plan("metal", OPS[0], dtype="bfloat16", query=shape, key=shape, mask=mask).launches
    cells = [x.groups * x.threads // 32 for x in launches if "Summarize" in x.name]
    assert sum(cells) * 64 * 64 == 2**32 and max(cells) * 64 * 64 <= 2**29


@pytest.mark.parametrize("size", range(16, 257, 16))
def test_a_lane_holds_about_64_sums_on_apples_gpus(size):
    """Each kernel asserts that a lane holds `sums` sums, and test_attention_memory.py compiles
    those assertions."""
    for op, dtype, length in itertools.product(OPS, ["float32", "bfloat16"], [8, 256]):
        shape, bias = (64, length, 1, size), (64, 1, length, length)
        for options in {}, dict(bias=bias, bias_gradient=bias):
            for launch in plan(
                "metal", op, dtype=dtype, query=shape, key=shape, **options
            ).launches:
                # The widest heads of queries are not sliced, because slicing would repeat their
                # products.
                is_whole = size > 224 and "KeyGradient" not in launch.name
                assert plans.config_of(launch).get("sums", 0) <= (72 if is_whole else 64)


@pytest.mark.parametrize(("op", "dtype"), [(OPS[0], "float32"), (OPS[1], "bfloat16")])
def test_nvrtc_compiles_attention_for_the_oldest_gpus(op, dtype):
    shape, scores = (1, 16, 1, 16), (1, 1, 16, 16)
    problem = dict(
        query=shape, key=shape, bias=scores, bias_gradient=scores, exact=True, variants=True
    )
    assert_nvrtc_compiles(plan("cuda", op, dtype=dtype, **problem))


@pytest.mark.parametrize(("op", "dtype"), [(OPS[0], "float16"), (OPS[1], "bfloat16")])
def test_nvrtc_compiles_joint_products_for_hopper(op, dtype):
    require_nvrtc()
    shape = 8, 256, 64, 64
    launches = plan("cuda", op, dtype=dtype, query=shape, key=shape).launches
    assert all("_joint" in each.name and each.cubin(90) for each in launches)
    assert not any(
        "_joint" in x.name for x in plan("metal", op, dtype=dtype, query=shape, key=shape).launches
    )


@pytest.mark.parametrize("keys", [2**24, 2**24 + 1])
def test_distances_replace_positions_only_while_a_float_holds_each(keys):
    shapes = dict(query=(1, 1, 1, 8), key=(1, keys, 1, 8))
    launches = plan("metal", OPS[0], dtype="float32", **shapes, variants=True).launches
    attend = next(each for each in launches if "Attend" in each.name)
    assert ("input(group2." in attend.metal_source()) == (keys == 2**24)


def test_a_mask_functions_summary_takes_linear_memory():
    shape = 1, 2**24, 1, 64
    planned = plan("cuda", OPS[0], dtype="bfloat16", query=shape, key=shape, variants=True)
    assert "SummarizeFunction" in planned.launches[0].name
    assert planned.workspace_bytes <= 2 * math.prod(shape)
