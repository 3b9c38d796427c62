"""Attention under JAX's transformations.

Derivatives are compared with finite differences of the oracle.
"""

import functools
import math
import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.attention import oracle
from jax_metal_ops._src.ops.attention.dot_product import attend
from tests.backends import CPU, XLA, Backend, enable_x64, reloaded
from tests.calls import TARGETS, custom_calls, jit
from tests.ops.attention.everything import (
    STATIC,
    assert_near,
    both,
    exact_both,
    exact_gradients,
    exact_output,
    floats_of,
    gradients,
    operands,
    output,
    without,
)

X = operands()
FLOATS = floats_of(X)
DIRECTION = floats_of(operands(1))
ON_CPU = dict(implementation="cpu")
pytestmark = pytest.mark.usefixtures("on_the_cpu", "exact_products")


def run(function, *arguments, strategy=None):
    with CPU.expecting_kernels(strategy):
        return jax.block_until_ready(jit(function)(*arguments))


def slope(function, direction=DIRECTION, x=X, step=1e-5):
    ahead, behind = (
        function(x | {name: x[name] + h * np.float64(d) for name, d in direction.items()})
        for h in (step, -step)
    )
    return jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def dot(a, b):
    return sum(jnp.sum(a[name] * jnp.nan_to_num(b[name])) for name in a)


def test_reverse_mode(backend):
    actual = backend.run(both, X, strategy=backend.named("attention_gradient"))
    assert_near(actual, exact_both(X))


@pytest.mark.parametrize("disable_jit", [False, True])
def test_eager(disable_jit):
    with CPU.expecting_kernels("attention_gradient"), jax.disable_jit(disable_jit):
        assert_near(both(X, **ON_CPU), exact_both(X))


@pytest.mark.parametrize("name", FLOATS)
def test_only_a_differentiated_bias_has_a_gradient(name):
    function = jax.grad(lambda y: output(X | {name: y}, **ON_CPU).sum())
    text = jax.jit(function).lower(X[name]).as_text()
    assert re.findall(r"has_bias_gradient = (\w+)", text) == [str(name == "bias").lower()]
    assert "dot_general" not in text


def test_a_bias_that_is_alike_for_all_keys_needs_no_gradient():
    x = X | {"bias": X["bias"][..., :1]}
    assert "has_bias_gradient = false" in jit(lambda x: both(x, **ON_CPU)).lower(x).as_text()
    assert_near(run(lambda x: both(x, **ON_CPU), x), exact_both(x))


@pytest.mark.parametrize(
    "bias_keys", [slice(None), slice(1)], ids=["bias", "one bias for all keys"]
)
def test_the_residuals_derivatives(bias_keys):
    x, direction = ({**d, "bias": d["bias"][..., bias_keys]} for d in (X, DIRECTION))
    weights = np.nan_to_num(X["cotangent"][..., 0])

    def residual(floats):
        return output(x | floats, return_residual=True, **ON_CPU)[1]

    def derivatives(floats):
        gradient = jax.grad(lambda floats: jnp.sum(residual(floats) * weights))
        twice = jax.grad(lambda floats: dot(gradient(floats), direction))(floats)
        first, second = jax.jvp(gradient, (floats,), (direction,))
        return jax.jvp(residual, (floats,), (direction,))[1], first, second, twice

    def exact_residual(x):
        return oracle.attention(**without(x, "cotangent"), **STATIC, return_residual=True)[1]

    def exact_gradient(x):
        return exact_gradients(
            x | dict(cotangent=np.zeros_like(X["query"]), residual_cotangent=weights)
        )

    second = slope(exact_gradient, direction, x)
    expected = slope(exact_residual, direction, x), exact_gradient(x), second, second
    assert_near(run(derivatives, floats_of(x)), expected, 1e-4)


def test_an_unused_residual_costs_the_gradient_nothing():
    gradient = jax.grad(lambda f: output(X | f, return_residual=True, **ON_CPU)[0].sum())
    assert "has_residual_cotangent = false" in jax.jit(gradient).lower(FLOATS).as_text()


def test_linear_transpose_in_the_values():
    def transposed(x):
        linear = jax.linear_transpose(lambda v: output(x | {"value": v}, **ON_CPU), x["value"])
        return linear(x["cotangent"])[0]

    assert_near(run(transposed, X), exact_gradients(X)["value"])


def test_forward_mode():
    def tangents(x, direction):
        def function(floats):
            return output(x | floats, **ON_CPU)

        y, linear = jax.linearize(function, floats_of(x))
        alone = jax.jvp(lambda s: function({"scale": s}), (x["scale"],), (direction["scale"],))
        return y, jax.jvp(function, (floats_of(x),), (direction,))[1], linear(direction), alone[1]

    whole, alone = slope(exact_output), slope(exact_output, {"scale": DIRECTION["scale"]})
    assert_near(run(tangents, X, DIRECTION), (exact_output(X), whole, whole, alone))


def _over_reverse(x, direction):
    return jax.jvp(lambda f: gradients(x | f, **ON_CPU), (floats_of(x),), (direction,))[1]


def _twice_reverse(x, direction):
    return jax.grad(lambda f: dot(gradients(x | f, **ON_CPU), direction))(floats_of(x))


def _over_forward(x, direction):
    def projected(floats):
        y, tangent = jax.jvp(lambda f: output(x | f, **ON_CPU), (floats,), (direction,))
        return jnp.sum(tangent * jnp.nan_to_num(x["cotangent"])), y

    return jax.grad(projected, has_aux=True)(floats_of(x))[0]


@pytest.mark.parametrize("way", [_over_reverse, _twice_reverse, _over_forward])
def test_second_order(way):
    assert_near(jit(way)(X, DIRECTION), slope(exact_gradients), 1e-4)


def test_the_gradient_is_linear_in_its_cotangent():
    def transposed_twice(x, direction):
        _, pull_back = jax.vjp(lambda floats: output(x | floats, **ON_CPU), floats_of(x))
        return jax.linear_transpose(pull_back, x["cotangent"])((direction,))[0]

    direction = jax.tree.map(np.nan_to_num, DIRECTION)
    assert_near(jit(transposed_twice)(X, direction), slope(exact_output))


def test_jacobians_and_a_hessian():
    """These are in the scale and in a bias that broadcasts, so only those tangents are mapped."""
    x = without(X, "mask") | {"bias": X["bias"][0, 0, 0]}
    steps = [{"scale": e[0], "bias": e[1:]} for e in np.eye(1 + x["bias"].size)]

    def function(both):
        return output(x | {"scale": both[0], "bias": both[1:]}, **ON_CPU)[:, :2, 0, 0]

    def total(both):
        y = output(x | {"scale": both[0], "bias": both[1:]}, **ON_CPU)
        return jnp.sum(y * np.nan_to_num(x["cotangent"]))

    ways = jax.jacfwd(function), jax.jacrev(function), jax.hessian(total)
    point = np.append(x["scale"], x["bias"])
    actual = run(lambda both: [way(both) for way in ways], point, strategy="attention_gradient")
    jacobian = np.stack([slope(exact_output, step, x)[:, :2, 0, 0] for step in steps], -1)
    rows = (slope(exact_gradients, step, x) for step in steps)
    hessian = np.stack([np.append(row["scale"], row["bias"]) for row in rows])
    assert_near(actual, [jacobian, jacobian, hessian], 1e-4)


def mapped_case(names, axis):
    """Gives the operands with those names mapped, the operands of each entry, and `in_axes`."""
    entries = [X | {name: operands(seed)[name] for name in names} for seed in (1, 2, 3)]
    axes = {name: min(axis, X[name].ndim) if name in names else None for name in X}
    mapped = {name: np.stack([x[name] for x in entries], axes[name]) for name in names}
    return X | mapped, entries, axes


@pytest.mark.parametrize(
    "axis, names",
    [(2, ["key", "mask", "scale", "query_offset"]), pytest.param(0, [*X], marks=pytest.mark.slow)],
)
def test_vmap_of_grad(backend, axis, names):
    x, entries, axes = mapped_case(names, axis)
    actual = backend.run(lambda x, **o: jax.vmap(lambda x: both(x, **o), (axes,))(x), x)
    assert_near(actual, stacked(map(exact_both, entries)))


@pytest.mark.parametrize("names", [["query"], ["bias", "key_value_seq_lengths"]], ids=str)
def test_grad_of_vmap_and_vmap_of_a_linearized_call(names):
    x, entries, axes = mapped_case(names, 1)

    def of_vmap(x):
        def function(floats):
            return jax.vmap(functools.partial(output, **ON_CPU), (axes,))(x | floats)

        return jax.vjp(function, floats_of(x))[1](jnp.stack(3 * [x["cotangent"]]))[0]

    def of_linearized(x):
        def push(x, direction):
            return jax.jvp(lambda f: output(x | f, **ON_CPU), (floats_of(x),), (direction,))[1]

        def linear(direction):
            return jax.vmap(jax.jit(push), (axes, floats_of(axes)))(x, direction)

        return jax.vjp(linear, floats_of(x))[1](jnp.stack(3 * [x["cotangent"]]))[0]

    expected = {
        name: each.sum(0) if axes[name] is None else np.moveaxis(each, 0, axes[name])
        for name, each in stacked(map(exact_gradients, entries)).items()
    }
    assert_near(run(lambda x: [of_vmap(x), of_linearized(x)], x), [expected, expected])


def test_vmap_copies_and_expands_nothing():
    x, _, axes = mapped_case(["query", "key", "value", "cotangent"], 0)
    function = jax.vmap(lambda x: both(x, **ON_CPU), (axes,))
    text = jax.jit(function).lower(x).as_text()
    assert not re.search(r"(transpose|reshape) .*x8xf32", text)
    for call in re.findall(r"custom_call @jax_metal_ops.* : (.*) ->", text):
        assert "<1x1x4x6x10xf32>, tensor<1x2x1x6x10xi1>" in call
    assert len(custom_calls(text) & TARGETS) == 2


@pytest.mark.parametrize("batch", [(), (3, 2)], ids=str)
def test_any_number_of_batch_axes(batch):
    x, entries, _ = mapped_case(without(X, "scale", "bias"), 0)
    x = without(x, "cotangent")
    expected = np.stack([exact_output(entry) for entry in entries])
    if not batch:
        x = {name: each[0, 0] if each.ndim else each for name, each in x.items()}
        x, expected = x | {"bias": X["bias"][0]}, expected[0, 0]
    assert_near(run(lambda x: attend(**x, **STATIC, **ON_CPU), x), expected)


def test_scan_and_checkpoint():
    x, entries, _ = mapped_case(["query", "query_offset"], 0)

    def total(floats):
        @jax.checkpoint
        def step(carry, own):
            y = output(X | floats | own, **ON_CPU)
            return carry + jnp.sum(y * np.nan_to_num(X["cotangent"])), None

        scanned = {"query": floats["query"], "query_offset": x["query_offset"]}
        return jax.lax.scan(step, np.float32(0), scanned)[0]

    each = stacked(map(exact_gradients, entries))
    expected = {name: g if name == "query" else g.sum(0) for name, g in each.items()}
    assert_near(run(jax.grad(total), floats_of(x), strategy="attention_gradient"), expected)


@pytest.mark.parametrize("implementation", [None, "cpu"])
def test_export_with_symbolic_sizes(implementation):
    b, t, s = jax.export.symbolic_shape("b, t, s")
    sizes = {3: b, 6: t, 10: s}
    types = {
        name: jax.ShapeDtypeStruct([sizes.get(n, n) for n in each.shape], each.dtype)
        for name, each in operands(batch=3).items()
    }
    function = reloaded(both, types, implementation=implementation)
    x = operands(batch=5, queries=7, keys=9)
    with Backend(implementation or "xla").expecting_kernels():
        assert_near(jit(function)(x), exact_both(x))


def test_symbolic_sizes_as_arguments():
    def last_queries(q, k):
        offset, size = k.shape[1] - q.shape[1], (q.shape[1], 0)
        return jmo.dot_product_attention(q, k, k, query_offset=offset, local_window_size=size)

    q, k = X["query"][:, :3], X["key"][:, :-1]
    shapes = jax.export.symbolic_args_specs((q, k), ("_, t, _, h", "_, s, _, h"))
    actual = jax.export.export(jax.jit(last_queries), platforms=["cpu"])(*shapes).call(q, k)
    assert_near(actual, oracle.attention(q, k, k, query_offset=6, local_window_size=(3, 0)))


def test_memory_is_linear():
    x = jax.ShapeDtypeStruct((1, 32768, 4, 64), np.float32)

    def loss(q, k, v, scale):
        return jnp.sum(
            jmo.dot_product_attention(q, k, v, scale=scale, is_causal=True, **ON_CPU) ** 2
        )

    compiled = jax.jit(jax.grad(loss, range(4))).lower(x, x, x, 0.1).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 4 * math.prod(x.shape)


@pytest.mark.parametrize(
    "precision, exact",
    [
        *((name, False) for name in (None, "bfloat16", "tensorfloat32", "TF32_TF32_F32")),
        *((name, True) for name in ("highest", "float32", "F32_F32_F32", "TF32_TF32_F32_X3")),
    ],
)
def test_the_precision_is_that_at_the_call(precision, exact):
    def lowered(implementation):
        def function(floats):
            with jax.default_matmul_precision(precision):
                return output(X | floats, implementation=implementation).sum()

        with jax.default_matmul_precision("bfloat16" if exact else "highest"):
            return jax.jit(jax.value_and_grad(function)).lower(FLOATS).as_text()

    assert re.findall(r"exact = (\w+)", lowered("cpu")) == 2 * [str(exact).lower()]
    assert {"HIGHEST" in line for line in re.findall("dot_general.*", lowered("xla"))} == {exact}


def test_exact_products_can_be_forced():
    with jax.default_matmul_precision("default"):
        function = jax.jit(lambda q: attend(q, q, q, exact=True, **ON_CPU))
        assert "exact = true" in function.lower(X["query"]).as_text()


@pytest.mark.usefixtures("kernels_by_default")
def test_f64_has_its_own_accuracy():
    with enable_x64(True), XLA.expecting_kernels():
        x = X | {name: np.float64(X[name]) for name in (*FLOATS, "cotangent")}
        assert_near(jit(both)(x), exact_both(x), 1e-13)


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_debug_nans_passes_over_an_unused_cache(implementation):
    x = jax.device_put(X)
    with jax.debug_nans(True):
        assert_near(output(x, implementation=implementation), exact_output(X))
        with pytest.raises(FloatingPointError, match="nan"):
            output(x | {"query_seq_lengths": np.int32([6, 6])}, implementation=implementation)
