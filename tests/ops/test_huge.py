"""Arrays whose offsets do not fit 32 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.cases import oracles
from tests.backends import enable_x64, on_primary_backends


@pytest.fixture
def run(backend):
    def run(function, x, **options):
        with backend.expecting_kernels():
            return jax.block_until_ready(function(x, **options, implementation=backend.name))

    with enable_x64(True):
        yield run


def test_an_axis_past_2_to_the_32_lowers(on_the_cpu):
    x = jax.ShapeDtypeStruct((2**32 + 64,), np.uint8)
    with enable_x64(True):
        lowered = jax.jit(lambda x: jmo.argmax(x, implementation="cpu")).lower(x)
    assert "jax_metal_ops_reduce" in lowered.as_text()


@pytest.mark.slow
@pytest.mark.xdist_group("huge")
@on_primary_backends
class TestHuge:
    @pytest.mark.parametrize("power", [31, 32])
    def test_one_long_line(self, run, power):
        x = jax.jit(
            lambda: jnp.concatenate([jnp.ones(2**power, np.uint8), np.uint8([1] * 5 + [7, 1])])
        )()
        assert run(jmo.argmax, x) == 2**power + 5
        assert run(jmo.sum, x) == 2**power + 13

    def test_rows_and_columns(self, run):
        rows = (np.arange(65_551) % 251).astype(np.uint8)
        x = jax.jit(lambda rows: jnp.broadcast_to(rows[:, None], (len(rows), 65_529)))(rows)
        assert x.size > 2**32
        np.testing.assert_array_equal(run(jmo.max, x, axis=1), rows)
        np.testing.assert_array_equal(run(jmo.sum, x, axis=0), rows.sum())

    def test_many_short_rows(self, run):
        x = jax.jit(lambda: jnp.zeros((2**27 + 1, 2), np.float32).at[-1, 1].set(1))()
        positions = run(jmo.argmax, x, axis=1)
        assert (positions[-1], positions.sum()) == (1, 1)

    def test_top_k(self, run):
        x = jax.jit(lambda: jnp.zeros((3, 2**31), np.uint8).at[-1, -2:].set(np.uint8([5, 7])))()
        indices = run(jmo.top_k, x, k=3)[1]
        assert indices.tolist() == [[0, 1, 2], [0, 1, 2], [2**31 - 1, 2**31 - 2, 0]]

    def test_softmax(self, run, backend):
        rows = 2**20 + 1 if backend.name == "cuda" else 2**18 + 1
        x = jax.jit(lambda: jnp.zeros((rows, 4096), jnp.bfloat16).at[-1, -1].set(100))()
        y = run(jmo.softmax, x)
        assert (y[0, 0], y[-2, -1], y[-1, -1]) == (1 / 4096, 1 / 4096, 1)

    @pytest.mark.parametrize("traced", [False, True])
    def test_a_constant_past_4_gib(self, run, traced):
        x = run(jmo.full, (2, 2**31 + 5), fill_value=jnp.int8(1) if traced else 1, dtype="int8")
        assert run(jmo.min, x) == run(jmo.max, x) == 1

    def test_a_sequence(self, run):
        x = run(jmo.sequence, 2**32 + 77, stop=250, dtype="uint8")
        np.testing.assert_array_equal(x[-200:], np.arange(x.size - 200, x.size) % 251)

    def test_four_bit_draws(self, run):
        words, count = np.uint32([1, 2]), 2**33 + 7
        x = run(jmo.random.randint, words, shape=(count,), minval=0, maxval=16, dtype="uint4")
        low_key = np.asarray(jax.random.split(words)[1])
        expected = oracles.bits(low_key, oracles.indices((99,), count - 99), 32) % 16
        np.testing.assert_array_equal(jax.jit(lambda x: x[-99:].astype(int))(x), expected)
