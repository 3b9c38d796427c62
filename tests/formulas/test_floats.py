"""The accuracy and the special values of the functions of floats."""

import functools
import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

import jax_metal_ops as jmo
from tests.backends import on_kernels
from tests.formulas.running import in_kernel, joined, steps


def numpys(name, ulps, growth=None):
    return getattr(jnp, name), getattr(np, name), ulps, growth


def half_away(x):
    return np.copysign(np.trunc(x) + (abs(x - np.trunc(x)) >= 0.5) * np.sign(x), x)


def power(n, ulps):
    # NumPy takes a shortcut for some exponents, unless they come as an array.
    return lambda x: x**n, lambda x: np.power(x, np.full_like(x, n)), ulps, None


# Each row has our function, the oracle, and a bound on the error in ulps. An exponential rounds its
# argument, so its bound grows by the last item, which is the size of that argument.
UNARY = {
    **{name: numpys(name, 0) for name in ("floor", "ceil", "rint", "trunc", "abs", "negative")},
    **{name: numpys(name, 3) for name in ("sqrt", "log", "sin", "cos", "reciprocal")},
    **{name: numpys(name, 6) for name in ("log2", "log10", "log1p", "tan", "arctan")},
    **{name: numpys(name, 8) for name in ("arcsin", "arccos", "arcsinh", "arccosh", "arctanh")},
    **{name: numpys(name, 6, abs) for name in ("exp", "exp2", "expm1", "sinh", "cosh")},
    "tanh": numpys("tanh", 10),
    "cbrt": numpys("cbrt", 4, lambda x: abs(np.log(abs(x))) / 4),
    "sign": (lax.sign, lambda x: np.where(x == 0, x, np.sign(x)), 0, None),
    "round": (lax.round, half_away, 0, None),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 3, None),
    "sigmoid": (jax.nn.sigmoid, scipy.special.expit, 6, abs),
    "erf": (lax.erf, scipy.special.erf, 8, None),
    "erfc": (lax.erfc, scipy.special.erfc, 16, np.square),
    **{
        f"power {n}": power(n, 3 + 3 * abs(n))
        for n in (0, 2, 3, -2, 0.0, 2.0, -3.0, 0.5, -0.5, 1.5, -1.5, 2.5)
    },
    **{f"power {n}": power(n, 6) for n in (0.3125, 17.0, -np.inf)},
}
BINARY = {
    **{name: numpys(name, 0) for name in ("fmod", "copysign")},
    **{name: numpys(name, 1) for name in ("add", "subtract", "multiply")},
    "divide": numpys("divide", 3),
    "arctan2": numpys("arctan2", 6),
    "power": numpys("power", 6),
}
# JAX leaves open which of two zeros these give.
EITHER_ZERO = {name: numpys(name, 1) for name in ("maximum", "minimum", "remainder")}


def both_signs(sizes, dtype):
    with np.errstate(over="ignore"):
        x = np.array(sizes, dtype)
    return np.concatenate([x, -x, [np.nan]], dtype=dtype)


def arguments(dtype, count=150):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    overflow = np.log(info.max)
    sizes = [0, np.inf, info.max, 4 * info.tiny, 1e-6, 0.4, 0.5, 1, 1.5, 2.5, 50, 1e4, 1e18, 1e30]
    sizes += [1 - info.epsneg, 1 + info.eps, 0.5 - info.epsneg / 2, 0.5 / info.eps + 0.5]
    sizes += [overflow + step for step in (-3, -0.01, 0.01, 0.6, 0.8)]
    sizes += [np.pi / 2 * n for n in (1, 2, 3, 100, 5000, 5216, 10**6)]
    sizes += [*rng.uniform(0, 1.2, count), *rng.uniform(0, 10, count)]
    sizes += [*np.exp(rng.uniform(-10, 10, count)), *np.exp(rng.uniform(-1, 1, count) * 85)]
    return both_signs(sizes, dtype)


def errors(got, row, arrays):
    """Gives each error in ulps, less what the bound grows by. A wrong special value gives inf."""
    _, oracle, _, growth = row
    info, wide = np.finfo(got.dtype), [x.astype(np.float64) for x in arrays]
    with np.errstate(all="ignore"):
        exact = oracle(*wide)
        rounded = exact.astype(got.dtype)
        ulps = abs(got - exact) / (info.eps * 2.0 ** np.floor(np.log2(abs(exact))))
        ulps -= 2 * growth(*wide) if growth else 0
        # Subnormal results are flushed, and those just above them may be.
        ulps[(abs(exact) < 4 * info.tiny) & (abs(got) < 4 * info.tiny)] = 0
    ulps[(got == rounded) | (np.isnan(got) & np.isnan(exact))] = 0
    ulps[(exact == 0) & (np.signbit(got) != np.signbit(exact))] = np.inf
    return np.where(np.isnan(ulps), np.inf, ulps)


def faults(backend, table, arrays, keeps_zeros=True):
    """Gives the worst arguments of each function that is off by more than its bound."""
    functions = {name: row[0] for name, row in table.items()}
    with backend.holding(arrays[0].dtype.name):
        results = backend.run(in_kernel(joined(functions)), *arrays)
    found = {}
    for (name, row), got in zip(table.items(), results.T, strict=True):
        ulps = errors(got, row, arrays)
        if not keeps_zeros:
            ulps = np.minimum(ulps, errors(np.where(got == 0, -got, got), row, arrays))
        # A GPU's division, square root and exponential are each a little less accurate.
        if ulps[worst := ulps.argmax()] > row[2] * (1.5 if backend.is_gpu else 1):
            found[name] = [x[worst] for x in arrays], got[worst], ulps[worst]
    return found


@on_kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.also_on_arm64
def test_functions_of_one_float(backend, dtype):
    assert not faults(backend, UNARY, [arguments(dtype)])


@on_kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_two_floats(backend, dtype):
    sizes = [0, np.inf, 1e-30, 0.1, 0.5, 0.999, 1, 2, 3, 7.5, 30, 1000.1, 2**24 + 2, 1e30]
    arrays = np.array(list(itertools.product(both_signs(sizes, dtype), repeat=2))).T
    assert not faults(backend, BINARY, arrays)
    assert not faults(backend, EITHER_ZERO, arrays, keeps_zeros=False)


@on_kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_clearing_low_bits(backend, dtype):
    """Newer versions of JAX do this in the derivative of erf."""
    x = arguments(dtype)
    word, masks = f"i{x.itemsize}", [-(2**n) for n in (2, 12, np.finfo(dtype).nmant - 1)]
    cast = lax.bitcast_convert_type
    functions = {mask: lambda x, m=mask: cast(cast(x, word) & m, dtype) for mask in masks}
    with backend.holding(dtype):
        got = backend.run(in_kernel(joined(functions)), x)
    np.testing.assert_array_equal(got.T, [(x.view(word) & m).view(dtype) for m in masks])


# Each of these meets one of the builder's rewrites. It takes NumPy or jax.numpy first.
REWRITTEN = {
    "factors": lambda xp, x, y: (2 * x) * (-y * 2),
    "many factors": lambda xp, x, y: functools.reduce(operator.mul, [2] * 13, x) * y,
    "factor and constant": lambda xp, x, y: -(x * 2) * 3,
    "factor in a size": lambda xp, x, y: abs(-2 * x),
    "factors in a quotient": lambda xp, x, y: (-2 * x) / (-y * 2),
    "factors in a sum": lambda xp, x, y: -2 * x - 2 * (2 * y),
    "negated sum": lambda xp, x, y: -x - y,
    "difference from 0": lambda xp, x, y: 0 - x,
    "doubled": lambda xp, x, y: x + x,
    "cancelled": lambda xp, x, y: x * y - x * y,
    "fused": lambda xp, x, y: x * y + x,
    "over a root": lambda xp, x, y: y / xp.sqrt(x),
    "over a negated root": lambda xp, x, y: y / -xp.sqrt(x),
    "over a cubed root": lambda xp, x, y: y / xp.sqrt(x) ** 3,
    "over a root and its square": lambda xp, x, y: y / (abs(x) * xp.sqrt(abs(x))),
    "over two roots": lambda xp, x, y: 1 / (xp.sqrt(x) * xp.sqrt(y)),
    "over a power": lambda xp, x, y: y / x**1.5,
    "power of a root": lambda xp, x, y: xp.power(xp.sqrt(x), -1.5),
    "power of a sum of squares": lambda xp, x, y: (x * x + y * y) ** -1.5,
}


@on_kernels
def test_rewrites_keep_values_and_signs(backend):
    table = {
        name: (lambda *xs, f=f: f(jnp, *xs), lambda *xs, f=f: f(np, *xs), 12, None)
        for name, f in REWRITTEN.items()
    }
    values = both_signs([0, np.inf, 0.375, 1, 5, 1000], np.float32)
    assert not faults(backend, table, np.array(list(itertools.product(values, repeat=2))).T)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("factors", ["multiply", "multiply"]),
        ("fused", ["fma"]),
        ("over a cubed root", ["multiply", "multiply", "multiply", "rsqrt"]),
        ("power of a sum of squares", ["fma", "multiply", "multiply", "multiply", "rsqrt"]),
    ],
)
def test_rewrites_save_steps(name, expected):
    x = np.ones(2, np.float32)
    found = steps(in_kernel(lambda *xs: REWRITTEN[name](jnp, *xs)), x, x)
    assert sorted(step for step in found if not step.startswith(("float_", "int_"))) == expected


@on_kernels
def test_tanh_of_huge_values_has_no_gradient(backend):
    def total(y, implementation):
        pairs = jmo.pairwise(lambda a, b: jnp.tanh(a * b), np.ones(2, np.float32), y)
        return jmo.sum(pairs, 1, implementation=implementation)[0]

    y = np.array([50, 1e4, 1e30, -50], np.float32)
    value, gradient = backend.run(jax.value_and_grad(total), y)
    assert (value, gradient.tolist()) == (2, [0, 0, 0, 0])
