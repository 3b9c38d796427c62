"""Calls of the pairwise target that are made by hand, with NumPy's answers for them."""

import dataclasses
import random

import jax
import numpy as np

from jax_metal_ops._src.compat import enable_x64
from tests.ffi import formulas
from tests.ffi.formulas import ARITHMETIC, COLUMN, NARROW, ROW, SHARED, WIDTHS, Formula

TARGET = "jax_metal_ops_pairwise"
OPS = SUM, STATISTICS, MAX, TOP_K = tuple(
    f"pairwise_{name}" for name in ("sum", "statistics", "max", "top_k")
)
# Each op, with each type of result that it takes.
KINDS = [(op, kind) for op in OPS for kind in "fi" if (op, kind) != (STATISTICS, "i")]


def result_types(op, dtype, *sizes, k=1):
    """Takes the numbers of entries, rows and results."""
    shape = (*sizes, {STATISTICS: 2, TOP_K: k}.get(op, 1))
    return [(np.dtype(dtype).name, shape), ("int32", shape)][: 1 + (op in (MAX, TOP_K))]


def described(op, formula, rows, columns, *, entries=1, fields=4, words=1, k=1):
    """Describes a call of any size to the extension, which can then plan it."""
    shapes = (entries, rows, fields), (entries, columns, fields), (1, words)
    results = result_types(op, formula.dtype, entries, rows, len(formula.results), k=k)
    attributes = dict(op=op, implementation="auto", formula=formula.encoded)
    return TARGET, [(formula.word.name, shape) for shape in shapes], results, attributes


@dataclasses.dataclass
class Case:
    op: str
    formula: Formula
    rows: np.ndarray
    columns: np.ndarray
    tables: np.ndarray
    k: int = 1
    tolerance: float = 0

    def __str__(self):
        shapes = [operand.shape for operand in self.operands]
        return f"{self.op} of {shapes} with k={self.k} and the formula {self.formula.encoded}"

    @property
    def operands(self):
        return [self.rows, self.columns, self.tables]

    @property
    def results(self):
        sizes = max(map(len, self.operands)), self.rows.shape[1], len(self.formula.results)
        return result_types(self.op, self.formula.dtype, *sizes, k=self.k)

    def described(self, encoded=None):
        numbers = self.formula.encoded if encoded is None else encoded
        attributes = dict(op=self.op, implementation="auto", formula=numbers)
        return TARGET, [(x.dtype.name, x.shape) for x in self.operands], self.results, attributes

    def call(self, implementation, *, operands=None, results=None, workspace=2**20, **changes):
        """Makes the custom call, with any changes. An attribute of None is left out."""
        types = [*(results or self.results), ("uint8", (workspace,))]
        specs = [jax.ShapeDtypeStruct(shape, dtype) for dtype, shape in types]
        attributes = dict(op=self.op, formula=np.int64(self.formula.encoded)) | changes
        attributes = {name: value for name, value in attributes.items() if value is not None}
        function = jax.ffi.ffi_call(TARGET, specs)
        return function(*(operands or self.operands), implementation=implementation, **attributes)

    def run(self, backend, strategy=None, **changes):
        with enable_x64(self.formula.widths != NARROW), backend.expecting_kernels(strategy):
            return [np.asarray(result) for result in self.call(backend.name, **changes)[:-1]]

    @np.errstate(all="ignore")
    def check(self, results):
        values, *positions = results
        # NumPy's sums are accurate only along a contiguous axis.
        pairs = self.formula.evaluate(*self.operands).swapaxes(2, 3).copy()
        tolerance = self.tolerance
        if self.op == SUM:
            expected = pairs.sum(-1, pairs.dtype, keepdims=True)
        elif self.op == STATISTICS:
            top = pairs.max(-1, keepdims=True)
            total = np.where(top == -np.inf, 0, np.exp(pairs - top).sum(-1, keepdims=True))
            # The sum is not defined if the max is +inf or NaN.
            expected = np.concatenate([top, np.where(top < np.inf, total, values[..., 1:])], -1)
            tolerance = max(tolerance, 50 * np.finfo(values.dtype).eps)
        else:
            best = pairs.argmax(-1)[..., None] if self.op == MAX else _ranked(pairs)[..., : self.k]
            np.testing.assert_array_equal(*positions, best, str(self))
            expected = np.take_along_axis(pairs, best, -1)
        if tolerance and values.dtype.kind == "f":
            np.testing.assert_allclose(values, expected, tolerance, tolerance, err_msg=str(self))
        else:
            np.testing.assert_array_equal(values, expected, str(self))


def _ranked(x):
    """Sorts positions in JAX's order, in which -NaN and -0 come below the other NaN and zero."""
    if x.dtype.kind == "f":
        bits = x.view(np.int64)
        x = np.where(bits < 0, bits ^ (2**63 - 1), bits)
    return np.argsort(~x, -1, kind="stable")


def _small(rng, *shape):
    return rng.integers(-3, 4, shape)


def distances(op, rows, columns, *, kind="f", widths=NARROW, entries=(1, 1, 1), size=2, k=5):
    """Gives two results for each pair: minus a squared distance, plus a table's entry for the
    column's label, and that times a shared factor. They are exact, and have many ties."""
    f, rng = Formula(widths), np.random.default_rng([rows, columns])
    source, prefix = ("float", "") if kind == "f" else ("int", "int_")
    total = f(f"{source}_read", f("int_input", COLUMN, size), 1, 5)
    for field in range(size):
        gap = f(f"{prefix}subtract", *(f(f"{source}_input", g, field) for g in (ROW, COLUMN)))
        total = f(f"{prefix}subtract", total, f(f"{prefix}multiply", gap, gap))
    f.giving(total, f(f"{prefix}multiply", total, f(f"{source}_input", SHARED, 0)))
    x, y = _small(rng, entries[0], rows, size), _small(rng, entries[1], columns, size)
    tables = np.insert(_small(rng, entries[2], 5), 0, -2, 1)
    # The ints fill their words, so that a sum wraps.
    x, y, tables = (
        (x * 1.0, y * 1.0, tables / 2) if kind == "f" else (x, y, tables << widths[0] - 5)
    )
    labels = rng.integers(-1, 6, (entries[1], columns, 1))
    return Case(op, f, f.words(x), f.words(y, labels), f.words(tables), min(k, columns))


def of_lines(op, lines, widths=NARROW, k=1):
    """Reduces these lines of numbers, bit for bit, by reading them from a table."""
    f, (count, length) = Formula(widths), lines.shape
    index = f("int_add", f("int_input", ROW, 0), f("int_input", COLUMN, 0))
    f.giving(f("float_read" if lines.dtype.kind == "f" else "int_read", index, 0, lines.size))
    rows, columns = length * np.arange(count)[None, :, None], np.arange(length)[None, :, None]
    return Case(op, f, f.words(rows), f.words(columns), f.words(lines.reshape(1, -1)), k)


def special_lines(op, kind, widths, count, length):
    """Each line draws from a few of the extreme values, and may end in another."""
    rng, limits = np.random.default_rng(length), np.iinfo(f"i{widths[0] // 8}")
    if kind == "f":
        choices = [-np.inf, -0.0, 0.0, 1.0, np.inf, np.nan, -np.nan]
    else:
        choices = [limits.min, limits.min + 1, -1, 0, limits.max]
    lines = [rng.choice(choices[: 1 + i % len(choices)], length) for i in range(count)]
    for line in lines[len(choices) :]:
        line[-1] = rng.choice(choices)
    return of_lines(op, np.array(lines), widths, min(7, length))


def table_reads(widths, kind="f"):
    """Reads three tables at indices far outside them. They adjoin, and fill their operand."""
    f, limits = Formula(widths), np.iinfo(f"i{widths[0] // 8}")
    index = f("int_add", f("int_input", ROW, 0), f("int_input", COLUMN, 0))
    name = "float_read" if kind == "f" else "int_read"
    f.giving(f(name, index, 0, 4), f(name, index, 4, 1), f(name, index, 5, 3))
    indices = [*range(-2, 7), limits.min, limits.max, 1 << widths[0] // 2, -1 << widths[0] // 2]
    rows, tables = np.array(indices)[None, :, None], 10 ** np.arange(8)[None]
    tables = f.words(tables.astype(f"{kind}8"))
    return Case(SUM, f, f.words(rows), f.words([[[0]]]), tables)


def every_step(widths, kind):
    """Has a result for each step that gives this type. With one column, the max is that result."""
    f, limits = Formula(widths), np.iinfo(f"i{widths[0] // 8}")
    floats = [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 1.00390625, 7.3, -20, 2**31, -(2**63), 2**64]
    floats = np.float32([*floats, np.inf, -np.inf, np.nan]).astype(np.float64)
    ints = [0, 1, -1, 2, -7, 31, 32, 33, 63, 64, 1000, -(2**20), 2**30, limits.max, limits.min, 5]
    first, second = np.indices((16, 16)).reshape(2, 1, -1, 1)
    places = np.concatenate([first, second, (first + 3 * second) % 16], -1)
    inputs = {"f": [f("float_input", ROW, i) for i in range(3)]}
    inputs["i"] = [f("int_input", ROW, 3 + i) for i in range(3)]
    if kind == "f":
        results = [f("float_constant", -1.5), f("float_read", inputs["i"][0], 0, 2)]
    else:
        results = [f("int_constant", limits.min + 1), f("int_read", inputs["i"][0], 2, 2)]
    for name, operands, result in ARITHMETIC:
        if result == kind:
            results.append(f(name, *(inputs[each][i] for i, each in enumerate(operands))))
    rows, tables = f.words(floats[places], np.array(ints)[places]), f.words([[1.5, 2.5]], [[3, 4]])
    return Case(MAX, f.giving(*results), rows, f.words([[[0]]]), tables)


@np.errstate(all="ignore")
def check_every_step(case, results):
    """A float is compared in the formula's own dtype, in which it may have overflowed."""
    expected = case.formula.evaluate(*case.operands)[0, :, 0].astype(case.formula.dtype)
    for place, actual, wanted in zip(
        case.formula.results, results[0][0, ..., 0].T, expected.T, strict=True
    ):
        name = formulas.STEPS[case.formula.steps[place][0]][0]
        if wanted.dtype.kind == "f":
            limits = np.finfo(wanted.dtype)
            np.testing.assert_allclose(actual, wanted, 16 * limits.eps, limits.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, wanted, name)


# The implementations need not agree on the last bits of these.
_INEXACT = {"divide", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "pow"}
# The CPU's scheduler joins these with their neighbours, so they are drawn more often.
_JOINED = [step for step in ARITHMETIC if step[0] in ("subtract", "multiply", "fma", "add")]
# Each point has two floats and then two ints. The tables have four of each.
_SIZES = 4, 4, 8


def random_case(rng: random.Random, *, exact=True, widths=None):
    """Draws a valid call. If it is `exact`, every float in it is a small multiple of a quarter, so
    nothing is rounded, and any implementation must give the same values as NumPy."""
    f, numbers = Formula(widths or rng.choice(WIDTHS)), np.random.default_rng(rng.getrandbits(32))
    rows, columns = rng.choice(
        [(1, 1), (2, 210), (70, 5), (rng.randint(1, 20), rng.randint(1, 20))]
    )
    entries = rng.choice([1, 2])
    shapes = (rows, 2), (columns, 2), (4,)
    shapes = [(rng.choice([1, entries]), *shape) for shape in shapes]
    operands = [f.words(_small(numbers, *shape) / 2, _small(numbers, *shape)) for shape in shapes]
    values, places = [], {"f": [], "i": []}

    def attempt(name, *arguments):
        place = f(name, *arguments)
        value = f.value_of(f.steps[place], values, *operands) if exact else None
        if exact and not _is_exact(
            name, value, [values[i] for i in arguments if name[:3] in ("max", "min")]
        ):
            f.steps.pop()
            return
        values.append(value)
        places[f.type_of(place)].append(place)

    def earlier(kind):
        return rng.choice(places[kind][-rng.choice([1, 2, 4, 99]) :])

    for group, first_int in (ROW, 2), (COLUMN, 2), (SHARED, 4):
        attempt("int_input", group, first_int + rng.randrange(2))
        attempt("float_input", group, 0)
        attempt("float_input", group, 1)
    inputs = list(places["f"])
    attempt("float_constant", rng.choice([0.0, 2.0, -0.5] if exact else [1e300, -1e-40, np.nan]))
    attempt("int_constant", rng.choice([0, 3, -(2**31)]))
    for _ in range(rng.choice([1, 5, 15, 40])):
        name, kinds, _ = rng.choice(rng.choice([_JOINED, _JOINED, formulas.STEPS[4:]]))
        arguments = [earlier(kind) for kind in kinds]
        if name.endswith("_read"):
            arguments += [rng.randrange(2) + 4 * (name == "int_read"), rng.randint(1, 3)]
        elif name == "subtract" and rng.random() < 0.7:
            arguments = rng.sample(inputs, 2)
        elif name in ("multiply", "fma") and rng.random() < 0.5:
            arguments[1] = arguments[0]
        attempt(name, *arguments)
    op, kind = rng.choice([*KINDS, (SUM, "f"), (SUM, "f")])
    f.giving(*(earlier(kind) for _ in range(rng.choice([1, 2, 5]))))
    return Case(op, f, *operands, rng.randint(1, min(columns, 9)))


@np.errstate(all="ignore")
def _is_exact(name, value, compared):
    if value.dtype.kind != "f":
        return True
    # The max and the min of two zeros may be either of them.
    if name in _INEXACT or (compared and all((x == 0).any() for x in compared)):
        return False
    return bool(((abs(value) <= 500) & (value * 4 % 1 == 0)).all())


_EDGES = [-(2**63), -(2**31) - 1, -1, 255, 256, 257, 2**31 - 1, 2**31, 2**32, 2**56, 2**63 - 1]


def fuzzed(rng: random.Random):
    """Gives a call on arbitrary bits, a changed or random encoding, and whether that is valid.

    If it is, then the call has the operands and the results that suit it.
    """
    case = random_case(rng, exact=False)
    encoded = case.formula.encoded
    if rng.random() < 0.2:
        small = [0, 0, 0, 0, 0, 1, 1, 2, 3]
        encoded = [*encoded[:2], 1, *rng.choices(small, k=1 + 4 * rng.randint(0, 2))]
    for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
        at, change = rng.randrange(len(encoded) or 1), rng.random()
        if change < 0.1 or not encoded:
            encoded[at : at + rng.choice([0, 1, 4, 999])] = rng.choice([[], [0], [0] * 4])
        elif change < 0.3:
            encoded[at] = rng.choice(_EDGES)
        else:
            near = encoded[at] ^ 1 << rng.randrange(2)
            encoded[at] = rng.choice([near, near, rng.randrange(65)])
    formula = formulas.decoded(encoded, _SIZES)
    if formula:
        case.formula = formula
        case.op = SUM if (case.op, formula.dtype.kind) == (STATISTICS, "i") else case.op
    word = case.formula.word
    case.rows, case.columns, case.tables = (
        np.frombuffer(rng.randbytes(x.size * word.itemsize), word).reshape(x.shape)
        for x in case.operands
    )
    return case, encoded, formula is not None


def check_positions(case, results):
    """Whatever a formula computes, the positions are those of different columns."""
    for positions in results[1:]:
        assert positions.min() >= 0 and positions.max() < case.columns.shape[1], str(case)
        assert np.diff(np.sort(positions)).all(), str(case)
