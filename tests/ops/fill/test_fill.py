"""The fills that draw no random numbers: full, zeros, ones, sequence, trig and sparsify."""

from functools import partial

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_metal_ops as jmo
from jax_metal_ops._src import compat
from jax_metal_ops._src.cases import oracles
from jax_metal_ops._src.cases.oracles import indices
from tests import data, plans
from tests.backends import enable_x64, on_primary_backends
from tests.calls import raw_fill
from tests.reference import assert_close, assert_same_bits
from tests.strategies import LENGTHS


@pytest.mark.parametrize("dtype", data.DTYPES)
def test_full_of_a_traced_value(backend, dtype):
    value = data.values((), dtype, seed=2)[()]
    with backend.holding(dtype):
        actual = backend.run(partial(jmo.full, (3, 347)), value, strategy=backend.named("fill"))
    assert_same_bits(actual, np.full((3, 347), value))


@pytest.mark.parametrize("length", LENGTHS)
def test_every_tail(backend, length):
    actual = backend.run(partial(jmo.sequence, length, 5, 3, dtype="uint8"))
    assert_same_bits(actual, np.uint8(5 + 3 * np.arange(length)))


def test_long_walks_and_many_launches(backend):
    native.override_tuning(dict(part_threads=32, threads=32, busy_threads=1, max_grid_threads=1024))
    assert_same_bits(backend.run(partial(jmo.sequence, 40_003)), np.arange(40_003, dtype=np.int32))


@pytest.mark.parametrize(
    "value, dtype, length, strategy",
    [
        (0, "float32", 1001, "byte_fill"),
        (-1, "int16", 1002, "byte_fill"),
        (7, "uint8", 1004, "byte_fill"),
        (True, "bool", 8, "byte_fill"),
        (-0.0, "float32", 1001, "fill"),
        (1, "int32", 1001, "fill"),
    ],
)
def test_the_devices_byte_fill_serves_where_it_can(backend, value, dtype, length, strategy):
    strategy = strategy if backend.is_gpu else backend.named("fill")
    actual = backend.run(partial(jmo.full, length, value, dtype), strategy=strategy)
    assert_same_bits(actual, np.full(length, value, dtype))


def test_metal_blits_only_whole_words_and_under_4_gib():
    def strategy(gpu, *shape):
        return plans.plan(gpu, "full", "int8", shape, (0, 1), settings=(1,), byte=1).strategy

    assert strategy("metal", 2, 1002) == strategy("cuda", 3, 1001) == "byte_fill"
    assert strategy("metal", 3, 1001) == strategy("metal", 2, 2**31 + 6) == "fill"


@pytest.mark.parametrize(
    "shape, value, dtype",
    [
        ((3, 3), True, None),
        (2, 256, bool),
        ((), 0, "float32"),
        (5, 2.5, None),
        ([2, 3], 3, None),
        (np.array([5]), np.float16(3), None),
        (5, 300, "uint8"),
        (5, np.float32(300), "uint8"),
        (5, np.float32(np.nan), "uint8"),
        (5, np.float32(1e-45), None),
        (5, -np.inf, "bfloat16"),
        ((4, 3), np.float32([[1], [2], [3], [4]]), None),
        ((4, 3), np.int8([1, 2, 3]), "float32"),
    ],
)
def test_full_is_jaxs(backend, shape, value, dtype):
    with backend.expecting_kernels():
        actual = jmo.full(shape, value, dtype, implementation=backend.name).block_until_ready()
    expected = jnp.full(shape, value, dtype)
    assert actual.weak_type == expected.weak_type
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", ["zeros", "ones"])
@pytest.mark.parametrize("dtype", [None, int, bool, "complex64", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.usefixtures("kernels_by_default")
def test_zeros_and_ones_are_jaxs(name, shape, dtype):
    actual, expected = (getattr(module, name)(shape, dtype) for module in (jmo, jnp))
    assert not actual.weak_type
    assert_same_bits(actual, expected)


def test_a_shape_may_be_a_jax_array():
    assert jmo.zeros(jnp.array([2, 3])).shape == jmo.trig((jnp.int32(2), 3)).shape == (2, 3)


def test_full_goes_to_the_device_named():
    device = jax.devices("cpu")[-1]
    assert jmo.ones(3, device=device).devices() == {device}


def test_f64_without_x64_warns_as_jax_does():
    with pytest.warns(UserWarning, match="float64"):
        assert jmo.zeros(3, np.float64).dtype == np.float32


@pytest.mark.parametrize(
    "start, step, dtype",
    [
        (0, 1, "bfloat16"),
        (0, 0.1, "float32"),
        (-7.25, 1 / 3, "float16"),
        (1e9, -np.pi, "float32"),
        (2**24, 1, "float32"),
        (0.1, 0.7, "float64"),
        (100, 3, "int8"),
        (2**32 - 5, -(2**20), "uint32"),
        (-(2**62), 2**51 + 1, "int64"),
    ],
)
@pytest.mark.real_xla
def test_a_sequence_is_rounded_once(backend, start, step, dtype):
    length = 3001 if backend.is_emulated else 10**6
    with backend.holding(dtype):
        actual = backend.run(partial(jmo.sequence, length, start, step, dtype=dtype))
    expected = oracles.sequence(indices((length,)), start, step)
    if dtype == "float64":
        return assert_close(actual, expected, ulps=1)
    if not jnp.issubdtype(actual.dtype, jnp.floating):
        return assert_same_bits(actual, expected.astype(dtype))
    # Where the oracle lies within its own error of a tie, either neighbour is right.
    with np.errstate(over="ignore"):
        low, high = (
            (expected.astype(float) * (1 + e)).astype(actual.dtype) for e in (-1e-13, 1e-13)
        )
    assert ((actual == low) | (actual == high)).all()


def test_an_f16_sequence_is_not_rounded_through_f32(backend):
    """Each value lies just off a tie between two f16, and f32 would round it onto the tie."""
    actual = backend.run(partial(jmo.sequence, 8, 2049 + 2**-20, 2.0, dtype="float16"))
    np.testing.assert_array_equal(actual, 2050 + 2 * np.arange(8))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_a_sequence_overflows_only_where_its_terms_do(backend, dtype):
    unit = 2.0 ** (jnp.finfo(dtype).maxexp - 2)
    with backend.holding(dtype):
        actual = backend.run(partial(jmo.sequence, 5, -3 * unit, 2 * unit, dtype=dtype))
    np.testing.assert_array_equal(np.float64(actual) / unit, [-3, -1, 1, 3, np.inf])


STOPS = [
    ((3, -1, 1), [3, 2, 1]),
    ((0, 2, 7), [0, 2, 4, 6]),
    ((5, 1, 5), [5]),
    ((0.0, 0.1, 0.3), [0, 0.1, 0.2, 0.3]),
    ((1.0, -0.25, 0.3), [1, 0.75, 0.5]),
    ((0, 2, 4.5), [0, 2, 4]),
    ((-(2**31), 2**31 - 1, 2**31 - 1), [-(2**31), -1, 2**31 - 2]),
    ((0, 1, np.uint32(3 * 10**9)), range(41)),
    ((2, -3, -5), [2, -1, -4]),
    ((-4, 3, np.uint32(3)), [-4, -1, 2]),
    (tuple(np.float16([0, 0.3, 0.9])), np.float16(0.3) * np.arange(4)),
    ((0.0, 1.0, np.inf), range(41)),
    ((-(2.0**127), 2.0**127, 2.0**127), [-(2.0**127), 0, 2.0**127]),
]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("numbers, cycle", STOPS)
def test_a_sequence_begins_again_after_stop(backend, numbers, cycle, traced):
    def function(*given, implementation):
        start, step, stop = given or numbers
        return jmo.sequence(41, start, step, stop=stop, implementation=implementation)

    actual = backend.run(function, *(numbers if traced else ()))
    assert actual.dtype == jnp.result_type(*numbers[:2])
    assert_close(actual, np.resize(cycle, 41), ulps=1)


def test_a_python_integer_past_int32_beside_a_traced_one(backend):
    function = partial(jmo.sequence, 4, step=1, stop=2**31 + 2, dtype="uint32")
    assert (backend.run(function, np.uint32(2**31)) - 2**31).tolist() == [0, 1, 2, 0]


@on_primary_backends
@given(
    st.sampled_from([0, -(2**31), 2**31, 2**32, -(2**63), 2**63, 2**70]),
    st.sampled_from([1, -1, 2**30, -(2**31), 2**33, 2**65]),
    st.integers(0, 9),
    st.sets(st.sampled_from(["start", "step", "stop"]), min_size=1),
    st.booleans(),
)
def test_a_cycle_of_any_integers(backend, near, step, steps, traced, x64):
    numbers = dict(start=near - 2, step=step, stop=near - 2 + steps * step + step // 2 * (step > 0))
    kinds = [np.int32, np.uint32, *[np.int64, np.uint64] * x64]
    arrays = {
        name: kind(numbers[name])
        for kind in reversed(kinds)
        for name in traced
        if np.iinfo(kind).min <= numbers[name] <= np.iinfo(kind).max
    }
    with enable_x64(x64):
        actual = backend.run(partial(jmo.sequence, 12), **numbers | arrays, dtype="uint32")
    assert actual.tolist() == [(near - 2 + i % (steps + 1) * step) % 2**32 for i in range(12)]


def test_a_decimal_sequence_passes_through_zero(backend):
    assert backend.run(partial(jmo.sequence, 41, -1, 0.1))[10] == 0


@pytest.mark.parametrize("dtype", [*data.FLOATS, "float64"])
@pytest.mark.parametrize("fn, absolute", [("cos", False), ("sin", False), ("sin", True)])
def test_trig(backend, fn, absolute, dtype):
    with backend.holding(dtype):
        actual = backend.run(partial(jmo.trig, (3, 401), fn, absolute=absolute, dtype=dtype))
    assert_close(actual, oracles.trig(indices((3, 401)), fn, absolute), ulps=3)


@pytest.mark.parametrize("first", [2**24 - 500, 2**32 - 501, 5371151992734 - 500])
def test_indices_are_64_bits(backend, first):
    """The last range holds a whole number that is within 4e-13 of a multiple of pi."""
    i = indices((1203,), first)

    def run(op, dtype, *fields):
        return backend.run(partial(raw_fill, op, i.shape, dtype, [first, *fields]))

    expected = oracles.trig(i, "sin")
    assert_close(run("trig", "float32", 1, 0), expected, ulps=3, scale=1e-8)
    half = np.float32(0.5), np.float32(0)
    assert_close(run("sequence", "float32", 0, half, -1), i / 2, ulps=0.5)
    assert_close(run("sequence", "int32", 0, 1, 996), i % np.uint64(997))
    key = np.uint32(7), np.uint32(9)
    expected = oracles.unit(key, i, np.float32)
    assert_same_bits(run("uniform", "float32", key, 0, np.float32(1), 0), np.float32(expected))


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "uint64", "float64"])
def test_sparsify(backend, dtype):
    x = data.values((7, 149), dtype)
    with backend.holding(dtype):
        actual = backend.run(jmo.sparsify, x, start=np.int32(-3))
    assert_same_bits(actual, oracles.sparsify(indices(x.shape, 37), x))


def test_sparsify_drops_nan_and_keeps_bits(backend):
    x = np.float32([np.nan, np.inf, np.nan, -0.0, -1, 1e-45, np.nan, -np.inf])
    expected = np.float32([0, 0, np.nan, -0.0, 0, 1e-45, 0, -np.inf])
    assert_same_bits(backend.run(jmo.sparsify, x), expected)


@on_primary_backends
@given(st.lists(st.integers(0, 9), max_size=3), st.integers(-(2**70), 2**70))
def test_sparsify_at_any_shape_and_start(backend, shape, start):
    x = data.values(shape)
    expected = oracles.sparsify(indices(shape, start % 40), x)
    assert_same_bits(jmo.sparsify(x, start=start, implementation=backend.name), expected)


@pytest.mark.parametrize("length", [1, 3, 64, 69, 2501])
def test_vmap_starts_each_index_again(backend, length):
    native.override_tuning(dict(framed_from=256))
    starts, x = np.int32([4, -9, 30, 2, 1]), data.values((5, length))

    def function(start, x, **options):
        return (
            jmo.sequence(length, start, 2, stop=start + 12, **options),
            jmo.sparsify(x, start=start, **options),
            jmo.sparsify(x, **options),
        )

    actual, entries = backend.run_mapped(function, (starts, x), (0, 1))
    i = indices((length,))
    for (start, row), terms, shifted, unshifted in zip(entries, *actual, strict=True):
        assert_close(terms, oracles.sequence(i, int(start), 2, 7))
        assert_same_bits(shifted, oracles.sparsify(i + np.uint64(start % 40), row))
        assert_same_bits(unshifted, oracles.sparsify(i, row))


def test_derivatives():
    weights = data.values((2, 6))
    j = np.arange(12).reshape(2, 6) % 5

    def gradient(function, at):
        return jax.jit(jax.grad(lambda v: (function(v) ** 2 * weights).sum() / 2))(at)

    assert_close(gradient(partial(jmo.full, (2, 6)), 3.0), 3 * weights.sum(), scale=10)
    column = np.float32([[1], [2]])
    expected = column * weights.sum(1, keepdims=True)
    assert_close(gradient(partial(jmo.full, (2, 6)), column), expected, scale=10)
    line = gradient(lambda v: jmo.sequence((2, 6), v[0], v[1], stop=9.5), np.float32([1, 2]))
    assert_close(line, [((1 + 2 * j) * weights * slope).sum() for slope in (1, j)], scale=100)
    expected = oracles.sparsify(indices((2, 6)), weights * weights)
    assert_close(gradient(jmo.sparsify, weights), expected)
    assert jax.jit(jax.hessian(lambda v: (jmo.full(4, v) ** 3).sum()))(2.0) == 48


def test_full_and_sparsify_are_linear():
    g = data.values((2, 6))
    [pulled] = jax.linear_transpose(partial(jmo.full, (2, 6)), g[:, :1])(g)
    assert_close(pulled, g.sum(1, keepdims=True), scale=10)
    assert_same_bits(jax.linear_transpose(jmo.sparsify, g)(g)[0], jmo.sparsify(g))
    with pytest.raises(NotImplementedError, match=r"has no transpose; use jax\.vjp"):
        jax.linear_transpose(lambda start: jmo.sequence((2, 6), start, 0.0), 1.0)(g)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_full_and_sparsify_are_linear_in_integers_too(dtype, wrap):
    g = np.ones((2, 4), dtype)
    for value, expected in ((g[0, 0], 8), (g[0], [2] * 4), (g[:, :1], [[4], [4]])):
        [pulled] = jax.linear_transpose(wrap(partial(jmo.full, g.shape)), value)(g)
        assert_same_bits(pulled, np.array(expected, dtype))
    assert_same_bits(jax.linear_transpose(wrap(jmo.sparsify), g)(g)[0], jmo.sparsify(g))


def test_vmap_of_full(backend):
    values = data.values((5, 3, 1))
    actual, _ = backend.run_mapped(partial(jmo.full, (2, 3, 7)), [values], (1,))
    assert_same_bits(actual, np.broadcast_to(values[:, None], (5, 2, 3, 7)))


@pytest.mark.parametrize(
    "function",
    [
        lambda key, **k: jmo.full(2**20, 1.5, **k),
        lambda key, **k: jmo.sequence(2**20, stop=9, **k),
        lambda key, **k: jmo.trig(2**20, **k),
        lambda key, **k: jmo.random.uniform(key, (2**20,), "bfloat16", -3, 3, **k),
        lambda key, **k: jmo.random.normal(key, (2**20,), stddev=4, integer_valued=True, **k),
        lambda key, **k: jmo.random.randint(key, (2**20,), 0, 9, "int8", **k),
        pytest.param(
            lambda key, **k: jmo.random.randint(key, (1001, 999), 0, 9, "uint4", **k),
            marks=pytest.mark.skipif(not compat.FFI_TAKES_NIBBLES, reason="it goes through int8"),
        ),
    ],
)
@on_primary_backends
def test_a_fill_needs_no_memory_but_its_output(backend, function):
    compiled = (
        jax.jit(partial(function, implementation=backend.name)).lower(jax.random.key(0)).compile()
    )
    assert "jax_metal_ops_fill" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192


@pytest.mark.parametrize(
    "call, error, cause",
    [
        (lambda: jmo.zeros(-1), TypeError, "nonnegative"),
        (lambda: jmo.trig((2.0, 3)), TypeError, "integer"),
        (lambda: jax.jit(jmo.ones)(3), TypeError, "concrete"),
        (lambda: jmo.ones((2**40, 2**40)), ValueError, "too large"),
        (lambda: jmo.full(3, [1, 2, 3]), TypeError, "ndarray or scalar"),
        (lambda: jmo.full(3, np.ones(2)), ValueError, "Incompatible"),
        (lambda: jmo.full(3, 1j, implementation="cpu"), ValueError, "no kernel for complex64"),
        (lambda: jmo.sequence(3, 1, 0, stop=5), ValueError, "step must not be zero"),
        (lambda: jmo.sequence(3, 3, 1, stop=1), ValueError, "lead away"),
        (lambda: jmo.sequence(3, 0, 1, stop=np.nan), ValueError, "cannot step"),
        (lambda: jmo.sequence(3, 0, 0.5, dtype=int), TypeError, "step must be an integer"),
        (lambda: jmo.sequence(3, np.ones(3)), TypeError, "start must be a real scalar"),
        (lambda: jmo.sequence(3, dtype=bool), TypeError, "dtype bool"),
        (lambda: jmo.trig(3, "tan"), ValueError, "'cos' or 'sin'"),
        (lambda: jmo.trig(3, dtype=int), ValueError, "float dtype"),
        (lambda: jmo.sparsify(np.ones(3), start=0.5), TypeError, "integer"),
    ],
)
def test_bad_arguments(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
