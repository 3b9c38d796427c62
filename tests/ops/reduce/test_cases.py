"""Inputs that other libraries' kernels got wrong, and those where we differ from JAX on purpose."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests.backends import enable_x64

inf, nan = np.inf, np.nan
f32, f16, bf16 = np.float32, np.float16, jnp.bfloat16

# Each row has the op, its input and options, the right answer, and that answer's dtype.
CASES = [
    ("argmax", f32([3, nan, 1, 5]), {}, 1, "int32"),
    ("argmin", f32([3, nan, 1, 5]), {}, 1, "int32"),
    ("argmax", f32([nan, inf]), {}, 0, "int32"),
    ("argmax", f32([inf, nan]), {}, 1, "int32"),
    ("argmax", f32([nan] * 5), {}, 0, "int32"),
    ("argmax", f32([-inf] * 5), {}, 0, "int32"),
    ("argmax", f32([-0.0, 0.0]), {}, 0, "int32"),
    ("argmax", np.int32([[1, 4], [4, 4], [4, 0]]), dict(axis=0), [1, 0], "int32"),
    ("argmax", np.int32([14, 13, 11]), {}, 0, "int32"),
    ("argmax", f32([[0, 9, 2], [3, 4, 5]]).T, {}, 2, "int32"),
    ("argmax", f32([0, 1, 1, 0]), {}, 1, "int32"),
    ("argmax", f32([5, -inf, -inf]), dict(where=np.array([False, True, True])), 1, "int32"),
    ("argmax", f32([5, 6, 7]), dict(where=np.zeros(3, bool)), -1, "int32"),
    ("argmin", np.uint8([0, 255, 255]), dict(where=np.array([False, True, True])), 1, "int32"),
    ("argmax", f32(0), {}, 0, "int32"),
    ("argmin", f32([40001, 40000]), {}, 1, "int32"),
    ("min", f32([40001, 40000]), {}, 40000, "float32"),
    ("max", f32([[1, 2, 3], [nan, 5, 6]]), dict(axis=0), [nan, 5, 6], "float32"),
    ("max", f32([nan, 1]), {}, nan, "float32"),
    ("max", np.insert(np.zeros(5000, f32), 7, nan), {}, nan, "float32"),
    ("max", f32([-inf, -inf]), {}, -inf, "float32"),
    ("max", np.int64([1, 2, 3]), {}, 3, "int64"),
    ("max", np.uint8([[1, 4], [9, 16]]), {}, 16, "uint8"),
    ("sum", np.ones(70, np.int64), {}, 70, "int64"),
    ("sum", np.uint8([200, 200]), {}, 400, "uint32"),
    ("sum", np.ones(70_000, bf16), {}, 70144, "bfloat16"),
    ("sum", np.ones(20_000, f16), {}, 20000, "float16"),
    ("sum", np.array([256, 1, 1, 1, 1], bf16), dict(dtype=bf16), 260, "bfloat16"),
    ("sum", f32([inf, -inf]), {}, nan, "float32"),
    ("mean", np.ones(70_000, bf16), {}, 1, "bfloat16"),
    ("mean", np.int32([2**31 - 1] * 4), {}, 2**31, "float32"),
    ("all", np.zeros((1, 1, 1, 1, 1), f32), {}, False, "bool"),
    ("all", np.ones((10, 10, 10), f32), {}, True, "bool"),
    ("any", f32([0, nan]), {}, True, "bool"),
    ("prod", f32([nan, 2]), {}, nan, "float32"),
    ("prod", f32([inf, 0]), {}, nan, "float32"),
    ("std", f16([0, 1000]), {}, 500, "float16"),
    ("var", f32([1e30, -1e30]), {}, inf, "float32"),
    ("logsumexp", np.zeros(70_000, f16), {}, f16(np.log(70_000)), "float16"),
    ("logsumexp", f32([3e38, -3e38]), {}, f32(3e38), "float32"),
    ("logsumexp", f32([-3.4028235e38] * 2), {}, f32(-3.4028235e38), "float32"),
]


@pytest.mark.parametrize("op, x, options, expected, dtype", CASES)
def test_case(backend, op, x, options, expected, dtype):
    with enable_x64(dtype == "int64"):
        actual = backend.run(getattr(jmo, op), x, **options)
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual.astype(np.float64), np.float64(expected))


def test_subnormals_may_count_as_zero(backend):
    assert backend.run(jmo.argmin, f32([0, 1.1754944e-38, -1e-45, 0, 7])) in (0, 2)


@pytest.mark.also_on_arm64
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_rounds_to_nearest_even(backend, dtype):
    """Each value and its successor sum to a tie. The infinities and NaNs are among them."""
    bits = np.arange(0x0100, 0x8000, 3, dtype=np.uint16)
    x = np.stack([bits, bits + 1]).view(jnp.dtype(dtype))
    x = np.concatenate([x, -x], 1)
    with np.errstate(all="ignore"):
        expected = np.float32(np.float64(x).sum(0).astype(x.dtype))
    np.testing.assert_array_equal(np.float32(backend.run(jmo.sum, x, axis=0)), expected)


@pytest.mark.also_on_arm64
def test_f16_subnormals_are_kept(backend):
    assert backend.run(jmo.argmax, f16([0, 6e-8])) == 1


@pytest.mark.parametrize(
    "op, identity",
    [
        ("sum", 0),
        ("prod", 1),
        ("any", 0),
        ("all", 1),
        ("mean", nan),
        ("var", nan),
        ("logsumexp", -inf),
    ],
)
def test_an_empty_axis_gives_the_identity(backend, op, identity):
    actual = getattr(jmo, op)(np.zeros((0, 3), f32), 0, implementation=backend.name)
    np.testing.assert_array_equal(actual, [identity] * 3)


def test_an_empty_kept_axis_gives_an_empty_result(backend):
    actual = jmo.argmax(np.zeros((0, 3), f32), 1, implementation=backend.name)
    assert (actual.shape, actual.dtype) == ((0,), np.int32)
