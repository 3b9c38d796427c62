"""Attention's functions, sinks and dropout under JAX's transformations, and as the default runs
them.

The kernels' values have their own tests, so here JAX's own derivatives of plain JAX are the oracle.
"""

import functools
import re

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.attention.variants import VARIANTS, in_plain_jax
from tests.backends import CPU, launches_since, reloaded
from tests.calls import jit
from tests.ops.attention.everything import assert_near
from tests.ops.attention.harness import normal

pytestmark = pytest.mark.usefixtures("on_the_cpu", "exact_products")
OURS = functools.partial(jmo.dot_product_attention, implementation="cpu")


def operands(seed=0, batch=2, length=9, heads=4):
    shapes = dict.fromkeys("qkv", (batch, length, heads, 8))
    shapes |= dict(
        slopes=(heads,), table=(2 * length, heads), of_keys=(batch, length), sinks=(heads,)
    )
    floats = {name: normal(shape, seed=[seed, i]) for i, (name, shape) in enumerate(shapes.items())}
    documents = (np.random.default_rng(seed).random((batch, length)) < 0.2).cumsum(1, np.int32)
    return floats | dict(cap=np.float32(2 + seed)), dict(
        documents=documents, key=np.uint32([seed, 1])
    )


def attend(function, floats, others):
    x = jax.tree.map(jnp.asarray, floats | others)

    def score_mod(s, b, h, i, j):
        shift = x["slopes"][h] * (j - i) / 8 + x["table"][i - j, h] + x["of_keys"][b, j]
        return x["cap"] * jnp.tanh((s + shift) / x["cap"])

    return function(
        *(x[name] for name in "qkv"),
        is_causal=True,
        score_mod=score_mod,
        mask_mod=lambda b, h, i, j: x["documents"][b, i] == x["documents"][b, j],
        sinks=x["sinks"],
        dropout_rate=0.2,
        dropout_key=x["key"],
    )


def loss(function, floats, others):
    return jnp.sin(attend(function, floats, others)).sum()


def both(function, floats, others):
    output, pull_back = jax.vjp(lambda floats: attend(function, floats, others), floats)
    return output, *pull_back(jnp.cos(output))


def assert_as_plain(transformed, *arguments, tolerance=1e-4):
    """`transformed` takes an attention function, and then the arguments."""
    with CPU.expecting_kernels():
        actual = jax.block_until_ready(jit(functools.partial(transformed, OURS))(*arguments))
    assert_near(actual, jit(functools.partial(transformed, in_plain_jax))(*arguments), tolerance)


@pytest.mark.parametrize(
    "mapped", ["all", "q", "cap", "table", "of_keys", "sinks", "documents", "key"]
)
def test_vmap(mapped):
    entries = [operands(seed) for seed in range(3)]
    stacks = jax.tree.map(lambda *xs: np.stack(xs), *entries)
    axes = tuple({name: 0 if mapped in (name, "all") else None for name in part} for part in stacks)
    given = [
        {n: x if own[n] == 0 else x[0] for n, x in part.items()}
        for part, own in zip(stacks, axes, strict=True)
    ]

    def transformed(function, floats, others):
        total = jax.grad(
            lambda floats: jax.vmap(functools.partial(loss, function), axes)(floats, others).sum()
        )
        return jax.vmap(functools.partial(both, function), axes)(floats, others), total(floats)

    assert_as_plain(transformed, *given)


def test_forward_mode_and_second_derivatives():
    def transformed(function, floats, others, direction):
        gradient = jax.grad(functools.partial(loss, function, others=others))
        tangent = jax.jvp(
            functools.partial(attend, function, others=others), (floats,), (direction,)
        )

        def along(floats):
            return sum(map(jnp.vdot, *map(jax.tree.leaves, (gradient(floats), direction))))

        return tangent, jax.jvp(gradient, (floats,), (direction,)), jax.grad(along)(floats)

    assert_as_plain(transformed, *operands(), operands(1)[0], tolerance=3e-4)


def test_jacobians_in_a_captured_array():
    def transformed(function, floats, others):
        def output(small):
            return attend(function, floats | small, others)[0, -1, :, 0]

        small = {name: floats[name] for name in ("slopes", "table", "sinks")}
        return jax.jacrev(output)(small), jax.jacfwd(output)(small)

    assert_as_plain(transformed, *operands())


def test_layers_in_a_scan_with_remat():
    def transformed(function, floats, others):
        def total(floats):
            @jax.checkpoint
            def layer(q, n):
                given = floats | dict(q=q, cap=floats["cap"] + n)
                return attend(
                    function, given, others | dict(key=jax.random.fold_in(others["key"], n))
                ), None

            return jax.lax.scan(layer, floats["q"], jnp.arange(2))[0].sum()

        return jax.value_and_grad(total)(floats)

    assert_as_plain(transformed, *operands())


def test_a_traced_rate_has_a_gradient():
    q, key = operands()[0]["q"], jax.random.key(3)

    def total(function, rate):
        if function is OURS:
            return jnp.sin(OURS(q, q, q, dropout_rate=rate, dropout_key=key)).sum()
        return jnp.sin(
            in_plain_jax(q, q, q, dropout_rate=0.25, dropout_key=key) * 0.75 / (1 - rate)
        ).sum()

    assert_as_plain(lambda function, rate: jax.value_and_grad(total, 1)(function, rate), 0.25)
    assert np.isnan(jit(functools.partial(total, OURS))(1.5))


@pytest.mark.usefixtures("kernels_by_default")
@pytest.mark.parametrize("impl, partitionable", [("rbg", True), ("threefry2x32", False)])
def test_other_keys_draw_as_they_do_in_jax(impl, partitionable):
    q = operands()[0]["q"]
    with jax.threefry_partitionable(partitionable):
        options = dict(dropout_rate=0.4, dropout_key=jax.random.key(1, impl=impl))
        call = functools.partial(jmo.dot_product_attention, **options)
        assert_near(call(q, q, q), in_plain_jax(q, q, q, **options))
        assert "keys other than" in str(jmo.explain(call, q, q, q))


def test_new_values_compile_nothing():
    """Even a number that is written into the function is only a value, in an eager call."""

    def call(seed):
        floats, others = operands(seed)
        options = dict(
            score_mod=lambda s, *_: (3.5 + seed) * jnp.tanh(s), dropout_rate=0.1 * (seed + 1)
        )
        options["dropout_key"], q = others["key"], floats["q"]
        return both(OURS, floats, others), OURS(q, q, q, **options)

    compilations = []
    call(0)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.append(event) if "backend_compile" in event else None
    )
    results, _ = call(1)
    assert not compilations
    assert_near(results, both(in_plain_jax, *operands(1)), 1e-4)


def scalarly(function):
    """Lets plain JAX, which passes whole arrays, call a function of scalars."""
    return lambda *xs: jnp.vectorize(function)(*xs)


UNSUPPORTED = {
    "the operation lgamma": lambda s, b, h, i, j: jax.lax.lgamma(2 + s * s),
    "key<fry>": lambda s, b, h, i, j: (
        s * jax.random.uniform(jax.random.fold_in(jax.random.fold_in(jax.random.key(0), i), j))
    ),
    "complex64": lambda s, b, h, i, j: (jnp.exp(1j * i) * jnp.exp(-1j * j) * s).real,
    "more than 32 numbers": lambda s, b, h, i, j: (
        s + jnp.sin(jnp.arange(40.0) * i) @ jnp.cos(jnp.arange(40.0) * j) / 9
    ),
    "more than 512 steps": lambda s, *_: functools.reduce(
        lambda x, _: jnp.sin(x) * 1.01, range(300), s
    ),
}


@pytest.mark.usefixtures("kernels_by_default")
@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_the_compiler_does_not_take_runs_in_jax(cause):
    def total(function, score_mod, q):
        return jnp.sin(function(q, q, q, score_mod=score_mod)).sum()

    q, score_mod = operands()[0]["q"], UNSUPPORTED[cause]
    ours = jax.value_and_grad(functools.partial(total, jmo.dot_product_attention, score_mod))
    assert cause in str(jmo.explain(ours, q))
    assert_near(
        jit(ours)(q),
        jit(jax.value_and_grad(functools.partial(total, in_plain_jax, scalarly(score_mod))))(q),
        1e-4,
    )
    with pytest.raises(ValueError, match=f"'cpu' has no kernel for .*{cause}"):
        OURS(q, q, q, score_mod=score_mod)


@pytest.mark.parametrize("dtype", ["bfloat16", "uint8", "bool", "uint32", "int16"])
def test_captured_arrays_of_any_dtype(dtype):
    q = operands()[0]["q"]
    small, table = (jnp.asarray(np.arange(n) * -7 % 5 - 2).astype(dtype) for n in (9, 18))

    def transformed(function):
        def score_mod(s, b, h, i, j):
            is_near = (small[i] < small[j]) | (table[i + j] > small[h])
            return jnp.where(is_near, s, s / 2)

        return function(q, q, q, score_mod=score_mod)

    assert_as_plain(transformed)


def test_positions_take_no_memory():
    """Only the slopes become an operand. An array of positions would cost a launch of its own."""
    q, slopes = jnp.ones((1, 7, 3, 4)), jnp.arange(3.0)
    options = dict(
        score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i), mask_mod=lambda b, h, i, j: j != i
    )
    text = jax.jit(lambda q: OURS(q, q, q, **options)).lower(q).as_text()
    assert re.findall(r"has_(\w+) = true", text) == ["query_floats"]
    assert "tensor<1x3x1x1xf32>" in text


def test_the_functions_see_the_offset():
    floats, _ = operands()
    q, offsets = floats["q"], np.int32([3, 5])
    options = dict(
        score_mod=lambda s, b, h, i, j: s * jnp.cos(i), mask_mod=lambda b, h, i, j: j <= i
    )
    last = np.stack([q[b, n : n + 2] for b, n in enumerate(offsets)])
    whole = in_plain_jax(q, q, q, **options)
    assert_near(
        OURS(last, q, q, query_offset=offsets, **options), np.stack([whole[0, 3:5], whole[1, 5:7]])
    )


@pytest.mark.parametrize("implementation", [None, "cpu"])
def test_export(implementation):
    def function(floats, others, implementation):
        return both(functools.partial(OURS, implementation=implementation), floats, others)

    call = reloaded(function, *operands(), implementation=implementation)
    assert_near(call(*operands(1)), both(in_plain_jax, *operands(1)), 1e-4)


@pytest.mark.parametrize("implementation", [None, "cpu"])
def test_export_with_symbolic_sizes(implementation):
    def function(q, slopes, function=functools.partial(OURS, implementation=implementation)):  # noqa: B008
        options = VARIANTS["ALiBi"].options(jnp, slopes) | VARIANTS["dropout"].options(
            jnp, jax.random.key(0)
        )
        return jax.grad(lambda q: jnp.sin(function(q, q, q, **options)).sum())(q)

    floats, _ = operands()
    q = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 4, 8"), np.float32)
    exported = jax.export.export(jax.jit(function), disabled_checks=jmo.export_checks())(
        q, floats["slopes"]
    )
    arguments = floats["q"], jnp.asarray(floats["slopes"])
    assert_near(exported.call(*arguments), function(*arguments, in_plain_jax), 1e-4)


@pytest.mark.parametrize("name", [*VARIANTS][1:])
def test_the_default_takes_the_kernels_at_a_real_size(name):
    q, variant = normal((1, 700, 4, 64)), VARIANTS[name]
    options = variant.options(jnp, jnp.asarray(variant.array((1, 4, 700, 700))))

    def gradient(function):
        return jit(jax.grad(lambda q: jnp.sin(function(q, q, q, is_causal=True, **options)).sum()))(
            q
        )

    before = native.counts()
    actual = jax.block_until_ready(gradient(jmo.dot_product_attention))
    assert any("attention_gradient" in each for each in launches_since(before).values())
    assert_near(actual, gradient(in_plain_jax), 1e-4)


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_memory_is_linear_in_the_lengths(implementation):
    """One head's scores alone would take 4 GiB. The table's gradient is among the results."""
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands(0, 1, 2**15, 1))
    function = functools.partial(both, functools.partial(OURS, implementation=implementation))
    assert jit(function).lower(*types).compile().memory_analysis().temp_size_in_bytes < 2**28


def _bias_in_a_cond(function, q, table):
    def score_mod(s, b, h, i, j):
        of_key = jax.lax.cond(j > 3, lambda: table[j], lambda: jnp.float32(0))
        return jax.lax.cond(i > j, lambda: s + table[i - j] * jnp.log(i - j), lambda: s + of_key)

    return jnp.sin(
        function(q, q, q, score_mod=score_mod if function is OURS else scalarly(score_mod))
    ).sum()


def test_a_table_inside_a_cond_is_not_copied_for_each_pair():
    def gradient(function, *arrays):
        return jax.grad(functools.partial(_bias_in_a_cond, function), (0, 1))(*arrays)

    assert_as_plain(gradient, normal((1, 40, 2, 8)), normal(40))
    compiled = (
        jit(functools.partial(gradient, OURS))
        .lower(normal((1, 8192, 2, 8)), normal(8192))
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_an_array_that_only_the_mask_function_takes_has_no_gradient(implementation):
    def gradient(function, q, times):
        def total(q, times):
            return jnp.sin(
                function(q, q, q, mask_mod=lambda b, h, i, j: times[j] <= times[i])
            ).sum()

        return jax.grad(total, (0, 1))(q, times)

    x, ours = (
        (operands()[0]["q"], normal(9)),
        functools.partial(OURS, implementation=implementation),
    )
    assert_near(*(jit(functools.partial(gradient, f))(*x) for f in (ours, in_plain_jax)), 1e-4)
    assert len(jmo.explain(functools.partial(gradient, ours), *x).calls) == 2


def test_a_rate_may_be_an_array_that_jit_closes_over():
    q, key, rate = operands()[0]["q"], jax.random.key(3), jnp.float32(0.25)
    actual = jit(lambda q: OURS(q, q, q, dropout_rate=rate, dropout_key=key))(q)
    assert_near(actual, in_plain_jax(q, q, q, dropout_rate=0.25, dropout_key=key))


def test_explain_mentions_a_tables_gradient():
    explanation = jmo.explain(functools.partial(both, OURS), *operands())
    assert [call.implementation for call in explanation.calls] == ["cpu", "cpu", "xla"]
    assert "gradient of a table" in explanation.calls[-1].reason
