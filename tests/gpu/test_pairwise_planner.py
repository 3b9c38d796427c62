"""Tests the GPU plans of pairwise reductions, including sizes that no test machine could run."""

import collections
import itertools
import math
import struct

import _jax_metal_ops as native
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import plans
from tests.ffi import pairwise
from tests.ffi.formulas import COLUMN, MIXED, NARROW, ROW, Formula
from tests.ffi.pairwise import MAX, OPS, STATISTICS, SUM, TOP_K
from tests.gpu.test_attention_planner import outline
from tests.gpu.test_planner import GPUS, assert_nvrtc_compiles, assert_within_limits

# This is the struct in kernels/pairwise/params.h.
Params = collections.namedtuple(
    "Params",
    "rows row_stride column_stride table_stride entry_bands first_tile first_band "
    "bands first_group columns parts part_tiles tile_step",
)
COSTS = [step.cost for step in native.steps()]
LAUNCH_BUDGET, GROUP_BUDGET, MOST_WORKSPACE = 2**33, 2**25, 2**26


def chain(length=3, results=1, step="subtract", widths=NARROW):
    f = Formula(widths)
    value, other = f("float_input", ROW, 0), f("float_input", COLUMN, 0)
    while len(f.steps) < length:
        value = f(step, value, other)
    return f.giving(*[value] * results)


def plan(gpu, workspace=2**64 - 1, **problem):
    return native.plan(gpu, *pairwise.described(**problem), workspace=workspace)


def launches_of(planned):
    """Yields for each launch whether it merges, its groups, its parameters and its config."""
    configs = {}
    for launch in planned.launches:
        if launch.name not in configs:
            configs[launch.name] = plans.config_of(launch)
        params = Params(*struct.unpack("7Q6I", bytes(launch.constants)))
        yield "merge" in launch.name, launch.groups, params, configs[launch.name]


def assert_covers_each_pair_once(planned, rows, columns, entries=1, **_):
    """Each pass over the pairs must give the next few results, until it has given them all."""
    done = 0
    for first, launches in itertools.groupby(launches_of(planned), lambda x: x[3]["first_result"]):
        launches = list(launches)
        assert first == done
        assert_one_pass(planned, launches, rows, columns, entries)
        done += launches[0][3]["results"]
    assert done == launches[0][3]["all_results"]


def assert_one_pass(planned, launches, rows, columns, entries):
    """Follows the launches in order. Each batch of bands must walk every tile, in legs whose groups
    all run once, and must then merge all of its lines before the workspace is used again."""
    sweeps = []  # A sweep is a run of launches that number their groups together.
    for merges, groups, params, config in launches:
        if params.first_group == 0:
            sweeps.append([merges, 0, params, config])
        assert sweeps[-1][:3] == [merges, params.first_group, params._replace(first_group=0)]
        sweeps[-1][1] += groups

    _, _, first, walk = sweeps[0]
    tiles, is_split = -(-columns // walk["tile"]), walk["split"] == "true"
    assert (first.rows, first.columns) == (rows, columns)
    assert first.entry_bands == -(-rows // walk["band_rows"])
    assert first.tile_step < first.part_tiles and math.gcd(first.tile_step, first.part_tiles) == 1
    band = tile = 0
    for merges, groups, params, config in sweeps:
        assert params.first_band == band
        lines = params.bands * config["band_rows"] * config["results"]
        if merges:
            assert tile >= tiles and groups == -(-lines * config["lanes"] // config["threads"])
            assert lines * params.parts * walk["state_bytes"] <= planned.workspace_bytes
        else:
            assert params.first_tile == tile < tiles and groups == params.bands * params.parts
            assert tile == 0 or walk["has_legs"] == "true"
            tile += params.parts * params.part_tiles
            assert is_split or (params.parts == 1 and tile >= tiles)
        if merges or not is_split:
            band, tile = band + params.bands, 0
    assert (band, tile) == (entries * first.entry_bands, 0)


COUNTS = st.one_of(st.integers(1, 70), st.integers(1, 3000), st.integers(1, 40_000))


@st.composite
def problems(draw):
    op, columns = draw(st.sampled_from(OPS)), draw(COUNTS)
    results = draw(st.sampled_from([1, 1, 3, 20]))
    formula = chain(
        draw(st.integers(3, 40)), results, widths=draw(st.sampled_from([NARROW, MIXED]))
    )
    return dict(
        op=op,
        formula=formula,
        rows=draw(COUNTS),
        columns=columns,
        entries=draw(st.integers(1, 3)),
        fields=draw(st.integers(1, 9) | st.integers(1, 256)),
        k=draw(st.integers(1, min(columns, 128 // results))),
    )


@pytest.mark.parametrize("gpu", GPUS)
@settings(max_examples=60)
@given(problems(), st.floats(0, 1))
def test_a_plan_makes_do_with_any_workspace(gpu, problem, share):
    wanted = plan(gpu, **problem)
    assert wanted.workspace_bytes <= MOST_WORKSPACE
    assert outline(plan(gpu, wanted.workspace_bytes, **problem)) == outline(wanted)
    for room in {wanted.workspace_bytes, int(share * wanted.workspace_bytes), 0}:
        planned = plan(gpu, room, **problem)
        assert planned.workspace_bytes <= room
        assert_within_limits(gpu, planned)
        assert_covers_each_pair_once(planned, **problem)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("rows", "columns"), [(2**40, 3), (1, 2**31 - 1), (2**31, 2**31 - 1)])
def test_the_most_points_are_covered_on_cuda(op, rows, columns):
    planned = plan("cuda", op=op, formula=chain(), rows=rows, columns=columns, k=3)
    assert_within_limits("cuda", planned)
    assert_covers_each_pair_once(planned, rows, columns)
    assert planned.workspace_bytes <= MOST_WORKSPACE


LARGEST = chain(4096, 256, "pow", MIXED)
LONG_PLANS = {
    "a million on each side": dict(op=SUM, formula=chain(12), rows=10**6, columns=10**6),
    "a million neighbours": dict(op=TOP_K, formula=chain(12), rows=10**6, columns=10**6, k=10),
    "one row": dict(op=STATISTICS, formula=chain(12), rows=1, columns=2**31 - 1),
    "few rows": dict(op=MAX, formula=chain(12), rows=128, columns=2**31 - 1),
    "few rows and many sums": dict(op=SUM, formula=chain(12, 256), rows=8, columns=2**31 - 1),
    "few rows and the largest k": dict(
        op=TOP_K, formula=chain(), rows=16, columns=2**31 - 1, k=128
    ),
    "the largest formula": dict(op=SUM, formula=LARGEST, rows=128, columns=5000, fields=256),
    "the largest of all": dict(op=STATISTICS, formula=LARGEST, rows=128, columns=200, fields=256),
}


@pytest.mark.parametrize("name", LONG_PLANS)
def test_metals_launches_and_their_groups_hold_their_budgets(name):
    problem = LONG_PLANS[name]
    planned, formula, k = plan("metal", **problem), problem["formula"], problem.get("k", 0)
    assert planned.workspace_bytes <= MOST_WORKSPACE
    assert_within_limits("metal", planned)
    assert_covers_each_pair_once(planned, **problem)
    steps = sum(COSTS[step[0]] for step in formula.steps)
    for merges, groups, params, config in launches_of(planned):
        # At worst, top-k inserts every column, and an insert moves k entries.
        pair = steps + config["results"] * (1 + k)
        if merges:
            in_a_group = config["threads"] * -(-params.parts // config["lanes"]) * (1 + k * k)
        else:
            in_a_group = config["band_rows"] * params.part_tiles * config["tile"] * pair
            # A group cannot do less than one column for each thread.
            assert in_a_group <= max(GROUP_BUDGET, config["threads"] * pair)
        assert groups * in_a_group <= LAUNCH_BUDGET


@pytest.mark.parametrize(
    ("op", "widths", "kind"),
    [
        (TOP_K, NARROW, "f"),
        pytest.param(SUM, NARROW, "f", marks=pytest.mark.exhaustive),
        pytest.param(SUM, MIXED, "i", marks=pytest.mark.exhaustive),
        pytest.param(STATISTICS, NARROW, "f", marks=pytest.mark.exhaustive),
        pytest.param(MAX, MIXED, "i", marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_nvrtc_compiles_each_op(op, widths, kind):
    formula = pairwise.distances(op, 1, 1, widths=widths, kind=kind).formula
    planned = plan("cuda", op=op, formula=formula, rows=3, columns=10**6, words=6, k=2)
    assert planned.strategy == "split_pairwise"
    assert_nvrtc_compiles(planned)


@pytest.mark.parametrize(("widths", "kind"), [(NARROW, "f"), (MIXED, "i")], ids=str)
def test_nvrtc_compiles_every_step(widths, kind):
    assert_nvrtc_compiles(native.plan("cuda", *pairwise.every_step(widths, kind).described()))
