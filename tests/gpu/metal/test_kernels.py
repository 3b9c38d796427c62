"""Runs the MSL check on the exact source that the runtime gives Metal, for every op and dtype."""

import contextlib
import itertools
import math
import re

import _jax_metal_ops as native
import pytest

from tests.ffi import formulas, pairwise
from tests.gpu.metal import paths
from tests.gpu.metal.msl.check import check, clang
from tests.plans import OPS, plan, plan_attention
from tests.selection import cover

# These are all the dtypes except float64, which has no GPU type.
DTYPES = re.findall(r'\{"(\w+)", "\w+", ', (paths.ROOT / "csrc/core/dtype.h").read_text())

LAYOUTS = [
    ((1000, 8), (1,)),
    ((1000, 4001), (1,)),
    ((1000, 50_000), (1,)),
    ((1, 1 << 33), (1,)),
    ((16, 4096), (0,)),
    ((500, 1 << 16), (0,)),
    ((1 << 20, 6), (0,)),
    ((30, 40, 500), (0, 2)),
    ((30, 40, 50, 64), (0, 2)),
]


# For attention, these shapes of a query and a key take the place of the layouts above.
ATTENTION = [
    ((8, 1024, 12, 64), (8, 1024, 12, 64)),
    ((1, 4096, 8, 128), (1, 4096, 2, 128)),
    ((2, 1, 9, 64), (2, 8192, 3, 64)),
    ((1, 1 << 17, 1, 256), (1, 1 << 17, 1, 256)),
    ((3, 5, 7, 2, 1), (3, 5, 9, 2, 1)),
    ((1, 300, 6, 5), (1, 300, 1, 5)),
    ((256, 385, 4, 32), (256, 385, 4, 32)),
    ((1, 77, 2, 72), (1, 500, 1, 72)),
    ((1, 2000, 1, 200), (1, 20, 1, 200)),
]


def attention_plans(op, dtype, layout, masked):
    index = LAYOUTS.index(layout)
    query, key = ATTENTION[index]
    scores = (*query[:-3], query[-2], query[-3], key[-3])
    options = dict(
        bias=(1,) * (len(scores) - 1) + scores[-1:] if index % 2 else scores, mask=scores
    )
    options["variants"] = index % 3 == 0
    if op == "attention_gradient":
        options["bias_gradient"] = options["bias"]
    with contextlib.suppress(ValueError):
        yield plan_attention("metal", op, dtype, query, key, **options if masked else {})


# For a pairwise op, these numbers of rows, columns and fields take their place.
PAIRWISE = [
    (1000, 8, 1),
    (10_000, 10_000, 3),
    (1000, 50_000, 9),
    (1, (1 << 31) - 1, 2),
    (16, 4096, 64),
    (128, 1 << 26, 4),
    (1 << 20, 6, 5),
    (30, 500, 256),
    (5, 2, 17),
]


def pairwise_plans(op, dtype, layout, masked):
    """The dtype is that of the results. A masked variant of f32 has words of 64 bits."""
    rows, columns, fields = PAIRWISE[LAYOUTS.index(layout)]
    if dtype not in ("float32", "int32", "int64"):
        return
    is_wide = dtype == "int64" or (masked and dtype == "float32")
    widths = formulas.MIXED if is_wide else formulas.NARROW
    formula = pairwise.distances(op, 1, 1, kind=dtype[0], widths=widths, size=fields - 1).formula
    call = pairwise.described(op, formula, rows, columns, fields=fields, words=6, k=2)
    with contextlib.suppress(ValueError):
        yield native.plan("metal", *call)


def plans(op, dtype, layout, masked):
    """Yields a plan for each output dtype that the op can give."""
    if op.startswith("attention"):
        yield from attention_plans(op, dtype, layout, masked)
        return
    if op in pairwise.OPS:
        yield from pairwise_plans(op, dtype, layout, masked)
        return
    shape, axes = layout
    options = {"index": "int64" if masked or max(shape) > 1 << 31 else "int32"}
    if OPS[op].fields:
        length = min(shape[-1], 1 << 30)
        shape = (math.prod(shape[:-1]), length * 2 if op == "randint4" else length)
        axes, options = (1,), {"settings": (shape[0] if masked else 1,)}
    if op == "top_k":
        shape, axes = (math.prod(shape[:-1]), min(shape[-1], 1 << 31)), (1,)
        options = {"k": min(shape[-1], 3000 if masked else 3)}
    shapes = {"mask": shape, "scale": (1,) * len(shape)}
    if axes == (len(shape) - 1,):
        shapes["lengths"] = (*shape[:-1], 1)
    for operand in native.operands(OPS[op].target):
        if masked and operand.flagged:
            options[operand.name] = shapes.get(operand.name)
    for output in DTYPES if OPS[op].values and OPS[op].inputs else [dtype]:
        with contextlib.suppress(ValueError):
            yield plan("metal", op, dtype, shape, axes, output=output, **options)


PAIRS = [pair for pair in itertools.product(OPS, DTYPES) if any(plans(*pair, LAYOUTS[0], False))]
VARIANTS = list(itertools.product((False, True), LAYOUTS))


def distinct_launches(op, dtype, masked, layout):
    """Returns one launch of each kernel that the variant's plans use."""
    found = {each.name: each for plan in plans(op, dtype, layout, masked) for each in plan.launches}
    assert found
    return found.values()


def check_variant(op, dtype, masked, layout):
    check_launches(op, distinct_launches(op, dtype, masked, layout))


def check_launches(op, launches):
    for launch in launches:
        kernel = check(text := launch.metal_source())
        assert (kernel.name, kernel.max_threads) == (launch.name, launch.threads)
        assert not kernel.calls, "declare these inline"
        assert "#pragma unroll\n" not in text and "#pragma clang loop unroll(full)\n" in text
        # The runtime binds the constants first, and then the operands in their declared order.
        buffers = [(p.index, p.name) for p in kernel.parameters if p.attribute == "buffer"][1:]
        declared = [*enumerate((operand.name for operand in native.operands(OPS[op].target)), 1)]
        assert buffers in (declared, declared[:-1])
        assert not re.search(r"\bbfloat\b", text), "the virtual GPU of a macOS guest lacks the type"


def quick_cases():
    """Chooses a few cases in which every op, dtype and variant occurs. The slow tier has all."""
    cases = {
        frozenset(enumerate((*pair, variant))): (*pair, variant)
        for pair, variant in itertools.product(PAIRS, VARIANTS)
    }
    return [cases[chosen] for chosen in cover(list(cases), seed=0)]


QUICK = quick_cases()


def test_the_quick_cases_have_every_op_and_dtype():
    ops, dtypes, _ = map(set, zip(*QUICK, strict=True))
    assert ops == set(OPS) >= {"softmax", "min_with_index", "cross_entropy_gradient"}
    assert dtypes == set(DTYPES) >= {"bool", "float32"}


@pytest.mark.parametrize("op, dtype, variant", QUICK, ids=str)
def test_text_is_valid_in_one_variant(op, dtype, variant):
    check_variant(op, dtype, *variant)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "dtype"), PAIRS)
def test_text_is_valid_in_every_variant(op, dtype):
    for variant in VARIANTS:
        check_variant(op, dtype, *variant)


@pytest.mark.parametrize(
    "widths", [formulas.NARROW, pytest.param(formulas.MIXED, marks=pytest.mark.exhaustive)], ids=str
)
def test_every_step_of_a_formula_is_valid(widths):
    cases = [pairwise.every_step(widths, kind) for kind in "fi"]
    launches = [native.plan("metal", *case.described()).launches[0] for case in cases]
    called = set(re.findall(r"= S::(\w+)\(", "".join(each.metal_source() for each in launches)))
    assert called == {step.name for step in native.steps() if "constant" not in step.name}
    check_launches(pairwise.MAX, launches)


@pytest.mark.parametrize(
    ("op", "masked", "layout"),
    [
        pytest.param(op, *variant, marks=[pytest.mark.exhaustive] * (variant != (True, LAYOUTS[0])))
        for op in ("attention", "attention_gradient", "softmax")
        for variant in VARIANTS
    ],
    ids=str,
)
def test_an_optimizer_leaves_no_call_and_nothing_on_the_stack(op, masked, layout):
    """This clang is not Apple's compiler, but both are built on LLVM."""
    flags = ["-O2", "-Wno-everything", "-Werror=pass-failed", "-S", "-emit-llvm", "-o", "-"]
    for launch in distinct_launches(op, "bfloat16", masked, layout):
        code = clang(*flags, source=re.sub(r"\[\[.*?\]\]", "", launch.metal_source()))
        assert len(re.findall("^define ", code, re.MULTILINE)) == 1
        # The stand-in for Metal's library passes its matrices to the emulator by address.
        slots = re.findall(r"= alloca (?!.*simdgroup_float8x8|<2 x float>).*", code)
        assert not slots, launch.name


def test_every_attention_kernel_is_among_the_variants():
    names = {
        launch.name.split("_")[1]
        for op in ("attention", "attention_gradient")
        for variant in VARIANTS
        for launch in distinct_launches(op, "float32", *variant)
    }
    texts = "".join(path.read_text() for path in paths.sources("kernels/attention/*.h"))
    assert names == set(
        re.findall(r"^struct (\w+) \{(?:(?!^\};).)*static inline void run", texts, re.M | re.S)
    )


HEADERS = [path for path in paths.sources("kernels/*/*.h") if path.parent.name != "prelude"]


@pytest.mark.parametrize("header", HEADERS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_header_includes_what_it_uses(header):
    source = f'#include "kernels/prelude/metal.h"\n#include "{header}"\n'
    clang("-w", "-fsyntax-only", "-I", paths.ROOT, source=source)
