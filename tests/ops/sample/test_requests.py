"""sample as a server uses it: a batch of requests, each with its own key and settings."""

from functools import partial

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.cases import oracles
from tests import data
from tests.backends import enable_x64, on_gpus, on_primary_backends
from tests.meshes import make_mesh, put
from tests.ops.sample.test_sample import KEY, compare, with_cutoffs
from tests.strategies import SPLIT_SEARCH


def keys_of(*seeds, impl=None):
    return jnp.stack([jax.random.key(seed, impl=impl) for seed in seeds])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_setting_for_each_row(backend, dtype):
    temperature = np.float32([1, 0.5, 2, 9, 1, 0, 3, 3])
    top_k, top_p = np.int32([0, -1, 1, 50, 5000, 3, 1001, 200]), np.float32([0.9, 0.99] * 4)
    min_p = np.float32([0, 0.01, 0.5, 0.9, 1, 0.3, 1e-30, 0.2])
    compare(backend, data.values((8, 1001), dtype), temperature, top_k, top_p, min_p)


def test_min_p_comes_after_the_temperature(backend):
    x, temperature = np.log(np.float32([[0.6, 0.3, 0.1]] * 3)), np.float32([0.5, 1, 2])
    assert compare(backend, x, temperature, min_p=0.3).sum(-1).tolist() == [1, 2, 3]


def test_min_p_comes_after_top_p(backend):
    x = np.log(np.float32([[0.4, 0.3, 0.1, 0.1, 0.1]]))
    assert compare(backend, x, top_p=0.5, min_p=0.5).sum() == 2


def test_an_entry_with_exactly_min_p_of_the_max_is_kept(backend):
    x = np.tile(np.log(np.float32([0.5, 0.25, 0.125])), (60, 1))
    assert set(backend.run(jmo.sample, KEY, x, min_p=0.5).tolist()) == {0, 1}


def test_min_p_at_the_ends_of_the_range(backend):
    ulps = np.float32([0, -1, -2])
    x = np.float32([2**24 - 1 + ulps, ulps - 2**23, [3e38, 0, -3e38], [np.inf, 1, np.inf]])
    temperature, min_p = np.float32([1, 1, 3e38, 1]), np.float32([0.2, 0.2, 0.2, 0.5])
    assert compare(backend, x, temperature, min_p=min_p).sum(-1).tolist() == [2, 2, 2, 2]
    compare(backend, np.float16(data.special_lines(33)[0]), min_p=0.1)


def test_traced_settings_out_of_range(backend):
    x = data.values((6, 64))
    top_k = np.int32([-2, -(2**31), 2**31 - 1, 0, 0, 0])
    min_p = np.float32([0, -1, -np.inf, 1.5, np.inf, np.nan])
    actual = backend.run(jmo.sample, KEY, x, top_k=top_k, min_p=min_p)
    assert actual.tolist() == [*backend.run(jmo.sample, KEY, x)[:3], *x[3:5].argmax(-1), -1]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
@on_primary_backends
def test_top_k_of_any_integer_dtype(backend, dtype):
    sample = partial(jmo.sample, KEY, implementation=backend.name)
    x = np.tile(np.linspace(0, 0.1, 100, dtype=np.float32), (40, 1))
    top_k = np.array([1, min(np.iinfo(dtype).max, 2**32 + 1)] * 20, dtype)
    expected = np.where(top_k == 1, 99, sample(x))
    np.testing.assert_array_equal(sample(x, top_k=top_k), expected)
    with enable_x64():
        traced = backend.run(jmo.sample, KEY, x, top_k=top_k)
    np.testing.assert_array_equal(traced, expected)


def test_a_new_setting_compiles_nothing(caplog):
    x = jnp.asarray(data.values((3, 77)))
    with jax.log_compiles():
        jmo.sample(KEY, x, top_k=5, min_p=0.1)
        assert caplog.records
        caplog.clear()
        for top_k in (6, 0, -1, 2**70, np.int64(9)):
            jmo.sample(KEY, x, top_k=top_k, min_p=0.2)
    assert not caplog.records


def test_a_request_does_not_depend_on_its_place(backend):
    tokens = backend.run(jmo.sample, keys_of(7, 8, 7), np.zeros((3, 1000), np.float32))
    assert tokens.tolist() == [285, 536, 285]


def test_each_key_draws_as_if_alone(backend):
    x, words = data.values((2, 3, 70)) / 3, np.arange(12, dtype=np.uint32).reshape(2, 3, 2)
    actual = backend.run(jmo.sample, words, x, top_k=20)
    for row in np.ndindex(2, 3):
        kept = oracles.support(x[row], top_k=20)
        assert actual[row] == oracles.sample(words[row], x[row], kept)


@pytest.mark.usefixtures("kernels_by_default")
def test_a_batch_of_another_kind_of_key():
    keys, x = keys_of(7, 8, 7, impl="rbg"), np.zeros((3, 1000), np.float32)
    assert jmo.sample(keys, x).tolist() == [jax.random.categorical(key, x[0]) for key in keys]


@pytest.mark.usefixtures("kernels_by_default")
def test_other_keys_on_an_explicit_mesh():
    keys, x = keys_of(7, 8, 9, 7, impl="rbg"), np.zeros((4, 50), np.float32)
    split = put((keys, x), make_mesh("Explicit", "Explicit"), "a")
    assert jmo.sample(*split).tolist() == jmo.sample(keys, x).tolist()


def test_one_top_k_may_lie_on_another_device():
    top_k, x = map(jax.device_put, (1, np.float32([0, 1, 0])), jax.devices("cpu"))
    assert jmo.sample(KEY, x, top_k=top_k) == 1


def test_a_batch_of_keys_is_used_up():
    def twice(keys):
        return jmo.sample(keys, np.zeros((2, 9))) + jmo.sample(keys, np.zeros((2, 9)))

    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        jax.jit(twice)(keys_of(1, 2))


@on_gpus
@pytest.mark.parametrize(
    "dtype, bins, filters",
    [
        (
            "float32",
            256,
            dict(top_k=np.int32([40, 0, 3000, 9]), top_p=np.float32([0.9, 0.7, 1, 1])),
        ),
        ("bfloat16", 256, dict(top_p=0.9, min_p=0.001)),
        ("float16", 64, dict(top_k=100, temperature=np.float32([1, 0, 2, 1]))),
        ("float32", 32, {}),
    ],
)
def test_a_split_search_finds_the_same_cutoffs(backend, dtype, bins, filters):
    x = data.values((4, 2301), dtype)
    x[2, 100:], x[3, 7] = -np.inf, np.nan
    options = dict(temperature=1.0, top_k=None, top_p=None) | filters
    whole = backend.run(with_cutoffs, x, **options)
    native.override_tuning(SPLIT_SEARCH | dict(search_bins=bins))
    compare(backend, x, strategy="split_search", **filters)
    for actual, expected in zip(backend.run(with_cutoffs, x, **options), whole, strict=True):
        np.testing.assert_array_equal(actual, expected)
