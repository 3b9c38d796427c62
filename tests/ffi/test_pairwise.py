"""Calls the pairwise target directly, as exported programs do.

The well-formed calls here are the format in docs/ffi.md. They must keep working as they are.
"""

import math
import random
import re
from pathlib import Path

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

from jax_metal_ops._src.compat import enable_x64
from tests.backends import CPU, on_gpus, on_kernels, only_on
from tests.ffi import formulas, pairwise
from tests.ffi.formulas import COLUMN, MIXED, NARROW, ROW, SHARED, STEPS, WIDE, WIDTHS, Formula
from tests.ffi.pairwise import MAX, STATISTICS, SUM, TOP_K, Case
from tests.ffi.test_calls import CALL_ERRORS

MANUAL = (Path(__file__).parents[2] / "docs/ffi.md").read_text()


def test_the_steps_keep_their_numbers():
    assert [(step.name, step.operands, step.result) for step in native.steps()] == STEPS


def test_the_manual_lists_every_step():
    rows = re.findall(r"^\| (\d+) \| `(\w+)` \| `([fi ]*)-> ([fi])` \|", MANUAL, re.MULTILINE)
    listed = [(int(n), (name, kinds.replace(" ", ""), result)) for n, name, kinds, result in rows]
    assert listed == list(enumerate(STEPS))


@on_kernels
@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (SUM, [[[11], [8]]]),
        (STATISTICS, [[[9, 1 + 2 * np.exp(-8)], [4, 2 + np.exp(-4)]]]),
        (MAX, [[[9], [4]], [[2], [0]]]),
        (TOP_K, [[[9, 1], [4, 4]], [[2, 0], [0, 2]]]),
    ],
)
def test_the_manuals_example(backend, op, expected):
    example = re.search(r"```\n(32, 32, 1,.*?)```", MANUAL, re.DOTALL)[1]
    encoded = [int(number) for number in re.findall(r"\d+", re.sub("#.*", "", example))]
    assert encoded == [32, 32, 1, 3, 2, 0, 0, 0, 2, 1, 0, 0, 9, 0, 1, 0, 10, 2, 2, 0]
    rows, columns = np.float32([[[1], [2]]]), np.float32([[[0], [2], [4]]])
    formula = formulas.decoded(encoded, (1, 1, 0))
    results = Case(op, formula, rows, columns, np.float32([[]]), k=2).run(backend)
    np.testing.assert_allclose([x[0, :, 0] for x in results], expected, 1e-6)


@only_on("cpu", "cuda")
@pytest.mark.parametrize("entries", [(2, 2, 2), (1, 3, 1), (3, 1, 1), (1, 1, 2)], ids=str)
@pytest.mark.parametrize(("op", "kind"), pairwise.KINDS)
def test_any_operand_may_be_shared_by_the_entries(backend, op, kind, entries):
    case = pairwise.distances(op, 5, 37, kind=kind, entries=entries)
    case.check(case.run(backend))


@only_on("cpu", "cuda")
@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_there_may_be_any_number_of_batch_axes(backend, batch):
    case = pairwise.distances(TOP_K, 5, 37, entries=(math.prod(batch), 1, math.prod(batch)))
    operands = [
        x.reshape(*np.minimum(batch, len(x)).astype(int), *x.shape[1:]) for x in case.operands
    ]
    types = [(dtype, (*batch, *shape[1:])) for dtype, shape in case.results]
    results = case.run(backend, operands=operands, results=types)
    case.check([x.reshape(case.results[0][1]) for x in results])


@on_kernels
@pytest.mark.parametrize(("widths", "kind"), [(NARROW, "f"), (MIXED, "i")], ids=str)
def test_an_index_is_clamped_to_its_table(backend, widths, kind):
    case = pairwise.table_reads(widths, kind)
    case.check(case.run(backend))


@on_kernels
@pytest.mark.slow_if_emulated
@pytest.mark.parametrize("kind", "fi")
@pytest.mark.parametrize("widths", WIDTHS, ids=str)
def test_every_step(backend, widths, kind):
    if backend.is_gpu and widths == WIDE:
        pytest.skip("GPUs have no f64 kernels")
    case = pairwise.every_step(widths, kind)
    pairwise.check_every_step(case, case.run(backend))


@only_on("cpu", "cuda")
@pytest.mark.parametrize("workspace", [0, 100, 2**20])
def test_any_workspace_will_do(backend, workspace):
    case = pairwise.distances(TOP_K, 2, 50_000)
    case.check(case.run(backend, workspace=workspace))


@on_kernels
@pytest.mark.parametrize("shape", [(0, 3, 2), (1, 0, 2)], ids=str)
def test_a_call_with_no_rows_runs_nothing(backend, shape):
    case, before = pairwise.distances(SUM, 3, 4), native.counts()
    operands = [np.zeros(shape, np.uint32), case.columns, case.tables]
    results = [("float32", (*shape[:2], 2, 1))]
    values, _ = case.call(backend.name, operands=operands, results=results)
    assert np.asarray(values).size == 0 and native.counts() == before


def assert_refused(backend, case, cause, **changes):
    before = native.counts()
    with enable_x64(True), pytest.raises(CALL_ERRORS, match=cause):
        jax.block_until_ready(case.call(backend.name, **changes))
    assert native.counts() == before


VALID = pairwise.distances(TOP_K, 3, 4, entries=(2, 2, 1), k=2)


def given(**changes):
    named = dict(rows=VALID.rows, columns=VALID.columns, tables=VALID.tables)
    return dict(operands=list((named | changes).values()))


def giving(*shape, dtype="float32", count=2):
    return dict(results=[(dtype, shape), ("int32", shape)][:count])


@on_kernels
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(op="pairwise_min"), "unknown op 'pairwise_min'"),
        (dict(op="max_with_index"), "belongs to another target"),
        (dict(formula=None), "'formula' is missing"),
        (dict(formula=np.int32(VALID.formula.encoded)), "'formula' is missing or has a wrong type"),
        (dict(operands=VALID.operands[:2]), "an operand is missing: the tables"),
        (dict(op=SUM), "the workspace must be uint8"),
        (given(rows=VALID.rows[0, 0]), "the rows .* rank must be at least 2"),
        (given(columns=VALID.columns[0]), "the columns .* rank must be 3"),
        (given(tables=VALID.tables[0]), "the tables .* rank must be 2"),
        (given(rows=np.uint64(VALID.rows)), "the rows must hold the formula's words"),
        (given(columns=np.uint16(VALID.columns)), "the columns must hold the formula's words"),
        (given(tables=np.uint8(VALID.tables)), "the tables must hold the formula's words"),
        (given(rows=VALID.rows[..., :1]), "the rows lack words"),
        (given(columns=VALID.columns[..., :2]), "the columns lack words"),
        (given(tables=VALID.tables[:, :5]), "the tables lack words"),
        (given(rows=np.zeros((2, 3, 257), "u4")), "the rows must have from 1 to 256 fields"),
        (given(columns=VALID.columns[:, :0]), "there must be 1 to 2\\^31 - 1 columns"),
        (given(columns=VALID.columns[[0, 1, 0]]), "the columns .* axis 0 must have size"),
        (given(tables=VALID.tables[[0, 0, 0]]), "the tables .* axis 0 must have size"),
        (given(tables=VALID.tables[:0]), "the tables .* axis 0 must have size"),
        (
            dict(operands=[x[None] for x in VALID.operands]) | giving(2, 2, 3, 2, 2),
            "the rows must have all the batch entries, or only one",
        ),
        (giving(1, 3, 2, 2), "axis 0 must have size"),
        (giving(3, 3, 2, 2), "axis 0 must have size"),
        (given(rows=VALID.rows[:1]) | giving(3, 3, 2, 2), "axis 0 must have size"),
        (given(rows=VALID.rows[:1]) | giving(1, 3, 2, 2), "axis 0 must have size"),
        (giving(2, 4, 2, 2), "the values .* axis 1 must have size 3"),
        (giving(2, 3, 1, 2), "an entry for each result"),
        (giving(2, 3, 2, 0), "k must be at least 1"),
        (giving(2, 3, 2, 5), "and the number of columns"),
        (given(columns=np.zeros((1, 2000, 3), "u4")) | giving(2, 3, 2, 1025), "at most 1024"),
        (giving(2, 3, 2, 2, dtype="int32"), "the values must be float32, not int32"),
        (dict(results=[VALID.results[0], ("int32", (2, 3, 2, 1))]), "the positions .* size 2"),
        (dict(results=[VALID.results[0], ("int64", (2, 3, 2, 2))]), "the positions must be int32"),
        (dict(op=MAX), "the last axis of the values does not suit the op"),
        (dict(op=STATISTICS) | giving(2, 3, 2, 1, count=1), "does not suit the op"),
    ],
)
def test_a_malformed_call_is_refused(backend, changes, cause):
    assert_refused(backend, VALID, cause, **changes)


def test_the_statistics_need_floats(on_the_cpu):
    assert_refused(CPU, pairwise.distances(STATISTICS, 3, 4, kind="i"), "the op needs floats")


@on_gpus
@pytest.mark.parametrize(
    ("op", "options", "cause"),
    [
        (SUM, dict(widths=WIDE), "no GPU kernel for float64"),
        (TOP_K, dict(widths=MIXED, kind="i"), "no GPU kernel for 64 bits"),
        (TOP_K, dict(k=129), "or for such a k"),
    ],
)
def test_a_gpu_refuses_what_only_the_cpu_takes(backend, op, options, cause):
    assert_refused(backend, pairwise.distances(op, 2, 200, **options), cause)


FLOAT, INT = [2, ROW, 0, 0], [3, COLUMN, 0, 0]


def encoding(*steps, widths=NARROW, results=(0,)):
    return [*widths, len(results), *results, *(number for step in steps for number in step)]


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        ([32, 32], "it has no header"),
        (encoding(FLOAT, widths=(16, 32)), "ints must have 32 or 64 bits"),
        (encoding(FLOAT, widths=(32, 64)), "floats must have 32 bits, or an int's"),
        (encoding(FLOAT, results=()), "it has no results"),
        (encoding(FLOAT, results=[0] * 257), "or too many"),
        ([32, 32, 200, 0, *FLOAT], "does not end with a whole step"),
        (encoding(), "does not end with a whole step"),
        (encoding(FLOAT, [8, 0, 0]), "does not end with a whole step"),
        (encoding(*[FLOAT] * 4097), "too many steps"),
        (encoding(FLOAT, results=[1]), "a result is not one of its steps"),
        (encoding(FLOAT, results=[0, -1]), "a result is not one of its steps"),
        (encoding(FLOAT, INT, results=[0, 1]), "its results differ in type"),
        (encoding(FLOAT, [len(STEPS), 0, 0, 0]), "a step is unknown"),
        (encoding([256 + 2, 0, 0, 0]), "a step is unknown"),
        (encoding(FLOAT, [8, 0, 1, 0]), "an operand is not an earlier step"),
        (encoding(FLOAT, [8, -1, 0, 0]), "an operand is not an earlier step"),
        (encoding(FLOAT, INT, [8, 0, 1, 0]), "an operand has the wrong type"),
        (encoding(FLOAT, [4, 0, 0, 1]), "an operand has the wrong type"),
        (encoding(FLOAT, [6, 0, 0, 1]), "an unused argument is not 0"),
        (encoding(FLOAT, [1, 2**31, 0, 0]), "a constant does not fit an int"),
        (encoding([2, 3, 0, 0]), "an input's group is unknown"),
        (encoding([2, ROW, 256, 0]), "an input's field is out of range"),
        (encoding([2, ROW, -1, 0]), "an input's field is out of range"),
        (encoding([2, SHARED, 4, 0]), "the tables lack words"),
        (encoding(FLOAT, INT, [4, 1, -1, 2]), "a table's start is out of range"),
        (encoding(FLOAT, INT, [4, 1, 2**63 - 1, 2]), "a table's start is out of range"),
        (encoding(FLOAT, INT, [4, 1, 0, 0]), "a table's size is out of range"),
        (encoding(FLOAT, INT, [4, 1, 0, 2**32 + 1]), "a table's size is out of range"),
        (encoding(FLOAT, INT, [4, 1, 2, 3]), "the tables lack words"),
        (encoding(FLOAT, [3, ROW, 0, 0], widths=MIXED), "must not be read as an int"),
        (encoding(FLOAT, INT, [4, 1, 0, 4], [3, SHARED, 3, 0], widths=MIXED), "read as an int"),
        (encoding(FLOAT, INT, [5, 1, 0, 3], [4, 1, 2, 2], widths=MIXED), "read as an int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_formula_is_refused(on_the_cpu, encoded, cause):
    f = Formula(MIXED if encoded[0] == 64 else NARROW)
    f.giving(f("float_input", ROW, 0))
    case = Case(SUM, f, *(np.zeros(shape, f.word) for shape in [(1, 2, 1), (1, 2, 1), (1, 4)]))
    assert formulas.decoded(encoded, (1, 1, 4)) is None
    assert_refused(CPU, case, cause, formula=np.int64(encoded))


@only_on("cpu")
def test_the_largest_formula_runs(backend):
    """It has the most steps, results and fields, and all of its values are live at once."""
    f, rng = Formula(), np.random.default_rng(0)
    values = [f("float_input", group, field) for group in range(3) for field in range(256)]
    while len(f.steps) < 4096:
        values.append(f("maximum" if len(values) % 3 else "subtract", values[-768], values[-511]))
    operands = (rng.integers(1, 9, (1, *shape, 256)) / 2 for shape in [(3,), (20,), ()])
    case = Case(TOP_K, f.giving(*values[-256:]), *map(f.words, operands), k=3)
    case.check(case.run(backend))


def run_together(backend, cases):
    """One program for all the calls compiles far sooner than a program for each."""
    with enable_x64(True), backend.expecting_kernels():
        program = jax.jit(lambda: [case.call(backend.name, workspace=0)[:-1] for case in cases])
        return jax.tree.map(np.asarray, program())


@only_on("cpu")
def test_random_formulas_give_numpys_values(backend):
    rng = random.Random(str(backend))
    cases = [pairwise.random_case(rng) for _ in range(40)]
    for case, results in zip(cases, run_together(backend, cases), strict=True):
        case.check(results)


def test_the_decoder_accepts_exactly_the_valid_encodings(on_the_cpu):
    """Each one that it accepts is planned for every device, and is run on the CPU."""
    rng, accepted = random.Random(0), []
    for _ in range(800):
        case, encoded, is_valid = pairwise.fuzzed(rng)
        if not is_valid:
            with pytest.raises(ValueError, match=r"malformed|words|read as an int"):
                native.cpu_strategy(*case.described(encoded))
            continue
        accepted.append(case)
        assert "pairwise" in native.cpu_strategy(*case.described(encoded))
        if case.formula.widths != WIDE and (case.op, case.formula.dtype) != (TOP_K, np.int64):
            assert all(native.plan(gpu, *case.described()).launches for gpu in ("metal", "cuda"))
    assert 150 < len(accepted) < 450
    for case, results in zip(accepted, run_together(CPU, accepted), strict=True):
        pairwise.check_positions(case, results)
