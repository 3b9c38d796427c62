"""The values of top_k on every strategy, compared with a stable sort."""

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.oracles import top_k as oracle
from tests.backends import enable_x64, on_fast_kernels, on_gpus, only_on
from tests.data import rows_to_rank
from tests.strategies import groups_of

SEARCH = groups_of(64) | dict(argmax_work=0, blocks_from=2**40)
BLOCKS = SEARCH | dict(blocks_from=0, block_bytes=16)
IN_BATCHES = dict(sorted_entries=8, search_bins=64)
# Each GPU strategy, with a tuning that reaches it at any size.
TUNINGS = {"short_top_k": {}, "top_k": SEARCH, "split_top_k": BLOCKS}


def compare(backend, x, k, strategy=None):
    values, indices = backend.run(jmo.top_k, x, k=k, strategy=strategy)
    expected_values, expected_indices = oracle(x, k)
    assert (values.dtype, indices.dtype) == (x.dtype, np.int32)
    np.testing.assert_array_equal(indices, expected_indices)
    if backend.name == "xla":  # XLA may pass f16 and bf16 through f32, which changes a NaN's bits.
        values, expected_values = np.float64(values), np.float64(expected_values)
        return np.testing.assert_array_equal(values, expected_values)
    assert values.tobytes() == expected_values.tobytes()


@pytest.mark.parametrize(
    "strategy, tuning, length, k, dtype",
    [
        ("short_top_k", {}, 64, 2, "float32"),
        ("short_top_k", dict(busy_threads=0), 256, 8, "bfloat16"),
        ("short_top_k", dict(busy_threads=0), 69, 69, "float32"),
        ("short_top_k", {}, 1, 1, "int32"),
        ("short_top_k", {}, 7, 3, "float16"),
        ("short_top_k", {}, 1001, 5, "int8"),
        ("short_top_k", dict(max_grid_threads=1024), 130, 40, "bool"),
        ("top_k", SEARCH, 700, 70, "float32"),
        ("top_k", SEARCH, 130, 130, "uint16"),
        ("top_k", SEARCH, 33, 1, "bfloat16"),
        ("top_k", SEARCH | IN_BATCHES, 301, 27, "uint32"),
        ("split_top_k", BLOCKS, 2048, 16, "float32"),
        ("split_top_k", BLOCKS, 1501, 9, "bfloat16"),
        ("split_top_k", BLOCKS, 1030, 1, "uint8"),
        ("split_top_k", BLOCKS | IN_BATCHES, 1303, 20, "int32"),
        ("split_top_k", dict(multiprocessors=0), 9001, 12, "float16"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_every_strategy(backend, strategy, tuning, length, k, dtype):
    native.override_tuning(tuning)
    strategy = strategy if backend.is_gpu else backend.named("top_k")
    compare(backend, rows_to_rank(length, dtype), k, strategy)


@on_fast_kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("length, k", [(50_257, 50), (131_072, 3000), (20_000, 20_000), (999, 64)])
def test_long_rows_and_a_large_k(backend, length, k, dtype):
    compare(backend, rows_to_rank(length, dtype), k)


@on_fast_kernels
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_few_long_rows_are_split(backend, dtype):
    for rows in np.split(rows_to_rank(800_003, dtype), 4):
        compare(backend, rows, 100, "split_top_k")


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint64"])
def test_64_bit_dtypes(backend, dtype):
    with enable_x64():
        x = rows_to_rank(300, dtype)
        if not backend.is_gpu:
            compare(backend, x, 5)
            return compare(backend, x, 100)
        with pytest.raises(ValueError, match=f"no kernel for .*{dtype}"):
            jmo.top_k(x, 5, implementation=backend.name)
        np.testing.assert_array_equal(jmo.top_k(x, 5)[1], oracle(x, 5)[1])


@on_gpus
@pytest.mark.usefixtures("kernels_by_default")
def test_a_k_that_no_gpu_kernel_takes(backend):
    x = np.arange(40_000, dtype=np.float32)
    with pytest.raises(ValueError, match="no kernel for a k over 32768"):
        jmo.top_k(x, 39_000, implementation=backend.name)
    np.testing.assert_array_equal(jmo.top_k(x, 39_000)[0], x[:999:-1])


@only_on("cpu", "cuda")
@settings(max_examples=30)
@given(source=st.data())
def test_any_length_and_k(backend, source):
    length = source.draw(st.integers(1, 300) | st.integers(1, 9000))
    k = source.draw(st.integers(1, min(length, 9)) | st.integers(1, length))
    compare(backend, rows_to_rank(length, source.draw(st.sampled_from(["float32", "int16"]))), k)


def row_with(fill, length, **entries):
    row = np.full(length, fill, np.float32)
    row[[int(place[1:]) for place in entries]] = list(entries.values())
    return row


@pytest.mark.parametrize("strategy", TUNINGS)
@pytest.mark.parametrize(
    "row, expected",
    [
        (np.float32([1, np.nan, -np.inf, -np.nan, np.inf]), [1, 4, 0, 2, 3]),
        (row_with(-np.inf, 37, _30=1, _36=2), [36, 30, 0, 1, 2]),
        (np.float32([-0.0, 0, -1e-45, 1e-45, 0]), [3, 1, 4, 0, 2]),
        *((np.arange(-40, -7, dtype=np.float32), range(32, 32 - k, -1)) for k in (17, 32, 33)),
    ],
    ids=["nans", "padding", "zeros and subnormals", "k 17", "k 32", "k 33"],
)
@pytest.mark.real_xla
def test_inputs_that_other_kernels_got_wrong(backend, strategy, row, expected):
    native.override_tuning(TUNINGS[strategy])
    if strategy == "split_top_k":
        row = np.concatenate([row, np.full(3000, -np.nan, np.float32)])
    reached = strategy if backend.is_gpu else None
    values, indices = backend.run(jmo.top_k, row, k=len(expected), strategy=reached)
    assert indices.tolist() == list(expected)
    np.testing.assert_array_equal(values, row[indices])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8", "bool"])
def test_the_oracle_is_jax(dtype):
    x = rows_to_rank(100, dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(jax.lax.top_k(x, 60)[1], oracle(x, 60)[1])


def test_the_bits_of_a_nan_rank_it(backend):
    x = np.uint32([0x7FC00001, 0x7F800000, 0x7FC00002, 0xFFC00002, 0xFFC00001]).view(np.float32)
    assert backend.run(jmo.top_k, x, k=5)[1].tolist() == [2, 0, 1, 4, 3]


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_another_axis(backend, axis):
    x = rows_to_rank(35, "float32").reshape(12, 7, 5)
    actual = backend.run(jmo.top_k, x, k=4, axis=axis)
    for ours, expected in zip(actual, oracle(np.moveaxis(x, axis, -1), 4), strict=True):
        np.testing.assert_array_equal(ours, np.moveaxis(expected, -1, axis))


@pytest.mark.parametrize("shape, k", [((3, 5), 0), ((0, 5), 2), ((3, 0), 0)])
def test_empty_results(backend, shape, k):
    values, indices = jmo.top_k(np.ones(shape, np.float16), k, implementation=backend.name)
    assert values.shape == indices.shape == (shape[0], k)
    assert (values.dtype, indices.dtype) == (np.float16, np.int32)


@pytest.mark.usefixtures("kernels_by_default")
def test_a_dtype_with_no_kernel():
    x = jnp.array([1, -3, 2, 2], jnp.float8_e4m3fn)
    assert jmo.top_k(x, 3)[1].tolist() == [2, 3, 0]


@pytest.mark.parametrize(
    "changes, error, cause",
    [
        (dict(k=-1), ValueError, "k argument to top_k must be nonnegative"),
        (dict(k=4), ValueError, "k argument to top_k must be no larger than size along axis, 3"),
        (dict(k=2**70), ValueError, "k argument to top_k must be no larger"),
        (dict(k=1.5), TypeError, "k must be one integer"),
        (dict(k=np.int32([1, 2])), TypeError, "k must be one integer"),
        (dict(axis=2), ValueError, "axis 2 is out of bounds"),
        (dict(axis=None), TypeError, "axis must be one integer"),
        (dict(operand=1.0), ValueError, "operand must have an axis"),
        (dict(operand=np.ones(3, np.complex64)), ValueError, "operand must not be complex"),
        (dict(operand=[1, 2]), TypeError, "requires ndarray"),
    ],
)
def test_bad_arguments(changes, error, cause):
    with pytest.raises(error, match=cause):
        jmo.top_k(**dict(operand=np.zeros((2, 3)), k=1) | changes)


def test_arguments_that_only_a_trace_can_give():
    with pytest.raises(TypeError, match="k must be known statically"):
        jax.jit(jmo.top_k)(np.zeros(3), 1)
    with pytest.raises(ValueError, match="int32 indices would overflow"):
        jax.eval_shape(lambda x: jmo.top_k(x, 1), jax.ShapeDtypeStruct((2**31 + 1,), np.int8))
