"""Integers, booleans and casts. Only JAX defines what the corner cases give."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_metal_ops._src.compat import enable_x64
from tests.backends import on_kernels
from tests.formulas.running import assert_like_jax, in_kernel, joined, programs

pytestmark = on_kernels

NARROW = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
INTEGERS = [*NARROW, "int64", "uint64"]
COMPARISONS = {name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
LOGIC = {
    **COMPARISONS,
    **{name: getattr(jnp, name) for name in ("add", "multiply", "maximum", "minimum")},
    **{name: getattr(lax, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "not": lambda x, _: ~x,
    "where": lambda x, y: jnp.where(x > y, x, ~y),
    "argmax": lambda x, y: jnp.argmax(jnp.stack([x, y, x])),
}
ARITHMETIC = {
    **LOGIC,
    **{name: getattr(lax, name) for name in ("sub", "div", "rem", "shift_left")},
    **{name: getattr(lax, name) for name in ("shift_right_logical", "shift_right_arithmetic")},
    **{name: getattr(jnp, name) for name in ("floor_divide", "mod")},
    "neg": lambda x, _: -x,
    "abs": lambda x, _: abs(x),
    "sign": lambda x, _: lax.sign(x),
    "cube": lambda x, _: x**3,
    "power": lambda x, y: x ** (y & 7),
    "clamp": lambda x, y: lax.clamp(y, x, jnp.full_like(x, 100)),
    "population_count": lambda x, _: lax.population_count(x),
    "signed bits": lambda x, y: lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}") < 0,
    # A narrow result must have wrapped around before the next step takes it.
    "wrapped": lambda x, y: jnp.stack([x + y, x * y, x - y, -x, x << y, lax.div(x, y)]) > 5,
}


def corners(dtype):
    if dtype == "bool":
        return np.array([False, True])
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, -1, -2, -7, 100, info.bits - 1, info.bits, 33, 64]
    values += [info.min, info.min + 1, info.max, info.max // 2 + 1, info.max // 3]
    return np.array([n for n in values if info.min <= n <= info.max], dtype)


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS])
def test_arithmetic(backend, dtype):
    x, y = np.array(list(itertools.product(corners(dtype), repeat=2)), dtype).T
    with backend.holding(dtype):
        assert_like_jax(backend, LOGIC if dtype == "bool" else ARITHMETIC, x, y, dtype=dtype)


def casts_to_floats():
    dtypes = "float32", "float16", "bfloat16"
    return {name: lambda x, name=name: x.astype(name).astype(np.float32) for name in dtypes}


@pytest.mark.parametrize("x64", [False, True])
def test_casts_between_integers(backend, x64):
    dtypes = ["bool", *(INTEGERS if x64 else NARROW)]
    casts = {
        f"{old} to {new}": lambda *xs, i=i, new=new: xs[i].astype(new)
        for (i, old), new in itertools.product(enumerate(dtypes), dtypes)
    }
    with enable_x64(x64):
        arrays = [np.resize(corners(dtype), 17) for dtype in dtypes]
        assert_like_jax(backend, casts, *arrays, dtype=dtypes[-2])


def as_float(x, dtype):
    with np.errstate(over="ignore"):
        return x.astype(np.float32).astype(dtype).astype(np.float32)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_casts_to_floats(backend, dtype):
    x, casts = corners(dtype), casts_to_floats()
    with backend.holding(dtype):
        got = backend.run(in_kernel(joined(casts)), x)
    np.testing.assert_array_equal(got.T, [as_float(x, jnp.dtype(name)) for name in casts])


@pytest.mark.parametrize(
    ("dtype", "x64"), [("float32", False), ("float32", True), ("float64", True)]
)
def test_casts_from_floats_saturate(backend, dtype, x64):
    sizes = [0, 0.5, 0.99, 1, 2.5, np.inf, 1e30, *(2.0**n for n in (7, 8, 15, 16, 31, 32, 63, 64))]
    x = np.array(sizes, dtype)
    x = np.concatenate([x, np.nextafter(x[5:], 0), [np.nan]], dtype=dtype)
    x, dtypes = np.concatenate([x, -x]), INTEGERS if x64 else NARROW

    def saturated(value, dtype):
        info = np.iinfo(dtype)
        return 0 if value != value else int(min(max(value, info.min), info.max))

    casts = {name: lambda x, name=name: x.astype(name) for name in [*dtypes, "bool"]}
    with backend.holding(dtype), enable_x64(x64):
        got = backend.run(in_kernel(joined(casts, dtypes[-1])), x)
    expected = [[*(saturated(v, each) for each in dtypes), v != 0] for v in x.tolist()]
    assert got.tolist() == [[n % 256**got.itemsize for n in row] for row in expected]


@pytest.mark.parametrize("wide", ["int64", "float64"])
def test_f32_is_rounded_beside_wider_values(backend, wide):
    """In f64, 0.7f times 10 is below 7, and the square of 1e30 is finite."""
    functions = {
        "bin": lambda x, y, n: (x * y).astype(np.int32) + n,
        "tie": lambda x, y, n: (x * y == 7) + n,
        "overflow": lambda x, y, n: jnp.isinf(x * y) + n,
        "absorbed": lambda x, y, n: (x + y > y) + n,
    }
    x, y = np.array([[0.7, 1e30, 1e-9], [10, 1e30, 1]], np.float32)
    with backend.holding(wide):
        got = backend.run(in_kernel(joined(functions)), x, y, np.zeros(3, wide))
    assert got.tolist() == [[7, 1, 0, 1], [2**31 - 1, 0, 1, 1], [0, 0, 0, 0]]


def test_python_numbers_do_not_widen_a_program(backend):
    """With x64 on they start as f64, which no GPU has, and as int64, which is slower."""
    functions = {
        "where": lambda x: jnp.where(x > 1, x, 0.1),
        "clip": lambda x: jnp.clip(x, 0, 2.5),
        "relu": jax.nn.relu,
        "softplus": jax.nn.softplus,
        "power": lambda x: abs(x) ** 1.5,
    }
    x = np.array([-1, 0.5, 3], np.float32)
    with enable_x64(True):
        assert programs(in_kernel(joined(functions)), x)[0][:2] == [32, 32]
        assert_like_jax(backend, functions, x, tolerance=1e-6)
