"""The values of the reductions, compared with NumPy in float64."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_metal_ops as jmo
from tests import data, reference
from tests.backends import enable_x64, on_kernels, only_on, property_test
from tests.reference import assert_close
from tests.strategies import LAYOUTS, LENGTHS, boundary_lengths, every_layout

# To test a new reduction, add its name here.
OPS = [
    *("sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "logsumexp"),
    *("argmax", "argmin", "max_with_index", "min_with_index"),
]
# The reductions keep five kinds of running state. These have one of each.
STATES = ["sum", "max", "var", "logsumexp", "max_with_index"]
inf, nan = np.inf, np.nan


def check(backend, op, x, axis=None, where=None, strategy=None):
    options = {}
    if op in ("max", "min") and where is not None:
        options["initial"] = reference.reduce(op, x.ravel()[:1], where=False).astype(x.dtype)
    actual = backend.run(getattr(jmo, op), x, axis=axis, where=where, strategy=strategy, **options)
    expected = reference.reduce(op, x, axis, where)
    length = x.size // max(np.size(reference.reduce("any", x, axis)), 1)
    size = np.max(np.abs(x.astype(np.float64)), where=np.isfinite(x.astype(np.float64)), initial=0)
    scale = {"sum": size * length**0.5 / 16, "mean": size / 16, "logsumexp": 0.1}.get(op, 0)
    ulps = 64 + (length if op == "prod" else 0)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(a, e, ulps=ulps, scale=scale)


def inputs(op, shape, dtype):
    """Values with an informative result: no product overflows, and `any` can be false."""
    x = data.values(shape, dtype)
    if op == "prod" and x.dtype != bool:
        return x | 1 if x.dtype.kind in "iu" else np.exp(x.astype(float) / 300).astype(x.dtype)
    if op in ("any", "all"):
        rare = np.random.default_rng(3).random(shape) < 3 / max(shape)
        return np.where(rare == (op == "any"), x, np.zeros_like(x))
    return x


def check_layout(backend, layout, op, dtype, masked):
    is_wide = dtype.endswith("64")
    needs_f64 = dtype == "float64" or (is_wide and op in ("mean", "var", "std", "logsumexp"))
    with enable_x64(is_wide):
        if backend.is_gpu and needs_f64:
            with pytest.raises(ValueError, match="no kernel for float64"):
                getattr(jmo, op)(np.zeros(3, dtype), implementation=backend.name)
            return
        where = data.mask(layout.shape) if masked else None
        # The layouts are sized for floats. Another dtype may reach a neighbouring strategy.
        strategy = layout.strategy if dtype in data.FLOATS else None
        check(backend, op, inputs(op, layout.shape, dtype), layout.axes, where, strategy)


@every_layout
@pytest.mark.parametrize("op", STATES)
@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("masked", [False, True])
def test_every_strategy(backend, layout, op, dtype, masked):
    check_layout(backend, layout, op, dtype, masked)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", data.DTYPES)
def test_every_op_and_dtype(backend, op, dtype):
    """Each pair has a layout of its own. The CPU kernels are quick to test, and take three."""
    start = 5 * OPS.index(op) + data.DTYPES.index(dtype)
    for place in range(start, start + len(LAYOUTS), 7 if backend.name == "cpu" else len(LAYOUTS)):
        check_layout(
            backend, LAYOUTS[place % len(LAYOUTS)].on(backend), op, dtype, masked=place % 4 < 2
        )


@every_layout
@pytest.mark.parametrize("op", OPS)
def test_special_values(backend, layout, op):
    lines, masks = data.special_lines(layout.length)
    if op == "prod":
        lines = np.where(np.isfinite(lines), np.sign(lines), lines)
    axes = tuple(axis + 1 for axis in layout.axes)
    check(backend, op, layout.batches(lines), axes, layout.batches(masks))


@every_layout
@pytest.mark.parametrize("op", ["argmax", "min_with_index"])
def test_the_first_of_many_ties_wins(backend, layout, op):
    starts = np.random.default_rng(0).integers(0, layout.length, (layout.lines, 1))
    best = np.arange(layout.length) >= starts
    lines = np.where(best, 1, 0) * (1 if op == "argmax" else -1)
    check(backend, op, layout.arrange(lines.astype(np.float32)), layout.axes)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.real_xla
def test_awkward_lengths(backend, length):
    x = np.concatenate([data.special_lines(length)[0][::3], data.values((3, length))])
    check(backend, "max_with_index", x, 1)


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min", "var", "logsumexp"])
@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("length", [17, 64, 77, 127])
@only_on("cpu")
def test_short_rows_that_share_a_vector_stay_apart(backend, op, dtype, length):
    """The rows lie far from one another, and every other row holds a special value."""
    special = data.special_lines(length)[0]
    ordinary = data.values(special.shape) + 30 * np.arange(len(special))[:, None]
    x = np.stack([special, ordinary], 1).reshape(-1, length)[:-1]
    check(backend, op, x.astype(dtype), 1)


@pytest.mark.parametrize("op", ["sum", pytest.param("argmax", marks=pytest.mark.slow)])
@on_kernels
def test_both_sides_of_each_threshold(backend, op):
    lengths = boundary_lengths(backend.name if backend.is_gpu else "metal", op, "float32")
    assert lengths
    for length in lengths:
        check(backend, op, data.values((2, length)), 1)


@pytest.mark.parametrize("op", ["sum", "argmax"])
@pytest.mark.parametrize(
    "axes", [axes for n in range(5) for axes in itertools.combinations(range(4), n)], ids=str
)
def test_every_set_of_axes_in_every_order(backend, op, axes):
    x = data.values((2, 3, 5, 4), "int32")
    check(backend, op, x, axes)
    functions = (partial(getattr(jmo, op), axis=order) for order in itertools.permutations(axes))
    assert len({str(jax.make_jaxpr(function)(x)) for function in functions}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("op", ["var", "argmin"])
def test_every_permutation_of_a_shape(backend, op):
    for shape in itertools.permutations((1, 3, 8, 33)):
        for axes in [(0,), (1,), (2,), (3,), (0, 2), (1, 3), (0, 3), (1, 2)]:
            check(backend, op, data.values(shape), axes)


@only_on("cpu")
@pytest.mark.parametrize("dtype, axis", [("bfloat16", 0), ("bfloat16", 1), ("float16", 1)])
def test_extrema_in_half_precision_with_any_signs(backend, dtype, axis):
    """Each line has one special value at its own place, among numbers of one sign or both."""
    numbers = data.values((211,))
    specials = [nan, -nan, inf, -inf, 0.0, -0.0, 1e4, -1e4, 1e-3, -1e-3]
    lines = []
    for others, special in itertools.product((numbers, 1 + numbers**2, -1 - numbers**2), specials):
        lines.append(np.where(np.eye(211, dtype=bool), special, others))
    x = np.concatenate(lines).astype(jnp.dtype(dtype))
    for op in ("max", "min"):
        check(backend, op, x if axis else x.T.copy(), (axis,))


@only_on("cpu")
@pytest.mark.parametrize("shape", [(21, 131, 2), (2, 5001, 3), (1, 70_001, 4)], ids=str)
@pytest.mark.parametrize("op, dtype", [("max_with_index", "float32"), ("var", "bfloat16")])
def test_few_columns(backend, op, dtype, shape):
    check(backend, op, data.values(shape, dtype), (1,))


def test_high_rank(backend):
    x = data.values((2,) * 12)
    check(backend, "argmax", x, tuple(range(0, 12, 2)), data.mask((2, 2, 1) * 4))
    check(backend, "sum", x, tuple(range(1, 12, 2)))


@every_layout
@pytest.mark.real_xla
def test_var_far_from_zero(backend, layout):
    x = data.values(layout.shape) + np.float32(1e6)
    actual = backend.run(jmo.var, x, axis=layout.axes)
    np.testing.assert_allclose(actual, reference.reduce("var", x, layout.axes), rtol=2e-5)


@pytest.mark.parametrize("shape, axis", [((2**25,), 0), ((2**25, 2), 0), ((2, 2**25), 1)])
@pytest.mark.backends(where=lambda backend: not backend.is_emulated)
def test_long_sums_do_not_stall(backend, shape, axis):
    assert (backend.run(jmo.sum, np.ones(shape, np.float32), axis=axis) == 2**25).all()
    tenths = np.full([min(size, 10**7) for size in shape], 0.1, np.float32)
    exact = 10**7 * float(np.float32(0.1))
    # The XLA form uses XLA's own sum, whose accuracy we do not promise.
    tolerance = 0.0625 if backend.name != "xla" else 1
    assert (abs(np.float64(backend.run(jmo.sum, tenths, axis=axis)) - exact) <= tolerance).all()


@property_test
def test_any_shape(backend, source):
    shape = tuple(source.draw(st.lists(st.sampled_from([1, 2, 3, 8, 17]), max_size=4)))
    axes = tuple(axis for axis in range(len(shape)) if source.draw(st.booleans()))
    op = source.draw(st.sampled_from(OPS))
    dtype = source.draw(st.sampled_from(["bool", "int8", "uint16", "int32", *data.FLOATS]))
    x = np.array(inputs(op, shape or (1,), dtype)).reshape(shape)
    if dtype in data.FLOATS:
        for value in source.draw(st.lists(st.sampled_from([nan, inf, -inf, 0, -0.0]), max_size=3)):
            x.flat[source.draw(st.integers(0, x.size - 1))] = value
    where = data.mask([size if source.draw(st.booleans()) else 1 for size in shape])
    check(backend, op, x, axes, where if source.draw(st.booleans()) else None)
