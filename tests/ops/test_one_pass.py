"""The XLA forms that save a pass over the data on NVIDIA GPUs.

They are ordinary JAX, so these tests make the CPU run them too.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src import dispatch
from jax_metal_ops._src.cases import oracles
from jax_metal_ops._src.ops.reduce import one_pass
from jax_metal_ops._src.ops.sample import xla_form as sampling
from jax_metal_ops._src.ops.softmax import xla_form as softmax
from tests import data, reference
from tests.backends import only_on, run_jitted
from tests.meshes import mesh_on_any_jax, put

pytestmark = [pytest.mark.real_xla, only_on("xla", "cuda")]

# Each form for NVIDIA GPUs takes one of these steps. The usual forms take none of them, except that
# sampling compares pairs in rows of up to 8 on any platform.
SPECIAL_STEPS = [(one_pass, name) for name in ("statistics", "unrolled", "variance")]
SPECIAL_STEPS += [(sampling, "_by_pairs"), (softmax, "with_early_max")]


@pytest.fixture
def run(backend, monkeypatch):
    """Runs an op's XLA form for NVIDIA GPUs, and fails if that fell back to the usual form."""
    taken, xla, spy = [], dispatch.xla, mock.Mock()
    for module, name in SPECIAL_STEPS:
        spy.attach_mock(mock.Mock(wraps=getattr(module, name)), name)
        monkeypatch.setattr(module, name, getattr(spy, name))

    def on_any_platform(form, only_on=None):
        def noted(*arguments):
            spy.reset_mock()
            results = form(*arguments)
            taken.append(only_on == "cuda" and bool(spy.mock_calls))
            return results

        return xla(noted)

    def run(function, *arrays, **options):
        results = run_jitted(lambda *xs: function(*xs, **options, implementation="xla"), *arrays)
        assert taken and all(taken)
        taken.clear()
        return results

    monkeypatch.setattr(dispatch, "xla", on_any_platform)
    return run


def lines_for(length, count):
    """Random lines and their masks. The first hold special values, and the last are ramps, whose
    running max rises at every step."""
    special, masks = data.special_lines(length)
    ramps = np.geomspace(1e-3, 300, 40)[:, None] * np.linspace(0, 1, length)
    x, where = data.values((count, length)), np.ones((count, length), bool)
    x[: len(special)], where[: len(special)] = special, masks
    x[-len(ramps) :] = ramps
    return x, where


def check_normalization(run, op, x, where, axis):
    def function(x, where, **options):
        return getattr(jmo, op)(x, axis, where=where, **options)

    if op == "logsumexp":
        expected = reference.reduce(op, x, (axis,), where)
    else:
        expected = reference.softmax(x, axis, where, log=op == "log_softmax")
    reference.assert_close(run(function, x, where), expected, scale=0.1 * (op != "softmax"))


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_columns(run, op, dtype):
    x, where = lines_for(256, 1024)
    check_normalization(run, op, x.T.astype(jnp.dtype(dtype)), where.T, 0)


@only_on("cuda")
@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("length, count, axis", [(16385, 90, 1), (300_000, 90, 1), (2048, 1024, 0)])
def test_long_lines(run, op, length, count, axis):
    """The CPU would add their terms one by one, and lose digits."""
    x, where = (np.moveaxis(v, 1, axis) for v in lines_for(length, count))
    check_normalization(run, op, x, where, axis)


@pytest.mark.parametrize("op, dtype", [("softmax", "float16"), ("log_softmax", "bfloat16")])
def test_the_longest_fused_rows_in_half_precision(run, op, dtype):
    x, where = lines_for(8193, 90)
    check_normalization(run, op, x.astype(jnp.dtype(dtype)), where, 1)


@pytest.mark.parametrize("length, dtype", [(3, "float32"), (8, "float32"), (4, "bfloat16")])
def test_logsumexp_of_short_rows(run, length, dtype):
    x, where = lines_for(length, 200)
    check_normalization(run, "logsumexp", x.astype(jnp.dtype(dtype)), where, 1)


@pytest.mark.parametrize("length, dtype", [(3, "float32"), (32, "bfloat16")])
@pytest.mark.parametrize("filters", [dict(top_k=2), dict(top_p=0.7), dict(top_k=9, top_p=0.9)])
def test_sampling_short_rows(run, length, dtype, filters):
    key, (x, _) = np.uint32([1, 2]), lines_for(length, 400)
    x[100:200] = np.round(x[100:200] / 4)  # Rounding makes ties.
    x = x.astype(jnp.dtype(dtype))
    expected = oracles.sample(key, x, oracles.support(x, **filters))
    np.testing.assert_array_equal(run(jmo.sample, key, x, **filters), expected)


def test_the_gradient_of_log_softmax(run):
    x, g, where = data.values((256, 1024)), data.values((256, 1024), seed=1), data.mask((256, 1024))
    x[~where] = np.nan

    def gradient(x, g, where, **options):
        return jax.vjp(lambda x: jmo.log_softmax(x, 0, where=where, **options), x)[1](g)[0]

    expected = reference.softmax_tangent("log_softmax_vjp", x, g, 0, where)
    reference.assert_close(run(gradient, x, g, where), expected, scale=10)


@pytest.mark.parametrize(
    "dtype, length", [("float32", 3), ("float32", 8), ("float16", 7), ("bfloat16", 8)]
)
def test_a_variance_whose_first_entry_is_far_from_the_rest(run, dtype, length):
    info = jnp.finfo(dtype)
    x = data.values((length, 256)) * np.geomspace(1e-4, 1, 256) + 7
    x[0] = 200
    x[:, 0], x[:, 1], x[1, 2], x[2, 3] = float(info.max), 0.1, np.nan, np.inf
    # In this column the squared deviations only just fit the dtype.
    x[0, 4], x[1:, 4] = 0, float(info.max) ** 0.5 * 0.9
    x[:, 5:9] = 1e4 + data.values((length, 4))
    x[1::2, 9] = float(info.max) / 4
    # The sum of the offsets loses their last bits, and that of their squares does not.
    x[0, 10:30], x[1:, 10:30] = -(2.0 ** -np.arange(4, 24)), 1
    x = x.astype(info.dtype)
    actual = run(jmo.var, x, axis=0, ddof=1)
    assert actual[np.r_[0, 1, 9]].tolist() == [0, 0, np.inf]
    reference.assert_close(actual, reference.reduce("var", x, (0,), ddof=1))


def test_squares_that_underflow_leave_no_negative_variance(run):
    x = np.tile(np.geomspace(1e-24, 1e-17, 500, dtype=np.float32), (8, 1))
    x[0] = 0
    assert (run(jmo.var, x, axis=0) >= 0).all()


@only_on("xla")
@pytest.mark.parametrize("op, length", [("logsumexp", 256), ("var", 8)])
def test_lines_split_over_devices(run, op, length):
    x = data.values((length, 1024))
    split = put(x, mesh_on_any_jax(), ("a", "b"))
    reference.assert_close(run(getattr(jmo, op), split, axis=0), reference.reduce(op, x, (0,)))


@pytest.mark.parametrize("op", [jmo.softmax, jmo.logsumexp])
def test_only_nvidia_takes_them(backend, op):
    traced = jax.jit(lambda x: op(x, 0, implementation="xla")).trace(data.values((256, 1024)))
    counts = [
        traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.reduce(")
        for platform in ("cuda", "cpu")
    ]
    assert counts == [1, 2]
