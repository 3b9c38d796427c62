"""The XLA forms guard against XLA's faults: lost NaNs, and roundings that fusion skips.

The guards must give right answers where XLA has those faults, and cost nothing elsewhere.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src import compat
from jax_metal_ops._src.cases import oracles
from tests import data, reference
from tests.backends import jax_sees_cuda, run_jitted

pytestmark = pytest.mark.real_xla


@pytest.fixture(params=["cpu", "cuda"] if jax_sees_cuda() else ["cpu"])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_array_keeps_a_nan_of_either_sign(platform, dtype, axis):
    x = data.values((96, 96), dtype)
    x[1, 2], x[3, 4], x[5, 6], x[5, 7], x[8, 6] = np.nan, -np.nan, np.nan, np.inf, np.inf
    x[9, 9], x[9, 10], x[10, 9] = np.inf, -np.inf, -np.inf
    ops = "max", "min", "logsumexp"
    results = run_jitted(
        lambda x: [getattr(jmo, op)(x, axis, implementation="xla") for op in ops], x
    )
    for op, actual in zip(ops, results, strict=True):
        reference.assert_close(actual, reference.reduce(op, x, (axis,)))


PRODUCERS = {
    "product": lambda x: x * 3,
    "product and zero": lambda x: x * 3 + 0,
    "product and what folds to zero": lambda x: x * 3 + jnp.where(np.True_, 0, x),
    "product and a hidden zero": lambda x: jax.jit(lambda x, bias: x * 3 + bias)(x, 0.0),
    "product and terms that cancel": lambda x: x * 3 + 1 - 1,
    "sum": lambda x: x + 100,
    "cast and one": lambda x: (x.astype("float32") * 3).astype(x.dtype) * 1,
}


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("dtype, offset", [("float32", 1e6), ("bfloat16", 40)])
@pytest.mark.parametrize("rows", [4, 256])
def test_a_computed_operand_is_rounded(platform, producer, dtype, offset, rows):
    produce = PRODUCERS[producer]
    x = (data.values((rows, 64)) + np.float32(offset)).astype(jnp.dtype(dtype))
    stored = run_jitted(produce, x)
    ops = "softmax", "var"
    results = run_jitted(
        lambda x: [getattr(jmo, op)(produce(x), -1, implementation="xla") for op in ops], x
    )
    reference.assert_close(results[0], reference.softmax(stored))
    reference.assert_close(results[1], reference.reduce("var", stored, (1,)))


@pytest.mark.parametrize("filters", [{}, dict(top_k=3)], ids=str)
def test_tokens_are_drawn_from_rounded_logits(platform, filters):
    produce, key, x = PRODUCERS["sum"], np.uint32([1, 2]), data.values((256, 8), "bfloat16")
    stored = run_jitted(produce, x)
    actual = run_jitted(lambda x: jmo.sample(key, produce(x), **filters, implementation="xla"), x)
    expected = oracles.sample(key, stored, oracles.support(stored, **filters))
    np.testing.assert_array_equal(actual, expected)


def test_only_long_rows_are_searched_in_a_loop(platform):
    def loops(length, **filters):
        function = jax.jit(lambda key, x: jmo.sample(key, x, **filters, implementation="xla"))
        return function.lower(np.uint32([1, 2]), data.values((2, length))).as_text().count(".while")

    longest = {"cpu": 8, "cuda": 32}[platform]
    assert [loops(n, top_p=0.5) - loops(n) for n in (longest, longest + 1)] == [0, 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_variance_of_half_precision_values_that_hardly_differ(platform, dtype):
    info = jnp.finfo(dtype)
    x = np.repeat(np.array([0.1, 1.1, 1.9, 777, 1999, float(info.max)], info.dtype), 9999).reshape(
        6, -1
    )
    for row, count in (1, 1), (2, 5), (4, 40):
        x[row, :count] = np.nextafter(x[row, 0], info.max)
    actual = run_jitted(lambda x: jmo.var(x, 1, implementation="xla"), x)
    assert actual[[0, 3, 5]].tolist() == [0, 0, 0]
    reference.assert_close(actual, reference.reduce("var", x, (1,)))


def test_the_gradient_of_the_variance_of_tiny_bf16_values(platform):
    x = (data.values((4, 64)) + np.float32(8)) * np.float32(2.0**-110)
    x = x.astype(jnp.bfloat16)
    actual = run_jitted(jax.grad(lambda x: jmo.var(x, 1, implementation="xla").sum()), x)
    exact = x.astype(np.float64) * 2.0**110
    expected = 2 * (exact - exact.mean(1, keepdims=True)) / 64
    np.testing.assert_allclose(np.float64(actual) * 2.0**110, expected, rtol=2**-7, atol=1e-4)


def test_an_exported_program_may_be_given_a_computed_operand(platform):
    x = (data.values((4, 64)) + np.float32(40)).astype(jnp.bfloat16)
    exported = jax.export.export(
        jax.jit(lambda x: jmo.softmax(x, implementation="xla")), platforms=[platform]
    )(x)
    actual = run_jitted(lambda x: exported.call(x * 3), x)
    reference.assert_close(actual, reference.softmax(x * x.dtype.type(3)))


def extra_steps(function, *arguments):
    """Which of the instructions that guards and packed settings add are in the compiled program."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    kinds = "reduce-precision", "sign", "concatenate"
    return {kind for kind in kinds if f" {kind}(" in text}


def test_every_operand_that_may_be_a_product_is_guarded_and_no_other(platform):
    x, zeros = data.values((8, 64)), np.zeros(64, np.float32)

    def steps(computed, x=x):
        return extra_steps(lambda x: jmo.softmax(computed(x), implementation="xla"), x)

    assert steps(lambda x: x) == steps(lambda x: x, x.astype(jnp.bfloat16)) == set()
    for safe in (lambda x: x + 1), (lambda x: jnp.where(x[:, :8] > 0, x @ x.T, -1e9)):
        assert steps(safe) == set()
    products = (lambda x: x * x), (lambda x: x * x + zeros), (lambda x: x[:, :1] @ x[:1])
    for product in (*products, lambda x: jnp.where(zeros == 0, x * x, 1)):
        assert steps(product) == ({"sign"} if platform == "cpu" else set())
    # A GPU's guard is a selection. test_recomputed_inputs.py shows that it works.
    on_cpu = {"reduce-precision"} if platform == "cpu" else set()
    assert steps(lambda x: x.astype(jnp.bfloat16)) == on_cpu


def test_max_takes_a_second_pass_only_where_xla_loses_nan(platform):
    def passes(shape):
        function = jax.jit(lambda x: jmo.max(x, -1, implementation="xla"))
        return "multiply(" in function.lower(data.values(shape)).compile().as_text()

    assert not passes((63, 64))
    assert passes((64, 64)) == (platform == "cpu" and compat.LOSES_NAN.hold)


def test_a_draw_packs_no_settings(platform):
    key = np.uint32([1, 2])
    ours = extra_steps(lambda key: jmo.random.uniform(key, (8, 64), implementation="xla"), key)
    assert ours == extra_steps(lambda key: jax.random.uniform(key, (8, 64)), key)
