"""Takes the pairwise kernels of the GPUs through each of their strategies, on small arrays."""

import random

import _jax_metal_ops as native
import pytest

from tests import plans
from tests.backends import on_gpus
from tests.ffi import pairwise
from tests.ffi.formulas import MIXED, NARROW
from tests.ffi.pairwise import KINDS, MAX, SUM, TOP_K

pytestmark = on_gpus

# A group has two SIMD groups, and a lane takes eight columns of a tile, in runs of four.
SMALL = dict(pair_threads=64, pair_tile=8, pair_run=4, pair_small_cost=0, pair_rows=2)
WHOLE = SMALL | dict(pair_busy_threads=0, pair_selecting_threads=0)
SPLIT = SMALL | dict(pair_part_columns=2)
# The watchdog leaves a group one tile, and a band has more tiles than it may have parts.
LEGS = WHOLE | dict(pair_threads=32, pair_tile=1, group_products=1)
# Each strategy has a tuning, the numbers of rows and columns, and what its config must say.
STRATEGIES = {
    "whole": (WHOLE, 125, 43, dict(lanes=1, split="false")),
    "lanes": (WHOLE, 15, 171, dict(lanes=4, split="false")),
    "split": (SPLIT, 125, 43, dict(split="true", has_legs="false")),
    "legs": (LEGS, 26, 1027, dict(has_legs="true")),
}


def check(backend, case, tuning, **config):
    native.override_tuning(tuning)
    planned = native.plan(backend.name, *case.described())
    assert plans.config_of(planned.launches[0]).items() >= config.items()
    case.check(case.run(backend, planned.strategy, workspace=planned.workspace_bytes))


def check_distances(backend, name, op, **options):
    tuning, rows, columns, config = STRATEGIES[name]
    check(backend, pairwise.distances(op, rows, columns, **options), tuning, **config)


@pytest.mark.parametrize(
    ("strategy", "op", "entries"),
    [("whole", SUM, (2, 1, 2)), ("lanes", TOP_K, (1, 2, 1)), ("legs", MAX, (1, 1, 1))],
    ids=["whole", "lanes", "legs"],
)
def test_a_strategy(backend, strategy, op, entries):
    check_distances(backend, strategy, op, entries=entries)


@pytest.mark.slow
@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize(("op", "kind"), KINDS)
@pytest.mark.parametrize(("widths", "size"), [(NARROW, 4), (MIXED, 2)], ids=["narrow", "mixed"])
def test_every_op_in_every_strategy(backend, name, op, kind, widths, size):
    widths = NARROW if (op, kind) == (TOP_K, "i") else widths
    check_distances(backend, name, op, kind=kind, widths=widths, size=size)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [WHOLE, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize(("op", "kind"), KINDS)
def test_special_values(backend, tuning, op, kind):
    check(backend, pairwise.special_lines(op, kind, NARROW, 29, 141), tuning)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_formulas(backend, seed):
    check(backend, pairwise.random_case(random.Random(seed), widths=NARROW), {})
