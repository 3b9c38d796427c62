"""`flax_attention`, compared with Flax's own functions and modules."""

import inspect
import sys
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_metal_ops as jmo
from tests.backends import CPU
from tests.meshes import make_mesh, put

pytestmark = pytest.mark.usefixtures("exact_products")
# The second sequence is padded, so its last queries see no key.
REAL = np.arange(9) < np.array([[9], [5]])


# One backend is enough for what happens before the kernels, which is the same for all.
OURS = partial(jmo.flax_attention, implementation="cpu")


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(function, *arguments):
    def both(*arguments):
        output, pull_back = jax.vjp(function, *arguments)
        return output, pull_back(draw(output.shape)[0].astype(output.dtype))

    return jax.block_until_ready(jax.jit(both)(*arguments))


def assert_same(actual, expected, tolerance=2e-5):
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float32(a), np.float32(b), tolerance, tolerance)


def nnx_module(**options):
    return nnx.MultiHeadAttention(4, 32, **{"decode": False, **options}, rngs=nnx.Rngs(0))


@cache
def trained_by_nnx(**options):
    graph, state = nnx.split(nnx_module(num_kv_heads=2, **options))

    def call(state, x):
        return nnx.merge(graph, state)(x, mask=nnx.make_attention_mask(REAL, REAL), is_causal=True)

    return with_gradients(call, state, *draw((2, 9, 32)))


def test_nnx_trains(backend):
    with backend.expecting_kernels(backend.named("attention_gradient")):
        actual = trained_by_nnx(attention_fn=partial(OURS, implementation=backend.name))
    assert_same(actual, trained_by_nnx())


def test_linen_trains_and_may_have_dropout_that_is_off(on_the_cpu):
    make = partial(linen.MultiHeadDotProductAttention, 4, dropout_rate=0.5, deterministic=True)
    [x], mask = draw((2, 9, 32)), linen.make_attention_mask(REAL, REAL)
    parameters = jax.jit(make().init)(jax.random.key(0), x)
    with CPU.expecting_kernels("attention_gradient"):
        module = make(attention_fn=OURS)
        actual = with_gradients(partial(module.apply, mask=mask), parameters, x)
    assert_same(actual, with_gradients(partial(make().apply, mask=mask), parameters, x))


def decoded_by_nnx(xs, **options):
    module = nnx_module(num_kv_heads=2, decode=True, **options)
    module.init_cache((2, 9, 32))
    step = nnx.jit(lambda module, x: module(x))
    return jax.block_until_ready([step(module, x) for x in xs])


def decoded_by_linen(xs, **options):
    make = partial(linen.MultiHeadDotProductAttention, 4, decode=True)
    variables = jax.jit(make().init)(jax.random.key(0), jnp.zeros((2, 9, 32)))

    def step(variables, x):
        output, changed = make(**options).apply(variables, x, mutable="cache")
        return variables | changed, output

    return jax.block_until_ready(jax.lax.scan(step, variables, xs)[1])


@pytest.mark.parametrize("decoded", [decoded_by_nnx, decoded_by_linen])
def test_modules_decode(on_the_cpu, decoded):
    [xs] = draw((4, 2, 1, 32))
    with CPU.expecting_kernels():
        actual = decoded(xs, attention_fn=OURS)
    assert_same(actual, decoded(xs))


@pytest.mark.parametrize(
    "query, key, value, bias, mask, is_causal",
    [
        ((2, 3, 5, 2, 8), (2, 3, 7, 2, 8), 12, (3, 2, 5, 7), (2, 1, 1, 5, 7), False),
        ((5, 4, 8), (7, 2, 8), 3, (7,), (4, 5, 7), True),
        ((3, 1, 4, 8), (3, 7, 2, 8), 8, (4, 1, 7), (3, 4, 1, 7), False),
    ],
    ids=["batch axes and wide values", "no batch axis and narrow values", "one query"],
)
def test_any_shapes_and_queries_that_see_nothing(
    on_the_cpu, query, key, value, bias, mask, is_causal
):
    *arrays, mask = draw(query, key, (*key[:-1], value), bias, mask)
    mask = np.where(mask > 0, -mask, 0)
    mask.reshape(-1, 7)[1] = 0
    # With a rate, NNX takes its general path, which has no limits on these shapes.
    options = dict(mask=mask, is_causal=is_causal, dropout_rate=0.1, deterministic=True)
    with CPU.expecting_kernels("attention_gradient"):
        actual = with_gradients(partial(OURS, **options), *arrays)
    assert_same(actual, with_gradients(partial(nnx.dot_product_attention, **options), *arrays))


def test_decoding_reads_only_the_filled_part_of_the_cache(on_the_cpu):
    q, k, v = draw((1, 1, 2, 8), *[(1, 40, 2, 8)] * 2)
    expected = linen.dot_product_attention(q, k[:, :3], v[:, :3])
    k[:, 3:] = v[:, 3:] = np.nan
    assert_same(CPU.run(jmo.flax_attention, q, k, v, mask=np.arange(40) < 3), expected)


def test_a_mask_costs_no_floats_of_its_size(on_the_cpu):
    x, mask = jax.ShapeDtypeStruct((1, 4096, 2, 8), "f4"), jax.ShapeDtypeStruct((4096, 4096), "f4")
    gradient = jax.grad(lambda x, mask: OURS(x, x, x, mask=mask, is_causal=True).sum())
    memory = jax.jit(gradient).lower(x, mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2.5 * mask.size


@pytest.mark.parametrize("queries", [1, 5])
def test_it_works_on_an_explicit_mesh_with_strict_promotion(on_the_cpu, queries):
    mesh = make_mesh("Explicit", "Explicit")
    *arrays, mask = draw((2, queries, 4, 8), *[(2, 7, 2, 8)] * 2, (2, 1, queries, 7))
    mask = mask > np.float32([0, 9]).reshape(2, 1, 1, 1)
    expected = jax.jit(nnx.dot_product_attention)(*arrays, mask=mask)
    arrays, mask = put(arrays, mesh, "a", None, "b"), put(mask, mesh, "a")
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.set_mesh(mesh), strict[0], strict[1], CPU.expecting_kernels():
        actual = jax.block_until_ready(jax.jit(OURS)(*arrays, mask=mask))
    assert actual.sharding.is_equivalent_to(arrays[0].sharding, 4)
    assert_same(actual, expected)


def to_bf16(arrays, dtype):
    return [x.astype(jnp.bfloat16) for x in arrays]


@pytest.mark.parametrize(
    "flax, dtypes, options",
    [
        (linen, ["bfloat16", "float32", "float16"], {}),
        (linen, ["int8"] * 3, {}),
        (linen, ["float32"] * 3, {"dtype": jnp.float16}),
        (linen, ["bfloat16"] * 3, {"force_fp32_for_softmax": True}),
        (nnx, ["float32"] * 3, {"promote_dtype": to_bf16}),
    ],
)
def test_dtypes_are_promoted(on_the_cpu, flax, dtypes, options):
    arrays = [jnp.asarray(x, d) for x, d in zip(draw(*[(1, 5, 2, 8)] * 3), dtypes, strict=True)]
    expected = jax.jit(partial(flax.dot_product_attention, **options))(*arrays)
    assert_same(CPU.run(jmo.flax_attention, *arrays, **options), expected, 0.03)


@pytest.mark.parametrize(
    "ambient, precision, exact",
    [
        ("default", None, False),
        ("highest", None, True),
        ("highest", jax.lax.Precision.DEFAULT, False),
        ("default", "highest", True),
        ("default", ("default", "high"), True),
    ],
)
def test_precision_reaches_the_kernel(on_the_cpu, ambient, precision, exact):
    with jax.default_matmul_precision(ambient):
        program = jax.make_jaxpr(partial(OURS, precision=precision))(*draw(*[(5, 2, 8)] * 3))
    assert f"exact={exact}" in str(program)


def doubled(*arguments, **options):
    return 2 * jnp.einsum(*arguments, **options)


DROPOUT = dict(dropout_rate=0.3, dropout_rng=np.uint32([0, 1]))
PADDED = (REAL[:, :, None] & REAL[:, None])[:, None]


@pytest.mark.parametrize("broadcast_dropout", [True, False])
@pytest.mark.parametrize(
    "flax, shapes, options",
    [
        (nnx, [(2, 9, 4, 8), (2, 9, 2, 8), (2, 9, 2, 5)], dict(is_causal=True)),
        (nnx, [(2, 9, 4, 8)] * 3 + [(4, 9, 9)], dict(mask=np.flip(PADDED), is_causal=True)),
        (linen, [(2, 9, 4, 8)] * 3, dict(mask=PADDED)),
        (linen, [(3, 2, 1, 4, 8), *[(3, 2, 9, 4, 8)] * 2], dict(mask=REAL[:, None, None])),
        (linen, [(9, 4, 8)] * 3, dict(dropout_rng=jax.random.key(5))),
    ],
)
def test_dropout_drops_what_flax_does(backend, flax, shapes, options, broadcast_dropout):
    """A padded query's weights are even in Flax, and dropout then changes them too."""
    options = DROPOUT | options | dict(broadcast_dropout=broadcast_dropout)
    with backend.expecting_kernels(backend.named("attention_gradient")):
        actual = with_gradients(
            partial(OURS, **options, implementation=backend.name), *draw(*shapes)
        )
    assert_same(
        actual, with_gradients(partial(flax.dot_product_attention, **options), *draw(*shapes))
    )


def test_dropouts_factor_is_rounded_as_in_flax(on_the_cpu):
    """In bf16, Flax multiplies by 1.109 where the exact factor is 1.111."""
    zeros, ones = (jnp.full((1, 64, 64), x, jnp.bfloat16) for x in (0, 1))
    options = DROPOUT | dict(dropout_rate=0.1, broadcast_dropout=False)
    expected = linen.dot_product_attention(zeros, zeros, 1.75 * ones, **options)
    assert_same(OURS(zeros, zeros, 1.75 * ones, **options), expected, 0)


def test_a_module_trains_with_dropout(on_the_cpu):
    def trained(**options):
        module = linen.MultiHeadDotProductAttention(
            4, dropout_rate=0.2, deterministic=False, **options
        )
        rngs, [x] = dict(params=jax.random.key(0), dropout=jax.random.key(1)), draw((2, 9, 32))
        return with_gradients(
            partial(module.apply, mask=PADDED, rngs=rngs), module.init(rngs, x), x
        )

    with CPU.expecting_kernels("attention_gradient"):
        actual = trained(attention_fn=OURS)
    assert_same(actual, trained())


@pytest.mark.parametrize(
    "flax, key_heads, options",
    [
        (nnx, 2, DROPOUT | dict(dropout_rate=1.0)),
        (linen, 4, DROPOUT | dict(dropout_rate=np.float16(0.3))),
        (linen, 4, dict(qk_attn_weights_einsum=doubled, attn_weights_value_einsum=doubled)),
        (linen, 4, dict(einsum_dot_general=lambda *a, **k: -jax.lax.dot_general(*a, **k))),
        (linen, 4, dict(precision=jax.lax.DotAlgorithmPreset.F32_F32_F32)),
        (linen, 4, dict(dtype=jnp.complex64)),
        (linen, 4, dict(bias=np.ones((3, 1, 1, 1, 5), "f4"))),
    ],
)
@pytest.mark.usefixtures("kernels_by_default")
def test_the_rest_goes_back_to_flax(on_the_cpu, flax, key_heads, options):
    arrays = draw((2, 5, 4, 8), *[(2, 5, key_heads, 8)] * 2)

    def program(function):
        return jax.jit(lambda *arrays: function(*arrays, **options)).lower(*arrays).as_text()

    assert program(jmo.flax_attention) == program(flax.dot_product_attention)
    with pytest.raises(ValueError, match="'cpu' has no kernel for"):
        OURS(*arrays, **options)


def test_dropout_that_is_off_may_have_a_traced_setting(on_the_cpu):
    [x] = draw((2, 9, 4, 8))
    actual = jax.jit(lambda rate: OURS(x, x, x, dropout_rate=rate, deterministic=True))(0.5)
    assert_same(actual, linen.dot_product_attention(x, x, x))
    assert_same(jax.jit(lambda off: OURS(x, x, x, deterministic=off))(False), actual)


def test_going_back_to_linen_needs_no_nnx(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)  # importing it now fails
    arrays, options = draw((2, 9, 4, 8)) * 3, dict(precision=jax.lax.DotAlgorithmPreset.F32_F32_F32)
    expected = linen.dot_product_attention(*arrays, **options)
    assert_same(jmo.flax_attention(*arrays, **options), expected)


@pytest.mark.parametrize(
    "causality", [dict(is_causal=True), dict(mask=np.tri(4))], ids=["flag", "mask"]
)
def test_left_padding_as_a_bias_of_minus_infinity(on_the_cpu, causality):
    zeros, bias = np.zeros((4, 1, 4), np.float32), np.float32([-np.inf, -np.inf, 0, 0])
    attention = partial(OURS, **causality)

    def two_layers(query, key, value, bias):
        return attention(query, key, attention(query, key, value, bias), bias)

    value = zeros + np.arange(4, dtype=np.float32)[:, None, None]
    output, gradients = with_gradients(two_layers, zeros, zeros, value, bias)
    assert output[:, 0, 0].tolist() == [0, 0, 2, 2.25]
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_mean_of_huge_values_does_not_overflow(on_the_cpu, dtype):
    zeros, mask = np.zeros((700, 1, 4), dtype), np.array([[False], [True]])
    output = OURS(zeros[:2], zeros, np.full_like(zeros, 1e37), mask=mask)
    assert_same(output, np.full_like(zeros[:2], 1e37))


def test_export_with_a_symbolic_head_size(on_the_cpu):
    [x] = draw((9, 4, 8))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("9, 4, h"), x.dtype)
    exported = jax.export.export(jax.jit(jmo.flax_attention), platforms=["cpu"])(*[symbolic] * 3)
    assert_same(exported.call(x, x, x), linen.dot_product_attention(x, x, x))


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_weights_are_sown():
    def sown(x, **options):
        module = nnx_module(**options)
        module(x, sow_weights=True)
        older = linen.MultiHeadDotProductAttention(4, **options)
        variables = older.init(jax.random.key(0), x)
        _, state = older.apply(variables, x, sow_weights=True, mutable="intermediates")
        return jax.tree.leaves([nnx.state(module, nnx.Intermediate), state])

    [x] = draw((2, 9, 32))
    actual = jax.jit(partial(sown, attention_fn=jmo.flax_attention))(x)
    assert [weights.shape for weights in actual] == [(2, 4, 9, 9)] * 2
    assert_same(actual, jax.jit(sown)(x))


def test_bad_input_gets_flaxs_error():
    q, k, v = draw((5, 4, 8), (5, 3, 8), (6, 4, 8))
    with pytest.raises(ValueError, match="must be a multiple of"):
        jmo.flax_attention(q, k, k)
    with pytest.raises(AssertionError, match="k, v lengths must match"):
        jmo.flax_attention(q, q, v)
    with pytest.raises(ValueError, match="Dtype must be inexact"):
        jmo.flax_attention(q, q, q, dtype=np.int32)


@pytest.mark.parametrize("flax", [nnx, linen])
def test_every_argument_of_flaxs_is_named(flax):
    theirs = list(inspect.signature(flax.dot_product_attention).parameters)
    named = list(inspect.signature(jmo.flax_attention).parameters)
    shared = theirs.index("module") + 1
    assert named[:shared] == theirs[:shared] and set(theirs) <= set(named)
