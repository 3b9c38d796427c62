"""Programs for the platform of the jax-mps plugin. Lowering for it needs no device."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src import compat
from jax_metal_ops._src.cases.attention import oracle
from jax_metal_ops._src.cases.oracles import softmax
from tests import data
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("on_the_cpu")
Q, K, V = (data.values((2, 6, heads, 8), seed=i) / 3 for i, heads in enumerate((4, 2, 2)))


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("mps",)).as_text()


@pytest.fixture
def fused_calls(monkeypatch):
    """Replaces JAX's attention as the plugin does: with a function that has only a custom_vjp."""
    calls, original = [], jax.nn.dot_product_attention

    def replacement(query, key, value, *, scale, is_causal):
        assert query.ndim == 4 and type(scale) is float
        calls.append(is_causal)
        plain = partial(original, scale=scale, is_causal=is_causal, implementation="xla")
        fused = jax.custom_vjp(plain)
        fused.defvjp(partial(jax.vjp, plain), lambda pull_back, g: pull_back(g))
        return fused(query, key, value)

    monkeypatch.setattr(jax.nn, "dot_product_attention", replacement)
    return calls


@pytest.fixture
def run_as_on_mps(monkeypatch):
    """The CPU runs the forms that we would give the plugin."""
    monkeypatch.setattr(compat, "platforms_of", lambda ctx: ("mps",))
    return lambda function, *arguments: jax.jit(lambda *xs: function(*xs))(*arguments)


@pytest.mark.parametrize(
    "options, keys, is_fused",
    [
        ({}, 6, True),
        (dict(scale=0.3), 4, True),
        (dict(is_causal=True), 6, True),
        (dict(is_causal=True), 4, False),
        (dict(is_causal=True, query_offset=1), 6, False),
        (dict(mask=data.mask((2, 4, 6, 6))), 6, False),
        (dict(bias=np.ones(6, np.float32)), 6, False),
        (dict(local_window_size=(2, 0)), 6, False),
        (dict(key_value_seq_lengths=np.int32([3, 4])), 6, False),
        (dict(return_residual=True), 6, False),
        (dict(implementation="xla"), 6, False),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else str(value),
)
def test_which_attention_the_plugin_is_given(fused_calls, options, keys, is_fused):
    lowered(partial(jmo.dot_product_attention, **options), Q, K[:, :keys], V[:, :keys])
    assert fused_calls == [options.get("is_causal", False)] * is_fused


def test_no_other_platform_calls_the_replacement(fused_calls):
    jax.jit(lambda *xs: jmo.dot_product_attention(*xs)).lower(Q, K, V)
    jax.export.export(jax.jit(jmo.dot_product_attention), platforms=["mps"])(Q, K, V)
    assert not fused_calls


def test_attention_keeps_every_transformation(fused_calls, run_as_on_mps):
    attend = partial(jmo.dot_product_attention, is_causal=True)

    def transformed(q, k, v):
        mapped = jax.vmap(attend, (0, None, None))(jnp.stack([q, -q]), k, v)
        tangent = jax.jvp(partial(attend, q, k), (v,), (v,))[1]
        of_scale = jax.grad(lambda scale: jnp.sum(attend(q, k, v, scale=scale) * q))(8**-0.5)
        return mapped[0], tangent, *jax.vjp(attend, q, k, v)[1](q), of_scale

    actual = run_as_on_mps(transformed, Q, K, V)
    assert len(fused_calls) >= 2  # the mapped call, and the gradient
    output, gradients = (
        f(Q, K, V, is_causal=True) for f in (oracle.attention, partial(oracle.gradients, Q))
    )
    for a, e in zip(actual, (output, output, *gradients[:3], gradients.scale), strict=True):
        assert_close(a, e, scale=4)


def operations(text):
    return re.findall(r"= \"?stablehlo\.(\w+)", text)


@pytest.mark.parametrize("axis", [0, -1])
def test_a_plain_softmax_has_exactly_the_steps_of_jaxs(axis):
    ours, theirs = (operations(lowered(partial(m.softmax, axis=axis), Q)) for m in (jmo, jax.nn))
    assert ours == theirs and {"subtract", "exponential", "divide"} <= set(ours)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_softmax_keeps_its_meaning(run_as_on_mps, dtype):
    x, mask = data.special_lines(9)
    masked = partial(jmo.softmax, where=mask)
    actual = run_as_on_mps(masked, x.astype(dtype))
    assert_close(actual, softmax(x.astype(dtype), where=mask))
