"""The exact texts that the runtime gives to Metal pass the check, for every op and dtype."""

import contextlib
import itertools
import math
import re

import _jax_metal_ops as native
import pytest

from tests.metal import paths
from tests.metal.msl.check import check


def names_in(header, before):
    text = (paths.ROOT / "csrc" / "core" / header).read_text()
    return re.findall(before + r'"(\w+)", "\w+", ', text)


OPS = names_in("op.h", r"rows::\w+\(")
DTYPES = names_in("dtype.h", r"\{")  # less float64, which has no GPU type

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


def plans(op, dtype, layout, masked):
    """A plan for each output dtype that the op can give."""
    shape, axes = layout
    options = {"index": "int64" if masked or max(shape) > 1 << 31 else "int32"}
    if words := 2 * native.op_info(op).fields:
        length = min(shape[-1], 1 << 30)
        shape = (math.prod(shape[:-1]), length * 2 if op == "randint4" else length)
        axes, options = (1,), {"settings": (shape[0] if masked else 1, words)}
    elif masked:
        options["mask"] = shape
    if masked and "softmax" in op and "statistics" not in op:
        options["scale"] = (1,) * len(shape)
    if masked and "softmax" in op and "statistics" not in op and axes == (len(shape) - 1,):
        options["lengths"] = (*shape[:-1], 1)
    for output in DTYPES:
        with contextlib.suppress(ValueError):
            yield native.plan("metal", op, dtype, shape, axes, output=output, **options)


PAIRS = [pair for pair in itertools.product(OPS, DTYPES) if any(plans(*pair, LAYOUTS[0], False))]
VARIANTS = list(itertools.product((False, True), LAYOUTS))


def check_variant(op, dtype, masked, layout):
    launches = [launch for plan in plans(op, dtype, layout, masked) for launch in plan.launches]
    assert launches
    for name, text in {launch.name: launch.metal_source() for launch in launches}.items():
        assert check(text).name == name
        assert not re.search(r"\bbfloat\b", text), "the virtual GPU of a macOS guest lacks the type"


def test_the_tables_are_read_whole():
    assert (
        {op for op, _ in PAIRS}
        == set(OPS)
        >= {"softmax", "min_with_index", "cross_entropy_gradient"}
    )
    assert {dtype for _, dtype in PAIRS} == set(DTYPES) >= {"bool", "float32"}


@pytest.mark.parametrize(("op", "dtype"), PAIRS)
def test_text_is_valid_in_one_variant(op, dtype):
    check_variant(op, dtype, *VARIANTS[PAIRS.index((op, dtype)) * 5 % len(VARIANTS)])


@pytest.mark.slow
@pytest.mark.parametrize(("op", "dtype"), PAIRS)
def test_text_is_valid_in_every_variant(op, dtype):
    for variant in VARIANTS:
        check_variant(op, dtype, *variant)
