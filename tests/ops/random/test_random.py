"""jmo.random promises the bits of `jax.random`, so its oracle is that, on the same device."""

from functools import partial

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jax_metal_ops as jmo
from jax_metal_ops._src import compat
from jax_metal_ops._src.cases import oracles
from tests import data
from tests.backends import enable_x64, on_kernels, on_primary_backends, only_on, run_jitted
from tests.calls import raw_fill
from tests.reference import assert_close, assert_same_bits

SHAPE = (3, 347)
FLOATS = [*data.FLOATS, "float64"]


def key(seed=0):
    return jax.random.key(seed)


@pytest.mark.parametrize("dtype, clipped", [("int4", (-8, 8)), ("uint4", (0, 16))])
@on_primary_backends
def test_a_range_that_4_bits_cannot_hold_is_clipped(backend, dtype, clipped):
    actual = draw(backend, "randint", SHAPE, -99, 99, dtype)
    assert_same_bits(actual.astype(np.int32), jax.random.randint(key(), SHAPE, *clipped, np.int32))


@pytest.mark.skipif("jax_random_normal_mode" not in jax.config.values, reason="jax has no modes")
@pytest.mark.parametrize("default, mode", [("low", "high"), ("highest", None), ("high", "low")])
@pytest.mark.usefixtures("kernels_by_default")
def test_normal_follows_jaxs_mode(default, mode):
    # Only the low mode has a kernel, so this call names no implementation.
    normal = partial(jmo.random.normal, key(), SHAPE)
    jax.config.update("jax_random_normal_mode", default)
    try:
        actual, slope = jax.jvp(lambda s: normal(mode=mode, stddev=s), (1.0,), (1.0,))
        expected = np.float64(jax.random.normal(key(), SHAPE, mode=mode))
    finally:
        jax.config.update("jax_random_normal_mode", "low")
    assert_close(actual, expected)
    assert_close(slope, expected)


def draw(backend, name, *arguments, seed=0, **options):
    function = getattr(jmo.random, name)
    return backend.run(lambda key, **k: function(key, *arguments, **k), key(seed), **options)


def test_the_first_draws_of_key_zero(backend):
    expected = np.float32([0.947667, 0.9785799, 0.33229148, 0.46866846])
    assert_same_bits(draw(backend, "uniform", (4,)), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bounds", [(0, 1), (-1.3, 2.9), (5, -5)])
@pytest.mark.real_xla
def test_uniform(backend, dtype, bounds):
    with backend.holding(dtype):
        actual = draw(backend, "uniform", SHAPE, dtype, *bounds, seed=2**31 - 7)
        assert_same_bits(actual, jax.random.uniform(key(2**31 - 7), SHAPE, dtype, *bounds))


def in_every_dtype(module, key, low, high, **options):
    return [module.uniform(key, SHAPE, dtype, low, high, **options) for dtype in data.FLOATS]


@pytest.mark.also_on_arm64
def test_uniform_rounds_as_xla_does_on_this_processor(backend):
    ours = jax.jit(partial(in_every_dtype, jmo.random, implementation=backend.name))
    theirs = jax.jit(partial(in_every_dtype, jax.random))

    @given(*[st.floats(-1000, 1000, width=16)] * 2)
    @example(-1.3, 2.9)
    @example(0.1, 0.7)
    @example(-0.0, -1)
    @example(-0.0, 1)
    @example(2**-24, 1500)  # The sum is inexact in f32, and the product often lies on a tie.
    def holds(low, high):
        arguments = np.uint32([0, 7]), np.float32(low), np.float32(high)
        with backend.expecting_kernels():
            actual = jax.block_until_ready(ours(*arguments))
        jax.tree.map(assert_same_bits, actual, theirs(*arguments))

    holds()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@only_on("cpu", "metal")
def test_uniform_rounds_as_xla_would_on_another_processor(backend, request, dtype, fused):
    """These kernels fuse a product and a sum only if XLA does so on the processor."""
    native.override_fusing(fused)
    request.addfinalizer(partial(native.override_fusing, None))
    u = oracles.unit((0, 0), oracles.indices(SHAPE), dtype)
    for low, high in np.array([(-1.3, 2.9), (2**-24, 1500), (-(2**-24), 1500)], dtype):
        product = u * float(high - low)
        expected = (product if fused else np.float64(product.astype(dtype))) + float(low)
        actual = draw(backend, "uniform", SHAPE, dtype, minval=low, maxval=high)
        assert_same_bits(actual, expected.astype(dtype))


def test_a_raw_key_follows_the_default_generator():
    """The raw keys of these two generators have one shape, so only the setting tells them apart."""
    raw, draws = np.arange(4, dtype=np.uint32), []
    for generator in ("rbg", "unsafe_rbg"):
        with jax.default_prng_impl(generator):
            draws.append(jmo.random.randint(raw, (8,), 0, 1000))
            assert_same_bits(draws[-1], jax.random.randint(raw, (8,), 0, 1000))
    assert not np.array_equal(*draws)


@pytest.mark.also_on_arm64
def test_normals_and_integers_on_this_processor(backend):
    def draws(module, key, **options):
        normals = [module.normal(key, (4001,), dtype, **options) for dtype in data.FLOATS]
        return module.randint(key, SHAPE, -5, 100_003, **options), normals

    integers, normals = backend.run(partial(draws, jmo.random), np.uint32([0, 7]))
    expected = jax.jit(partial(draws, jax.random))(np.uint32([0, 7]))
    assert_same_bits(integers, expected[0])
    for actual, wanted in zip(normals, expected[1], strict=True):
        assert_close(actual, np.float64(wanted), ulps=4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.real_xla
def test_normal(backend, dtype):
    shape = (4001,) if backend.is_emulated else (10**6,)
    with backend.holding(dtype):
        actual = draw(backend, "normal", shape, dtype)
        expected = jax.random.normal(key(), shape, dtype)
    assert np.isfinite(actual).all()
    assert_close(actual, np.float64(expected), ulps=4)


@on_kernels
def test_normals_can_have_the_true_tails(backend):
    """Newer versions of JAX draw accurate tails. This tests that setting on any version."""
    settings = [0, 0, 0, np.float32(1), False, True]
    actual = backend.run(partial(raw_fill, "normal", (8001,), "float32", settings))
    u = oracles.unit((0, 0), oracles.indices((8001,)), np.float32)
    assert_close(actual, scipy.special.ndtri(u + 2.0**-25), ulps=4)


def test_the_extreme_normals_are_finite(backend):
    """bf16 has only 128 draws, so a small array reaches both ends. f32 needs a far larger one."""
    assert len(np.unique(np.float32(draw(backend, "normal", (4001,), "bfloat16")))) == 128
    if not backend.is_emulated and backend.name != "xla":
        z = draw(backend, "normal", (2 * 10**7,))
        assert 5 < z.max() < 5.5 and 5 < -z.min() < 5.5


def test_mean_and_stddev(backend):
    mean = np.float32([[-1], [0], [50]])
    actual = draw(backend, "normal", SHAPE, mean=mean, stddev=3)
    assert_close(actual, mean + 3 * np.float64(jax.random.normal(key(), SHAPE)), ulps=6, scale=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name, options", [("uniform", {"maxval": 90}), ("normal", {"stddev": 40})])
def test_integer_valued(backend, name, options, dtype):
    plain = draw(backend, name, SHAPE, dtype, **options)
    whole = draw(backend, name, SHAPE, dtype, **options, integer_valued=True)
    assert_same_bits(whole, np.rint(np.float32(plain)).astype(plain.dtype))


@pytest.mark.parametrize(
    "dtype, bounds",
    [
        (
            "int32",
            [(0, 10), (-5, 3), (-(2**31), 2**31 - 1), (7, 7), (9, 2), (0, 100_003), (0.5, 9.5)],
        ),
        ("uint32", [(0, np.uint32(2**32 - 1)), (-4, 1000)]),
        ("int8", [(-128, 128), (-1000, 1000), (3, 100)]),
        ("uint8", [(0, 256), (10, 21)]),
        ("int16", [(-300, 301)]),
        ("uint16", [(0, 65536)]),
        ("int64", [(-(2**63), 2**63 - 1), (-3, 10**6), (0, 2**40 + 1)]),
        ("uint64", [(5, 1000)]),
    ],
)
def test_randint(backend, dtype, bounds):
    def function(key, low, high, **options):
        return jmo.random.randint(key, SHAPE, low, high, dtype, **options)

    with backend.holding(dtype):
        for low, high in bounds:
            expected = jax.random.randint(key(), SHAPE, low, high, dtype)
            assert_same_bits(backend.run(function, key(), low, high), expected)


def test_randint_over_a_whole_dtype(backend):
    with backend.holding("int64"):
        actual = draw(backend, "randint", SHAPE, 0, 2**32, "uint32")
        assert_same_bits(actual, jax.random.randint(key(), SHAPE, 0, 2**32, "uint32"))


@pytest.mark.parametrize("dtype, low", [("int4", -8), ("uint4", 0)])
def test_four_bit_draws_take_all_values_independently(backend, dtype, low):
    values = draw(backend, "randint", (8000,), low, low + 16, dtype)
    assert values.dtype == jnp.dtype(dtype)
    assert_same_bits(np.int32(values), jax.random.randint(key(), (8000,), low, low + 16, "int32"))
    assert len(set(map(tuple, np.int32(values).reshape(-1, 2)))) == 256


@pytest.mark.parametrize(
    "calls, shape, bound_shape, packed",
    [
        (1, (), (), True),
        (1, (3, 347), (), True),
        (3, (2,), (), True),
        (3, (2, 347), (), True),
        (2, (3, 70), (3, 1), True),
        (3, (347,), (), False),
        (1, (2, 35), (2, 1), False),
        (1, (2, 6), (6,), False),
    ],
)
def test_four_bit_draws_are_packed_where_no_byte_is_shared(
    backend, calls, shape, bound_shape, packed
):
    def function(keys, high, module=jmo.random, dtype="int4", **options):
        return jax.vmap(lambda key: module.randint(key, shape, -7, high, dtype, **options))(keys)

    keys = jax.random.split(key(), calls)
    high = np.int32(6 - np.arange(np.prod(bound_shape)).reshape(bound_shape))
    actual = backend.run(function, keys, high)
    assert_same_bits(np.int32(actual), function(keys, high, jax.random, "int32"))
    text = jax.jit(partial(function, implementation=backend.name)).lower(keys, high).as_text()
    assert ('"randint4"' in text) == (packed and compat.FFI_TAKES_NIBBLES and backend.name != "xla")


@pytest.mark.parametrize("first", [7, 2**32 - 101])
def test_four_bit_draws_from_an_odd_index(backend, first):
    def function(words, **options):
        settings = [first, tuple(words), tuple(words), 0, 16, 0, 255]
        return raw_fill("randint4", (1001,), jnp.uint4, settings, **options)

    words = np.uint32([1, 2])
    expected = oracles.bits(words, oracles.indices((1001,), first), 32) % 16
    np.testing.assert_array_equal(np.uint8(backend.run(function, words)), expected)


@pytest.mark.parametrize("bound_shape", [(3, 1), (37,), (3, 37)])
def test_bounds_broadcast(backend, bound_shape):
    high = np.int32(5 + abs(data.values(bound_shape)) * 100)
    expected = jax.random.randint(key(), (3, 37), 2, high)
    assert_same_bits(draw(backend, "randint", (3, 37), 2, high), expected)
    assert_same_bits(jmo.random.randint(key(), (3, 37), 2, high), expected)
    expected = jax.random.uniform(key(), (3, 37), maxval=high)
    assert_same_bits(draw(backend, "uniform", (3, 37), maxval=high), expected)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("shape", [(), (2, 35)])
def test_vmap_over_typed_and_raw_keys(backend, make_key, shape):
    def both(module, keys, highs, **options):
        def one(key, high):
            return (
                module.uniform(key, shape, maxval=high, **options),
                module.randint(key, shape, 0, high, **options),
            )

        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(keys, highs)

    arguments = jax.random.split(make_key(0), 3), np.int32([5, 50])
    actual = backend.run(partial(both, jmo.random), *arguments)
    jax.tree.map(assert_same_bits, actual, run_jitted(partial(both, jax.random), *arguments))


@pytest.mark.parametrize("impl, partitionable", [("rbg", True), ("threefry2x32", False)])
@pytest.mark.usefixtures("kernels_by_default")
def test_other_keys_are_left_to_xla(impl, partitionable):
    other = jax.random.key(0, impl=impl)
    with jax.threefry_partitionable(partitionable):
        for name, arguments in (("uniform", ()), ("normal", ()), ("randint", (0, 99))):
            ours, theirs = (getattr(module, name) for module in (jmo.random, jax.random))
            assert_same_bits(ours(other, SHAPE, *arguments), theirs(other, SHAPE, *arguments))
            with pytest.raises(ValueError, match="partitionable Threefry"):
                ours(other, SHAPE, *arguments, implementation="cpu")
        assert len(np.unique(jmo.random.unique(other, (99,), int, 0, 10**4))) == 99


@pytest.mark.parametrize(
    "name, shape, dtype",
    [("normal", (5,), "complex64"), ("uniform", (5,), "float8_e4m3fn"), ("normal", (0, 2), float)],
)
@pytest.mark.usefixtures("kernels_by_default")
def test_draws_that_have_no_kernel(name, shape, dtype):
    actual, expected = (getattr(m, name)(key(), shape, dtype) for m in (jmo.random, jax.random))
    assert_same_bits(actual, expected)


def test_derivatives():
    def uniform(module, bounds):
        return (module.uniform(key(), SHAPE, float, *bounds) ** 2).sum()

    bounds = np.float32([1, 3])
    for derivative in (jax.grad, jax.hessian):
        actual, expected = (
            jax.jit(derivative(partial(uniform, m)))(bounds) for m in (jmo.random, jax.random)
        )
        assert_close(actual, np.float64(expected))
    slopes = jax.jacfwd(lambda v: jmo.random.normal(key(), (9,), mean=v[0], stddev=v[1]))(bounds)
    assert_close(slopes, np.stack([np.ones(9), jax.random.normal(key(), (9,))], 1))


def assert_distinct_within(values, low, high):
    numbers = np.asarray(values).astype(np.float64 if values.dtype.kind in "fV" else object).ravel()
    assert len(set(numbers)) == numbers.size
    assert low <= min(numbers) and max(numbers) < high


@pytest.mark.parametrize(
    "dtype, low, high, count",
    [
        ("float32", -5, 5, 2000),
        ("float16", 0, 1000, 500),
        ("int32", -(2**31), 2**31, 2000),
        ("uint8", 0, 256, 200),
        ("int64", -(2**63), 2**63, 2000),
        ("float32", -3e38, 3e38, 2000),
    ],
)
def test_unique_values_are_spread_and_shuffled(dtype, low, high, count):
    with enable_x64(dtype == "int64"):
        values = np.asarray(jmo.random.unique(key(), (2, count // 2), dtype, low, high))
    assert values.shape == (2, count // 2) and values.dtype == jnp.dtype(dtype)
    assert_distinct_within(values, low, high)
    for half in np.float64(values):
        quarters, _ = np.histogram(half, 4, (float(low), float(high)))
        assert abs(quarters - count / 8).max() < 4 * np.sqrt(count / 8)


@pytest.mark.parametrize(
    "dtype, low, high, size",
    [
        ("bfloat16", -5, 5, 33088),
        ("bfloat16", 1, 2, 128),
        ("float16", -np.inf, np.inf, 63487),
        ("float16", 0, 1e-6, 17),
        ("float32", 1 + 1e-9, 1 + 1e-6, 8),
        ("int8", -1000, 3.5, 132),
        ("int4", -8, 8, 16),
        ("bool", 0, 2, 2),
        ("uint16", 9, 2, 0),
    ],
)
def test_unique_can_give_every_value_and_no_more(dtype, low, high, size):
    if size:
        assert_distinct_within(jmo.random.unique(key(), (size,), dtype, low, high), low, high)
    with pytest.raises(ValueError, match=f"only {size} {dtype} values"):
        jmo.random.unique(key(), (size + 1,), dtype, low, high)


@settings(max_examples=10)
@given(st.floats(-1e4, 1e4), st.floats(1e-3, 1e4), st.sampled_from(data.FLOATS))
def test_unique_in_any_range(low, width, dtype):
    try:
        values = jmo.random.unique(key(), (40,), dtype, low, low + width)
    except ValueError as error:
        size = int(str(error).split("only ")[1].split()[0])
        assert size < 40
        if not size:
            return
        values = jmo.random.unique(key(), (size,), dtype, low, low + width)
    assert_distinct_within(values, low, low + width)


def test_unique_is_the_same_everywhere(backend):
    expected = jmo.random.unique(key(), (99,), "int32", -5000, 5000, implementation="xla")
    assert_same_bits(draw(backend, "unique", (99,), "int32", -5000, 5000), expected)


def test_unique_under_vmap():
    keys = jax.random.split(key(), 3)
    function = partial(jmo.random.unique, shape=(50,), dtype="bfloat16", minval=0, maxval=1)
    assert_same_bits(jax.vmap(function)(keys), np.stack([function(k) for k in keys]))


@pytest.mark.parametrize(
    "call, error, cause",
    [
        (lambda: jmo.random.uniform(0), TypeError, "unexpected PRNG key type"),
        (lambda: jmo.random.normal(jax.random.split(key())), ValueError, "accepts a single key"),
        (lambda: jmo.random.uniform(key(), (-1,)), TypeError, "nonnegative"),
        (lambda: jmo.random.uniform(key(), (2,), int), ValueError, "must be a float dtype"),
        (lambda: jmo.random.normal(key(), (2,), int), ValueError, "float or complex dtype"),
        (lambda: jmo.random.normal(key(), (2,), mean=np.ones(3)), ValueError, "broadcast"),
        (lambda: jmo.random.randint(key(), (2,), 0, 3, float), TypeError, "only accepts integer"),
        (lambda: jmo.random.unique(key(), (2,), float, 0, np.nan), ValueError, "NaN"),
        (lambda: jmo.random.unique(key(), (2,), complex, 0, 1), TypeError, "complex64"),
        (lambda: jax.jit(partial(jmo.random.unique, key(), 2, int, 0))(9), TypeError, "statically"),
    ],
)
def test_bad_arguments(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
