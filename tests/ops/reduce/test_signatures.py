"""The reductions take the arguments, give the dtypes and raise the errors that JAX's own do."""

import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests import data
from tests.backends import enable_x64, run_jitted

NUMPY_OPS = ["sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin"]
OPS = [*NUMPY_OPS, "logsumexp", "softmax", "log_softmax"]
DTYPES = [*data.DTYPES, "complex64", "float8_e4m3fn", "int4"]


def jax_function(op):
    return getattr(jnp if op in NUMPY_OPS else jax.nn, op)


def assert_same(actual, expected, rtol=1e-5):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        np.testing.assert_allclose(
            np.asarray(a).astype(complex), np.asarray(e).astype(complex), rtol, 1e-6
        )


@pytest.mark.parametrize("op", OPS)
def test_parameters_extend_those_of_jax(op):
    ours = inspect.signature(getattr(jmo, op)).parameters
    theirs = dict(inspect.signature(jax_function(op)).parameters)
    for name, parameter in theirs.items():
        assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default)
    assert [name for name in ours if name in theirs] == list(theirs)
    assert all(ours[name].kind == inspect.Parameter.KEYWORD_ONLY for name in ours.keys() - theirs)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_result_dtypes(op, x64):
    with enable_x64(x64):
        for dtype in DTYPES:
            x = jax.ShapeDtypeStruct((2, 3), jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))
            if (op.startswith("arg") and dtype == "complex64") or (op, dtype) == (
                "log_softmax",
                "int4",
            ):
                continue  # JAX fails on these by accident, and only after tracing.
            try:
                expected = jax.eval_shape(jax_function(op), x)
            except (TypeError, ValueError) as error:
                with pytest.raises(type(error)):
                    jax.eval_shape(getattr(jmo, op), x)
            else:
                assert jax.eval_shape(getattr(jmo, op), x) == expected, dtype


@pytest.mark.parametrize("op", [*NUMPY_OPS, "logsumexp"])
def test_results_are_never_weak(op):
    assert not getattr(jmo, op)(2.0).weak_type


@pytest.mark.parametrize("op", [*NUMPY_OPS, "logsumexp"])
@pytest.mark.parametrize("dtype", ["complex64", "float8_e4m3fn", "int4"])
@pytest.mark.usefixtures("kernels_by_default")
def test_dtypes_with_no_kernel(op, dtype):
    x = jnp.array([[1, 2, 0], [3, 1, 2]]).astype(dtype)
    if dtype == "complex64":
        x = x + 1j * x[::-1]
    if op in {"complex64": ("argmax", "argmin"), "int4": ("sum", "prod")}.get(dtype, ()):
        with pytest.raises((TypeError, ValueError)):
            getattr(jmo, op)(x, 1)
    else:
        # On a GPU, JAX's own functions fail to compile for some of these.
        expected = jax_function(op)(jax.device_put(x, jax.devices("cpu")[0]), 1)
        assert_same(getattr(jmo, op)(x, 1), expected, 0.13 if "float8" in dtype else 1e-5)


X, MASK = data.values((3, 8)), data.mask((3, 8))
INTS = data.values((3, 8), "int8")
CALLS = [
    ("sum", X, dict(axis=np.array([1]), keepdims=True, initial=2.5, where=MASK[0])),
    ("sum", X, dict(axis=[-1, 0], dtype=np.int32)),
    ("sum", X[0], dict(axis=0, where=MASK)),
    ("sum", np.float32([1, -1]), dict(dtype=bool)),
    ("sum", INTS, dict(axis=np.int64(1), promote_integers=False)),
    ("sum", INTS, dict(axis=1, dtype=np.uint16, initial=1.7)),
    ("sum", INTS, dict(axis=1, dtype=np.float32)),
    ("sum", MASK, dict(axis=1, promote_integers=False)),
    ("sum", X.astype(jnp.bfloat16), dict(axis=1, dtype=np.float32)),
    ("sum", X.astype(jnp.bfloat16), dict(axis=1, initial=0.3)),
    ("sum", INTS, dict(axis=())),
    ("prod", INTS, dict(axis=1, initial=3, where=MASK)),
    ("prod", X, dict(axis=1, dtype=bool, initial=True)),
    ("max", X, dict(axis=1, initial=2.0, where=MASK & (np.arange(3) > 0)[:, None])),
    ("max", INTS.astype(np.uint8), dict(axis=1, initial=-1)),
    ("min", MASK, dict(axis=1, initial=True, where=~MASK & MASK)),
    ("any", X, dict(axis=1, keepdims=True, where=~MASK)),
    ("mean", X, dict(axis=1, where=MASK & (np.arange(3) > 0)[:, None])),
    ("mean", X, dict(axis=1, dtype=np.int32, where=MASK)),
    ("mean", INTS, dict(axis=1, keepdims=True, where=MASK[:, :1])),
    ("var", X, dict(axis=1, ddof=1, keepdims=True)),
    ("var", X, dict(axis=1, ddof=8)),
    ("var", X, dict(axis=1, correction=np.array(1.5, np.float32), where=MASK)),
    ("var", X, dict(axis=1, mean=X[:, :1], where=MASK, ddof=1)),
    ("var", X, dict(axis=())),
    ("var", INTS // 8, dict(axis=1, dtype=np.int32)),
    ("var", X.astype(np.float16), dict(axis=1, dtype=np.float32)),
    ("std", INTS, dict(axis=1, correction=0.5)),
    ("var", X, dict(axis=1, ddof=-1, where=MASK & (np.arange(3) > 0)[:, None])),
    ("mean", np.ones(200, np.int8), dict(dtype=np.int8)),
    ("argmax", X, dict(keepdims=True)),
    ("argmin", X, dict(axis=-1, keepdims=True)),
    ("logsumexp", X, dict(axis=1, b=X[0], where=MASK)),
    ("logsumexp", X[0], dict(axis=1, b=X, return_sign=True, keepdims=True)),
    ("logsumexp", np.float32([np.inf, 1]), dict(b=np.float32([0, 2]))),
    ("logsumexp", np.float32([[-np.inf, -np.inf], [1, 2]]), dict(axis=1, return_sign=True)),
    ("logsumexp", INTS, dict(axis=1, b=2)),
]


@pytest.mark.slow_if_emulated
@pytest.mark.parametrize("op, x, options", CALLS)
def test_arguments(backend, op, x, options):
    expected = run_jitted(partial(jax_function(op), **options), x)
    assert_same(backend.run(partial(getattr(jmo, op), **options), x), expected)


EMPTY = np.zeros((0, 0), np.float32)
ERRORS = [
    ("sum", X, dict(axis=2), "axis 2 is out of bounds for array of dimension 2"),
    ("sum", np.float32(1), dict(axis=0), "axis 0 is out of bounds"),
    ("argmax", X, dict(axis=-3), ""),
    ("var", X, dict(axis=(1, -1)), "duplicate value in 'axis'"),
    ("sum", X, dict(axis=1.0), ""),
    ("sum", [1, 2], {}, "requires ndarray or scalar arguments"),
    ("mean", X, dict(out=X), "The 'out' argument"),
    ("all", X, dict(where=X), "where must be None or a boolean array"),
    ("sum", X, dict(where=MASK.T), "Incompatible shapes for broadcasting"),
    ("sum", X, dict(initial=X), "initial value must be a scalar"),
    ("max", X, dict(where=MASK), "to use a where mask one has to specify 'initial'"),
    ("min", EMPTY, dict(axis=0), "zero-size array to reduction operation min"),
    ("argmax", EMPTY, dict(axis=0), "attempt to get argmax of an empty sequence"),
    ("var", X, dict(ddof=1, correction=1), "ddof and correction can't be provided simultaneously"),
    ("var", X[:, :3], dict(axis=1, mean=X[:, 0]), "same number of dimensions"),
    ("std", X, dict(dtype=np.int32), "must be inexact"),
    ("softmax", X, dict(axis=2), "axis 2 is out of bounds"),
    ("softmax", np.float32(1), {}, "axis -1 is out of bounds"),
    ("log_softmax", X, dict(where=INTS), "where must be None or a boolean array"),
    ("softmax", X, dict(where=MASK.T), "Incompatible shapes for broadcasting"),
    ("softmax", MASK, {}, "does not accept dtype bool"),
]


@pytest.mark.parametrize("op, x, options, phrase", ERRORS)
def test_errors(op, x, options, phrase):
    with pytest.raises(Exception, match=re.escape(phrase) or None) as expected:
        jax_function(op)(x, **options)
    with pytest.raises(expected.type, match=re.escape(phrase) or None):
        getattr(jmo, op)(x, **options)


def test_a_traced_axis_is_refused():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="must be known statically"):
        jax.jit(jmo.sum)(X, 0)


def test_an_index_too_large_for_int32_names_x64():
    assert jax.eval_shape(jmo.argmax, jax.ShapeDtypeStruct((2**31,), np.uint8)).dtype == np.int32
    x = jax.ShapeDtypeStruct((2**31 + 8,), np.uint8)
    with pytest.raises(ValueError, match="x64"):
        jax.eval_shape(jmo.argmax, x)
    with enable_x64(True):
        assert jax.eval_shape(jmo.argmax, x).dtype == np.int64


def test_complex_logsumexp_with_its_sign():
    assert_same(*(f(X + 1j, 1, return_sign=True) for f in (jmo.logsumexp, jax.nn.logsumexp)))


def test_a_named_axis_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="Named reductions"):
        jax.vmap(lambda x: jmo.sum(x, "i"), axis_name="i")(X)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.value_and_grad])
@pytest.mark.usefixtures("kernels_by_default")
def test_debug_nans_and_infs_name_the_op(transform):
    with jax.debug_nans(True):
        assert jmo.sum(np.float32([np.inf, 1])) == np.inf
        with pytest.raises(FloatingPointError, match=r"\(nan\) encountered in sum"):
            transform(jmo.sum)(np.float32([np.inf, -np.inf]))
    with (
        jax.debug_infs(True),
        pytest.raises(FloatingPointError, match=r"\(inf\) encountered in sum"),
    ):
        transform(jmo.sum)(np.float32([3e38, 3e38]))
