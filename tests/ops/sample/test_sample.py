"""Which tokens sample keeps, compared with a reference that sorts, and which of them it draws."""

from functools import partial

import _jax_metal_ops as native
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_metal_ops as jmo
from jax_metal_ops._src.cases import oracles
from jax_metal_ops._src.ops.sample import sampling
from tests import data
from tests.backends import enable_x64, property_test
from tests.reference import assert_same_bits
from tests.strategies import SPLIT, STREAMED

KEY = np.uint32([12, 34])


def with_cutoffs(x, temperature, top_p, *, top_k, min_p=None, implementation):
    """As `jmo.sample`, but this also gives the least logit that each row keeps."""
    filters = sampling.Filters(temperature, top_k, top_p, min_p)
    return sampling.draw(jax.random.wrap_key_data(KEY), x, filters, implementation)


def compare(backend, x, temperature=1.0, top_k=None, top_p=None, min_p=None, strategy=None):
    values, actual = backend.run(
        with_cutoffs, x, temperature, top_p, top_k=top_k, min_p=min_p, strategy=strategy
    )
    kept = np.float64(x) >= values[..., 1:]
    # In f32, a mass within a few roundings of top_p or min_p may fall on either side of it.
    least, most = (
        oracles.support(
            x,
            temperature,
            top_k,
            None if top_p is None else top_p + slack,
            None if min_p is None else np.minimum(min_p * (1 - 4 * slack), 1),
        )
        for slack in (-1e-6, 1e-6)
    )
    assert (least <= kept).all() and (kept <= most).all()
    assert actual.dtype == np.int32
    np.testing.assert_array_equal(actual, oracles.sample(KEY, x, kept, temperature))
    return kept


FILTERS = [{}, dict(top_k=7), dict(top_p=0.9), dict(temperature=2.5, top_k=50, top_p=0.6)]


@pytest.mark.parametrize(
    "shape, dtype, tuning",
    [
        ((9, 1), "float32", {}),
        ((2, 9, 3), "float32", {}),
        ((9, 64), "bfloat16", {}),
        ((5, 1001), "float16", {}),
        ((3, 3301), "float32", STREAMED),
        ((3, 3301), "bfloat16", SPLIT),
        ((1, 9000), "float32", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_support_and_draw(backend, shape, dtype, tuning, options):
    native.override_tuning(tuning)
    strategy = "split_sample" if tuning is SPLIT and backend.is_gpu else None
    compare(backend, data.values(shape, dtype), strategy=strategy, **options)


@pytest.mark.parametrize("shape", [(1, 50257), (33, 128256)])
@pytest.mark.parametrize("spread, offset", [(1 / 3, 0), (1, -110)])
def test_whole_vocabularies(backend, shape, spread, offset):
    if backend.is_emulated or (backend.name == "xla" and shape[0] > 1):
        pytest.skip("too slow at this size")
    rows = shape[0] if backend.is_gpu else min(shape[0], 3)
    for options in FILTERS[1:]:
        compare(backend, data.values((rows, shape[1])) * np.float32(spread) + offset, **options)


@property_test
def test_ties_and_infinities_anywhere(backend, source):
    numbers = st.sampled_from([-np.inf, -3e38, -2, -0.0, 0, 1e-30, 1, 1 + 2**-23, 3e38, np.inf])
    x = np.float32(source.draw(st.lists(numbers, min_size=12, max_size=12))).reshape(4, 3)
    temperature = source.draw(st.sampled_from([0.0, 1e-30, 1.0, 1e30]))
    top_p = source.draw(st.sampled_from([1e-5, 0.4, 0.7, 0.99]))
    compare(backend, x, temperature, source.draw(st.sampled_from([1, 2])), top_p)


@pytest.mark.parametrize("row", [[1e38, 0], [2e38, -2e38]], ids=str)
@pytest.mark.parametrize("temperature", [1e38, 3e38])
def test_a_temperature_whose_reciprocal_is_subnormal(backend, row, temperature):
    compare(backend, np.tile(np.float32(row), (500, 1)), temperature)


def test_a_python_integer_past_int32_as_a_real_number():
    x = np.float32([[0, 2**40]] * 50)
    assert_same_bits(jmo.sample(KEY, x, temperature=2**40), jmo.sample(KEY, x / 2**40))
    assert_same_bits(jmo.softmax(x / 2**80, scale=2**40), jmo.softmax(x / 2**40))


def test_ties_at_a_cutoff_are_kept(backend):
    x = np.float32([[3, 1, 2, 2, 2, 0, -np.inf]])
    assert compare(backend, x, top_k=2).sum() == compare(backend, x, top_p=0.5).sum() == 4
    assert compare(backend, x, top_k=99).sum() == 6


def test_top_p_applies_to_what_top_k_leaves(backend):
    x = np.log(np.float32([[0.3, 0.25, 0.2, 0.15, 0.06, 0.04, 1e-30]]))
    assert compare(backend, x, top_p=0.5).sum() == 2
    assert compare(backend, x, top_k=2, top_p=0.5).sum() == 1
    assert backend.run(with_cutoffs, x, 1.0, 1.0, top_k=None)[0][0, 1] <= x.min()


@pytest.mark.real_xla
def test_settings_for_each_row(backend):
    temperature, top_p = np.float32([0, 0.5, 1, 2, 9]), np.float32([0.9, 0.01, 0.5, 0.99, 0.3])
    compare(backend, data.values((5, 1001), "float16"), temperature, top_p=top_p)


def test_temperature_zero_is_argmax(backend):
    x = np.round(data.values((5, 1001), "float16"))
    actual = backend.run(jmo.sample, KEY, x, temperature=0, top_k=5, top_p=0.3)
    np.testing.assert_array_equal(actual, x.argmax(-1))


@pytest.mark.parametrize("length", [3, 1001])
def test_special_rows(backend, length):
    x, _ = data.special_lines(length)
    for options in (FILTERS[0], FILTERS[3], dict(temperature=0.0)):
        assert not compare(backend, np.float16(x), **options)[np.isnan(x).any(-1)].any()


def test_traced_arguments_out_of_range(backend):
    x = data.values((9, 64), "bfloat16")
    temperature = np.float32([-1, np.nan, np.inf, 1, 1, 1, 1, 1, 1])
    top_p = np.float32([1, 1, 1, np.nan, 0, -5, -np.inf, 7, 1])
    actual = backend.run(jmo.sample, KEY, x, temperature=temperature, top_p=top_p)
    assert (actual[:4] == -1).all()
    np.testing.assert_array_equal(x[np.arange(4, 7), actual[4:7]], x[4:7].max(-1))
    np.testing.assert_array_equal(actual[7:], backend.run(jmo.sample, KEY, x)[7:])


@pytest.mark.parametrize("options", [{}, dict(temperature=3.0, top_k=9, top_p=0.9)])
def test_frequencies(backend, options):
    import scipy.stats  # At the top of the file, it would slow down the start of every worker.

    row, draws = data.values(12) / 3, 400 if backend.is_emulated else 40_000
    drawn = backend.run(jmo.sample, KEY, np.tile(row, (draws, 1)), **options)
    kept = oracles.support(row, **options)
    masses = np.exp(np.float64(row[kept]) / options.get("temperature", 1))
    counts = np.bincount(drawn, minlength=12)
    assert not counts[~kept].any()
    assert scipy.stats.chisquare(counts[kept], draws * masses / masses.sum()).pvalue > 0.001


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.usefixtures("kernels_by_default")
def test_with_no_filter_it_is_categorical(impl):
    key, x = jax.random.key(5, impl=impl), data.values((50, 300)) / 3
    np.testing.assert_array_equal(jmo.sample(key, x), jax.random.categorical(key, x))
    kept = oracles.support(x, 1.0, 20, 0.5)
    expected = jax.random.categorical(key, np.where(kept, x, -np.inf))
    np.testing.assert_array_equal(jmo.sample(key, x, top_k=20, top_p=0.5), expected)


@pytest.mark.parametrize("length", [4, 16])
@pytest.mark.usefixtures("kernels_by_default")
def test_another_kind_of_key_under_debugging(length):
    key, x = jax.random.key(5, impl="rbg"), np.arange(length, dtype=np.float32)
    with jax.disable_jit(), jax.debug_nans(True):
        assert jmo.sample(key, x, top_k=1, top_p=0.5) == length - 1


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 2, None), (0, 1, 0), (None, None, 0)])
def test_vmap(backend, in_axes):
    def function(key, x, temperature, implementation=None):
        return jmo.sample(key, x, temperature=temperature, top_p=0.9, implementation=implementation)

    stacks = np.uint32([[1, 2], [3, 4]]), data.values((2, 9, 64), "bfloat16"), np.float32([1, 4])
    actual, entries = backend.run_mapped(function, stacks, in_axes)
    for i, (key, x, temperature) in enumerate(entries):
        kept = oracles.support(x, temperature, top_p=0.9)
        np.testing.assert_array_equal(actual[i], oracles.sample(key, x, kept, temperature))


def test_nothing_is_sorted(backend):
    function = partial(jmo.sample, KEY, top_k=5, top_p=0.5, implementation=backend.name)
    text = jax.jit(function).lower(data.values((2, 99))).as_text(debug_info=False)
    assert "stablehlo.sort" not in text and "chlo.top_k" not in text


@pytest.mark.usefixtures("kernels_by_default")
def test_other_dtypes_and_empty_arrays():
    assert jmo.sample(KEY, np.int32([1, 900, 3])) == 1
    assert jmo.sample(KEY, np.zeros((0, 5))).shape == (0,)
    np.testing.assert_array_equal(jmo.sample(KEY, np.zeros((2, 0))), [-1, -1])
    with enable_x64():
        x = np.float64([1, 1 + 1e-12, 1 - 1e-12])
        assert jmo.sample(KEY, x, top_k=1) == jmo.sample(KEY, x, top_p=0.1) == 1


def test_it_works_inside_grad():
    x = np.float32([0, 50, 0])
    gradient = jax.grad(lambda x: x[jmo.sample(KEY, x, temperature=x[0] + 1)])(x)
    np.testing.assert_array_equal(gradient, [0, 1, 0])


@pytest.mark.parametrize(
    "changes, error, cause",
    [
        (dict(temperature=-1), ValueError, "temperature must be finite and at least 0"),
        (dict(temperature=np.float32([1, np.nan])), ValueError, "temperature must be"),
        (dict(temperature=1e39), ValueError, "temperature must be finite"),
        (dict(temperature=np.ones(3)), ValueError, "does not broadcast to the rows"),
        (dict(top_p=0), ValueError, r"top_p must be in \(0, 1\]"),
        (dict(top_p=1.01), ValueError, r"top_p must be in \(0, 1\]"),
        (dict(top_k=-2), ValueError, "top_k must be at least 1"),
        (dict(top_k=-(2**70)), ValueError, "top_k must be at least 1"),
        (dict(top_k=np.int32([5, -7])), ValueError, "top_k must be at least 1"),
        (dict(top_k=2.5), TypeError, "top_k must be an integer"),
        (dict(top_k=np.float32([1, 2])), TypeError, "top_k must be an integer"),
        (dict(top_k=[1, 2]), TypeError, "top_k requires"),
        (dict(top_k=np.int32([1, 2, 3])), ValueError, "top_k of shape"),
        (dict(min_p=-0.1), ValueError, r"min_p must be in \[0, 1\]"),
        (dict(min_p=np.float32([0, np.nan])), ValueError, r"min_p must be in \[0, 1\]"),
        (dict(min_p=np.zeros(3)), ValueError, "min_p of shape"),
        (dict(logits=np.float32(1)), ValueError, "need a last axis"),
        (dict(logits=np.ones(3, bool)), TypeError, "dtype bool"),
        (dict(key=np.uint32([KEY] * 3)), ValueError, "a single key, or one for each row"),
    ],
)
def test_bad_arguments(changes, error, cause):
    with pytest.raises(error, match=cause):
        jmo.sample(**dict(key=KEY, logits=np.zeros((2, 3))) | changes)
