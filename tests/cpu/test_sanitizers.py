"""Runs the CPU kernels and the GPU planner under AddressSanitizer, UBSan and ThreadSanitizer."""

import platform
import random
import subprocess

import pytest

from tests.cpu import (
    attention_suite,
    build,
    cases,
    fill_cases,
    pairwise_suite,
    sample_suite,
    top_k_suite,
)
from tests.cpu.driver import FILLS, Driver, instruction_sets
from tests.cpu.suite import KernelSuite
from tests.data import rows_to_rank
from tests.ffi import pairwise

pytestmark = pytest.mark.slow

X86_64 = platform.machine() == "x86_64"
MEMORY, THREADS = "address,undefined", "thread"


def start(program, instruction_set=None):
    """Starts the driver. With AVX-512, ASan does not look for uses of the stack after a return,
    because GCC 13 misaligns 64-byte vectors in the frames that this check moves off the stack."""
    instruction_set = instruction_set or instruction_sets([program])[0]
    options = f"ASAN_OPTIONS=detect_stack_use_after_return={int(instruction_set != 'avx512')}"
    return Driver(["env", options, program, instruction_set])


@pytest.fixture(scope="module", params=["avx512", "avx2", "baseline"] if X86_64 else ["neon"])
def driver(request):
    program = build.with_sanitizers(MEMORY)
    if request.param not in instruction_sets([program]):
        pytest.skip(f"this processor has no {request.param}")
    with start(program, request.param) as running:
        yield running


class TestSanitized(KernelSuite):
    def test_pairwise_with_a_long_fuzz(self, driver):
        pairwise_suite.fuzz(driver, random.Random(1), 10_000)


@pytest.fixture(scope="module", params=[MEMORY, THREADS])
def sanitizers(request):
    return request.param


@pytest.mark.parametrize("op", [*cases.OPS, *FILLS, "sample"])
def test_callers_share_a_pool(sanitizers, op):
    """Each op gets a new process, so that its callers also race to initialise static data."""
    if op == "sample":
        calls = [sample_suite.random_call(cases.generator(op), cases.FLOATS[0], 40, 5001)]
    else:
        calls = fill_cases.large(op) if op in FILLS else (call for call, _ in cases.split(op))
    with start(build.with_sanitizers(sanitizers)) as driver:
        for call in calls:
            assert driver.run(call, threads=4, callers=3).scheduled > 0, str(call)


def test_callers_of_attention_share_a_pool(sanitizers):
    with start(build.with_sanitizers(sanitizers)) as driver:
        for case, _ in attention_suite.shared_cases():
            assert case.run(driver, threads=4, callers=3).scheduled > 0, str(case)


def test_callers_of_top_k_share_a_pool(sanitizers):
    with start(build.with_sanitizers(sanitizers)) as driver:
        for rows, length in top_k_suite.SHARED:
            x = rows_to_rank(length, "float32")[:rows]
            assert top_k_suite.run(driver, x, 70, threads=4, callers=3)[1] > 0


@pytest.mark.parametrize("op", pairwise.OPS)
def test_callers_of_pairwise_share_a_pool(sanitizers, op):
    with start(build.with_sanitizers(sanitizers)) as driver:
        for rows, columns, _ in pairwise_suite.SHARED:
            case = pairwise.distances(op, rows, columns)
            assert pairwise_suite.run(driver, case, threads=4, callers=3).scheduled > 0


def test_planner(sanitizers):
    program = build.with_sanitizers(sanitizers, "planner_load")
    report = subprocess.check_output([program, "4", "100000"], text=True)
    strategies = {line.split()[0] for line in report.splitlines()}
    assert strategies >= {"tiny", "resident", "streamed", "split", "split_columns"}
    assert strategies >= {"fill", "byte_fill", "sample", "split_sample", "split_search"}
    assert strategies >= {"short_top_k", "top_k", "split_top_k", "pairwise", "split_pairwise"}


@pytest.mark.skipif(not X86_64, reason="only x86-64 has two instruction sets")
def test_avx2_code_stays_in_its_namespace():
    """If another object defined the same symbol, the linker could pick the AVX2 copy, and a
    processor without AVX2 would run it."""
    objects = list(build.with_sanitizers(MEMORY).parent.glob("cpu/*/*avx2.dir/**/*.o"))
    listing = subprocess.check_output(
        ["nm", "--defined-only", "--extern-only", *objects], text=True
    )
    symbols = [line.split() for line in listing.splitlines()]
    functions = [fields[2] for fields in symbols if len(fields) == 3 and fields[1] in "TW"]
    assert functions
    assert [name for name in functions if "4avx2" not in name] == []
