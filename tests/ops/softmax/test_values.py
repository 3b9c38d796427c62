"""The values of softmax and log_softmax, compared with NumPy in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_metal_ops as jmo
from tests import data, reference
from tests.backends import enable_x64, on_kernels, only_on
from tests.reference import assert_close
from tests.strategies import LAYOUTS, LENGTHS, boundary_lengths, every_layout, for_each

OPS = ["softmax", "log_softmax"]
inf, nan = np.inf, np.nan


def check(backend, op, x, strategy=None, **options):
    actual = backend.run(getattr(jmo, op), x, strategy=strategy, **options)
    assert actual.dtype == x.dtype
    log = op == "log_softmax"
    assert_close(actual, reference.softmax(x, **options, log=log), scale=0.1 * log)


@every_layout
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("extras", [False, True])
def test_every_strategy(backend, layout, op, dtype, extras):
    options = dict(where=data.mask(layout.shape), scale=np.float32(-0.7)) if extras else {}
    x = data.values(layout.shape, dtype)
    check(backend, op, x, layout.strategy, axis=layout.axes, **options)


@every_layout
@pytest.mark.parametrize("op", OPS)
def test_special_values(backend, layout, op):
    x, where = map(layout.batches, data.special_lines(layout.length))
    check(backend, op, x, axis=tuple(axis + 1 for axis in layout.axes), where=where)


@only_on("cpu")
@pytest.mark.parametrize("shape", [(21, 131, 2), (2, 5001, 3), (1, 70_001, 4)], ids=str)
@pytest.mark.parametrize("op, dtype", [("softmax", "float32"), ("log_softmax", "bfloat16")])
def test_few_columns(backend, op, dtype, shape):
    check(backend, op, data.values(shape, dtype), axis=1, scale=np.float32(-0.7))


@pytest.mark.parametrize("length", LENGTHS)
def test_awkward_lengths(backend, length):
    x = np.concatenate([data.special_lines(length)[0][:8], data.values((3, length))])
    check(backend, "softmax", x)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@on_kernels
def test_both_sides_of_each_threshold(backend, dtype):
    lengths = boundary_lengths(backend.name if backend.is_gpu else "metal", "softmax", dtype)
    assert lengths
    for length in lengths:
        check(backend, "softmax", data.values((2, length), dtype))


@pytest.mark.parametrize(
    "row, where, plain, log",
    [
        ([-inf, -inf, -inf], [1, 1, 1], [nan, nan, nan], [nan, nan, nan]),
        ([1, 2, 3], [0, 0, 0], [0, 0, 0], [-inf, -inf, -inf]),
        ([-inf, 0, 5], [1, 1, 0], [0, 1, 0], [-inf, 0, -inf]),
        ([inf, 0, 1], [1, 1, 1], [nan, nan, nan], [nan, nan, nan]),
        ([-inf, 1, 1], [1, 0, 0], [nan, 0, 0], [nan, -inf, -inf]),
        ([nan, 1, 1], [1, 0, 0], [nan, 0, 0], [nan, -inf, -inf]),
        ([1, nan, inf], [1, 0, 0], [1, 0, 0], [0, -inf, -inf]),
        ([-3.4028235e38] * 3, [1, 1, 0], [0.5, 0.5, 0], [-np.log(2), -np.log(2), -inf]),
        ([3e38, -3e38, 0], [1, 1, 0], [1, 0, 0], [0, -inf, -inf]),
        ([1e8, 1e8, 0], [1, 1, 0], [0.5, 0.5, 0], [-np.log(2), -np.log(2), -inf]),
        ([0, 0, 0], [1, 1, 1], [1 / 3] * 3, [-1.0986123] * 3),
    ],
)
@pytest.mark.also_on_arm64
def test_documented_rows(backend, row, where, plain, log):
    x, where = np.float32(row), np.array(where, bool)
    assert_close(backend.run(jmo.softmax, x, where=where), np.float64(plain), ulps=4)
    assert_close(backend.run(jmo.log_softmax, x, where=where), np.float64(log), ulps=4)


def test_long_run_of_minus_infinity(backend):
    x = np.full(20_000, -inf, np.float32)
    x[-2:] = 0
    np.testing.assert_array_equal(backend.run(jmo.softmax, x), np.where(x == 0, 0.5, 0))


def test_half_precision_accumulates_in_f32(backend):
    x = np.zeros(70_000, np.float16)
    assert_close(backend.run(jmo.softmax, x), np.full(x.shape, 1 / x.size))
    assert_close(backend.run(jmo.log_softmax, x), np.full(x.shape, -np.log(x.size)))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.real_xla
def test_scales(backend, op):
    x = np.concatenate([data.values((3, 40)), np.float32([[1e10] * 40, [0, -inf] * 20])])
    for scale in (0.125, 0.3, -1.7, 0.0, 1e-30, 1e20, inf, nan):
        check(backend, op, x, scale=np.float32(scale))


@for_each([each for each in LAYOUTS if each.axes == (1,) and len(each.shape) == 2])
@pytest.mark.real_xla
def test_causal(backend, layout):
    x = data.values((2, *layout.shape), "bfloat16")
    x[:, ~np.tri(*layout.shape, dtype=bool)] = nan
    check(backend, "softmax", x, is_causal=True, scale=np.float32(0.3))


@pytest.mark.parametrize("shape", [(2, 3, 70, 70), (300, 130), (5, 1), (1, 5)])
def test_causal_with_a_mask(backend, shape):
    check(backend, "log_softmax", data.values(shape), is_causal=True, where=data.mask(shape[-1]))


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 1), (0, 2), (1, 2), None])
@pytest.mark.parametrize("shape", list(itertools.product((1, 3), (1, 5), (1, 8))), ids=str)
def test_every_way_to_broadcast_a_mask(backend, axis, shape):
    check(backend, "softmax", data.values((3, 5, 8)), axis=axis, where=data.mask(shape))


def test_mask_of_higher_rank(backend):
    x, where = data.values(8), data.mask((3, 8))
    expected = reference.softmax(np.broadcast_to(x, (3, 8)), where=where)
    assert_close(backend.run(jmo.softmax, x, where=where), expected)


def test_no_axes(backend):
    actual = backend.run(jmo.softmax, np.float32([3, inf, -inf]), axis=())
    np.testing.assert_array_equal(actual, [1, nan, nan])
    assert backend.run(jmo.softmax, np.float32(3), axis=None) == 1


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_empty(backend, shape):
    for op in (jmo.softmax, jmo.log_softmax):
        result = op(np.zeros(shape, np.float16), scale=2.0, implementation=backend.name)
        assert (result.shape, result.dtype) == (shape, np.float16)


@pytest.mark.parametrize(
    "x", [np.uint8([1, 2, 3]), np.int32([2**30, 2**30 + 1, -(2**31)]), np.uint32([2**32 - 1, 0, 5])]
)
def test_integers(backend, x):
    actual = backend.run(jmo.softmax, x)
    assert actual.dtype == np.float32
    assert_close(actual, reference.softmax(x))


@every_layout
@pytest.mark.parametrize("op", OPS)
def test_f64(backend, layout, op):
    with enable_x64(True):
        if backend.is_gpu:
            with pytest.raises(ValueError, match="no kernel for float64"):
                jmo.softmax(np.zeros(3), implementation=backend.name)
        else:
            test_every_strategy(backend, layout, op, "float64", extras=True)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, np.complex64, jnp.int4])
@pytest.mark.usefixtures("kernels_by_default")
def test_dtypes_with_no_kernel(dtype):
    x = jnp.array([[1, 2, 3], [0, 0, 1]]).astype(dtype)
    actual = jmo.softmax(x)
    assert actual.dtype == jax.nn.softmax(x).dtype
    expected = reference.softmax([[1, 2, 3], [0, 0, 1]])
    np.testing.assert_allclose(np.asarray(actual).astype(complex), expected, rtol=0.07)


def test_results_repeat_bit_for_bit(backend):
    x = data.values((2, 8192) if backend.is_emulated else (64, 32768))
    softmax = jax.jit(lambda x: jmo.softmax(x, implementation=backend.name))
    with backend.expecting_kernels():
        results = {
            np.asarray(softmax(x)).tobytes() for _ in range(4 if backend.is_emulated else 30)
        }
    assert len(results) == 1


@given(st.data())
def test_any_shape(backend, source):
    shape = tuple(source.draw(st.lists(st.sampled_from([1, 2, 3, 8, 17]), min_size=1, max_size=4)))
    axes = tuple(source.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    x = data.values(shape, source.draw(st.sampled_from(data.FLOATS)))
    for value in source.draw(st.lists(st.sampled_from([nan, inf, -inf, 6e4]), max_size=2)):
        x.flat[source.draw(st.integers(0, x.size - 1))] = value
    where = data.mask([size if source.draw(st.booleans()) else 1 for size in shape])
    check(backend, source.draw(st.sampled_from(OPS)), x, axis=axes, where=where)


@pytest.mark.also_on_arm64
def test_special_values_in_unmasked_bf16(backend):
    x = data.special_lines(100)[0].astype(jnp.bfloat16)
    check(backend, "softmax", x)
    # Rounding must not carry out of a NaN whose low bits are set.
    check(backend, "softmax", x, scale=np.uint32(0x7FFFFFFF).view(np.float32))
