"""The tests of the pairwise reductions in suite.py."""

import random
from typing import NamedTuple

import numpy as np
import pytest

from tests.cpu.driver import Refused, Request
from tests.ffi import pairwise
from tests.ffi.formulas import MIXED, NARROW, WIDE, WIDTHS
from tests.ffi.pairwise import KINDS, OPS, SUM, TOP_K

every_width = pytest.mark.parametrize("widths", WIDTHS, ids=["narrow", "wide", "mixed"])

# These numbers of rows and columns give the same strategy with any width of vectors, and are enough
# for several threads. The second and the third are also cut into parts.
SHARED = [
    (7700, 20, "pairwise"),
    (255, 10_301, "split_pairwise"),
    (2, 100_003, "pairwise_few_rows"),
]


class Outcome(NamedTuple):
    strategy: str
    results: list[np.ndarray]
    scheduled: int


def send(driver, case, encoded=None, **pool):
    attributes = dict(formula=tuple(case.formula.encoded if encoded is None else encoded))
    results = dict(zip(("values", "positions"), case.results, strict=False))
    request = Request(pairwise.TARGET, case.op, attributes, case.operands, results)
    strategy, written, scheduled = driver.send(request, str(case), **pool)
    return Outcome(strategy, list(written.values()), scheduled)


def run(driver, case, **pool):
    outcome = send(driver, case, **pool)
    case.check(outcome.results)
    return outcome


def fuzz(driver, rng, count):
    """An invalid encoding must be refused. A valid one must write all of its results."""
    for _ in range(count):
        case, encoded, is_valid = pairwise.fuzzed(rng)
        if not is_valid:
            with pytest.raises(Refused):
                send(driver, case, encoded)
            continue
        first, second = (send(driver, case, poison=poison).results for poison in (0, 0xFF))
        assert first[0].tobytes() == second[0].tobytes(), str(case)
        pairwise.check_positions(case, second)
    for _ in range(count // 4):
        run(driver, pairwise.random_case(rng))


class PairwiseSuite:
    @every_width
    @pytest.mark.parametrize(("op", "kind"), KINDS)
    def test_pairwise(self, driver, op, kind, widths):
        strategies = set()
        for rows, columns, entries in [
            (1, 1, (1, 1, 1)),
            (3, 769, (2, 1, 2)),
            (40, 257, (1, 2, 1)),
            (257, 7, (2, 2, 2)),
            (255, 129, (1, 1, 1)),
        ]:
            case = pairwise.distances(op, rows, columns, kind=kind, widths=widths, entries=entries)
            strategies.add(run(driver, case).strategy)
        assert strategies >= {"pairwise", "pairwise_few_rows"}

    @pytest.mark.parametrize(
        ("kind", "widths"), [("f", NARROW), ("f", WIDE), ("i", NARROW), ("i", MIXED)], ids=str
    )
    def test_pairwise_with_any_pool(self, driver, kind, widths):
        for op in (op for op, taken in KINDS if taken == kind):
            for rows, columns, strategy in SHARED:
                case = pairwise.distances(op, rows, columns, kind=kind, widths=widths)
                alone, shared = run(driver, case, threads=0), send(driver, case, threads=7)
                assert alone.strategy == strategy and shared.scheduled > 0, str(case)
                np.testing.assert_equal(shared.results, alone.results)

    @every_width
    @pytest.mark.parametrize(("op", "kind"), KINDS)
    def test_pairwise_special_values(self, driver, op, kind, widths):
        for count, length in (255, 1), (255, 140), (14, 1001):
            run(driver, pairwise.special_lines(op, kind, widths, count, length))

    @pytest.mark.parametrize("op", OPS)
    @pytest.mark.parametrize("last", [0, -np.inf, np.inf, np.nan])
    def test_pairwise_parts_with_nothing_but_minus_infinity(self, driver, op, last):
        lines = np.full((1, 300_000), -np.inf)
        lines[:, -1] = last
        assert run(driver, pairwise.of_lines(op, lines, k=3)).scheduled > 0

    def test_pairwise_top_k_of_sorted_lines(self, driver):
        rising = np.arange(3000.0) // 3
        for count, k in (2, 1024), (96, 33):
            run(driver, pairwise.of_lines(TOP_K, np.resize([rising, -rising], (count, 3000)), k=k))

    def test_pairwise_long_sum_gathers_little_error(self, driver):
        case = pairwise.of_lines(SUM, np.full((1, 10**6), np.float32(0.1)))
        case.tolerance = 1e-6
        run(driver, case)

    @every_width
    @pytest.mark.parametrize("kind", "fi")
    def test_pairwise_steps(self, driver, kind, widths):
        case = pairwise.every_step(widths, kind)
        pairwise.check_every_step(case, send(driver, case).results)
        run(driver, pairwise.table_reads(widths, kind))

    def test_pairwise_fuzz(self, driver):
        fuzz(driver, random.Random(0), 400)
