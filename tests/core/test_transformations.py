"""Eager calls, vmap, scan and checkpoint, and the calls that may overwrite their input."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests import data, reference
from tests.reference import assert_close


@pytest.mark.parametrize("disable_jit", [False, True])
def test_eager(backend, disable_jit):
    x = data.values((3, 8))
    with backend.expecting_kernels(), jax.disable_jit(disable_jit):
        assert_close(jmo.softmax(x, implementation=backend.name), reference.softmax(x))
        assert_close(jmo.argmax(x, 1, implementation=backend.name), x.argmax(1))


def check_vmap(backend, function, oracle, stacks, in_axes):
    arguments, entries = data.mapped(stacks, in_axes)
    actual = backend.run(
        lambda *a, **k: jax.vmap(functools.partial(function, **k), in_axes)(*a), *arguments
    )
    assert_close(actual, np.stack([oracle(*entry) for entry in entries]))


@pytest.mark.parametrize("options", [dict(axis=0), dict(is_causal=True)], ids=str)
@pytest.mark.parametrize(
    "in_axes", list(itertools.product([None, 0, 2], [None, 1], [None, 0]))[1:], ids=str
)
def test_vmap_of_softmax(backend, options, in_axes):
    def of(softmax):
        return lambda x, where, scale, **k: softmax(x, where=where, scale=scale, **options, **k)

    stacks = data.values((3, 4, 8)), data.mask((3, 8)), data.values(3, seed=3) / 3
    check_vmap(backend, of(jmo.softmax), of(reference.softmax), stacks, in_axes)


@pytest.mark.parametrize("op", ["var", "argmax"])
@pytest.mark.parametrize("in_axes", [(0, None), (1, 0), (2, None), (3, 1), (None, 0)], ids=str)
def test_vmap_of_reductions(backend, op, in_axes):
    check_vmap(
        backend,
        lambda x, where, **k: getattr(jmo, op)(x, (0, 2), where=where, **k),
        lambda x, where: reference.reduce(op, x, (0, 2), where),
        (data.values((3, 2, 4, 8)), data.mask((3, 8))),
        in_axes,
    )


def test_no_transposed_or_expanded_copy(on_the_cpu):
    def function(x, where):
        y = jmo.softmax(x, 1, where, scale=0.5, implementation="cpu")
        return jax.vmap(functools.partial(jmo.argmax, axis=(0, 2), implementation="cpu"), 1)(y)

    text = jax.jit(function).lower(data.values((2, 3, 4, 5)), data.mask((3, 1, 5))).as_text()
    assert "transpose" not in text
    assert not re.search(r"(broadcast_in_dim|multiply).*2x3x4x5", text)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", [9, 301])
def test_attention_overwrites_its_scores(backend, dtype, length):
    def probabilities(x, bias, **extra):
        return jmo.softmax(x + bias, scale=0.5, is_causal=True, **extra)

    x, bias = (data.values((2, length, length), dtype, seed) for seed in (0, 2))
    expected = reference.softmax(x + bias, scale=0.5, is_causal=True)
    assert_close(backend.run(probabilities, x, bias), expected)
    function = jax.jit(functools.partial(probabilities, implementation=backend.name))
    text = function.lower(x, bias).as_text()
    assert ("output_operand_alias" in text) == (backend.name in ("cpu", "cuda"))


@pytest.mark.usefixtures("kernels_by_default")
def test_an_input_that_is_still_needed_is_not_overwritten():
    def used_before(x):
        scores = x @ x
        return scores.sum(), jmo.softmax(scores, scale=2)

    def used_after(x):
        scores = x @ x
        return jmo.softmax(scores, scale=2), scores

    x = data.values((8, 8))
    for function in (used_before, lambda x: jmo.softmax(x.reshape(4, 16), scale=2)):
        assert "output_operand_alias" not in jax.jit(function).lower(x).as_text()
    np.testing.assert_array_equal(jax.jit(used_after)(x)[1], jax.jit(jnp.matmul)(x, x))


@pytest.mark.parametrize("options", [{}, {"scale": 2}])
def test_log_softmax_overwrites_its_logits_unless_its_gradient_needs_them(on_the_cpu, options):
    def loss(x):
        return jmo.log_softmax(x + 1, implementation="cpu", **options)[0, 0]

    x = data.values((8, 8))
    assert "output_operand_alias" in jax.jit(loss).lower(x).as_text()
    assert "output_operand_alias" not in jax.jit(jax.value_and_grad(loss)).lower(x).as_text()


def test_grad_through_scan_and_checkpoint(backend):
    def gradient(softmax, logsumexp, xs):
        @jax.checkpoint
        def step(carry, x):
            y = softmax(carry + x)
            return y, logsumexp(y * x)

        return jax.grad(lambda xs: jax.lax.scan(step, xs[0], xs)[1].sum())(xs)

    def ours(xs, **extra):
        return gradient(*(functools.partial(f, **extra) for f in (jmo.softmax, jmo.logsumexp)), xs)

    xs = data.values((4, 3, 8))
    expected = jax.jit(functools.partial(gradient, jax.nn.softmax, jax.nn.logsumexp))(xs)
    np.testing.assert_allclose(backend.run(ours, xs), expected, rtol=1e-4, atol=1e-6)
