"""How the default chooses among cuDNN, our kernels and XLA on an NVIDIA GPU."""

from functools import partial

import jax
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.backends import cuda
from jax_metal_ops._src.cases.attention import oracle
from jax_metal_ops._src.compat import typeof
from jax_metal_ops._src.ops.attention import cudnn, dot_product
from jax_metal_ops._src.ops.attention.family import AttentionParams, Operands
from jax_metal_ops._src.ops.attention.window import OPEN
from tests.backends import only_on
from tests.calls import custom_calls
from tests.ops.attention.harness import normal
from tests.reference import assert_same_bits

params_for = partial(AttentionParams, implementation=None, left=OPEN, right=OPEN, exact=False)

on_cuda = only_on("cuda")


def arrays(batch=2, queries=200, keys=200, size=64, dtype="bfloat16"):
    shapes = [(batch, queries, 4, size), *2 * [(batch, keys, 2, size)]]
    return [normal(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def chosen(function, *operands):
    return jmo.explain(function, *operands).implementation


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        (dict(right=0), True),
        (dict(left=100, right=0), True),
        (dict(queries=2048, key_lengths=True), True),
        (dict(queries=1024, keys=16384), True),
        (dict(size=256), True),
        (dict(size=256, architecture=80), False),
        (dict(size=68), False),
        (dict(size=16), False),
        (dict(dtype="float32"), False),
        (dict(known_scale=None), False),
        (dict(known_scale=-1.0), False),
        (dict(bias=True), False),
        (dict(mask=True), False),
        (dict(offsets=True, right=0, queries=2048), False),
        (dict(key_lengths=True), False),
        (dict(right=0, keys=600), False),
        (dict(right=3), False),
        (dict(left=100), False),
        (dict(left=100, right=0, queries=4096), False),
        (dict(left=300, right=0, keys=256), False),
        (dict(queries=1), False),
        (dict(queries=128, keys=16384), False),
        (dict(batch=2**16), False),
    ],
    ids=str,
)
def test_what_cudnn_is_given(monkeypatch, changes, expected):
    given = dict(batch=1, queries=512, keys=512, size=64, dtype="bfloat16", architecture=90)
    given |= dict(left=OPEN, right=OPEN, known_scale=0.1) | changes
    monkeypatch.setattr(cuda, "architectures", lambda: [given["architecture"]])
    query, key = (
        jax.ShapeDtypeStruct((given["batch"], given[n], 8, given["size"]), given["dtype"])
        for n in ("queries", "keys")
    )
    x = Operands(query, key, key, *map(given.get, Operands._fields[3:]))
    params = params_for(**{name: given[name] for name in ("left", "right", "known_scale")})
    assert (cudnn._has_our_meaning(x, params) and cudnn._is_faster(x, params)) is expected


@on_cuda
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (dict(queries=197, keys=333, size=72), {}),
        (dict(queries=333, keys=197, dtype="float16"), dict(is_causal=True, scale=0.3)),
        ({}, dict(local_window_size=(50, 0))),
        (dict(batch=1, queries=2048, keys=2100), dict(is_causal=True)),
        (
            dict(batch=4, queries=2049, keys=300),
            dict(
                is_causal=True,
                query_seq_lengths=np.int32([-1, 2**31 - 1, 1000, 77]),
                key_value_seq_lengths=np.int32([5, 0, 2**31 - 1, 130]),
            ),
        ),
    ],
    ids=["odd", "causal", "window", "hidden keys", "lengths"],
)
@pytest.mark.usefixtures("kernels_by_default")
def test_cudnn_gives_our_answers(backend, sizes, options):
    query, key, value = arrays(**sizes)
    limits = {name: each for name, each in options.items() if name != "scale"}
    live = oracle.live_pairs((len(query), 1, query.shape[1], key.shape[1]), **limits)
    query[~live.any((1, 3))] = key[~live.any((1, 2))] = value[~live.any((1, 2))] = np.nan

    attend = partial(jmo.dot_product_attention, **options)
    assert chosen(attend, query, key, value) == "cudnn"
    expected = oracle.attention(query, key, value, **options)
    output = np.asarray(jax.jit(attend)(query, key, value), np.float64)
    np.testing.assert_allclose(output, expected, atol=0.01 * abs(expected).max())


@on_cuda
@pytest.mark.usefixtures("kernels_by_default")
def test_cudnn_under_vmap_and_scan(backend):
    stacked = [np.stack([x, x[::-1]]) for x in arrays()]
    expected = np.stack([oracle.attention(*xs) for xs in zip(*stacked, strict=True)])
    mapped = jax.vmap(jmo.dot_product_attention)

    def scanned(*xs):
        return jax.lax.map(lambda xs: jmo.dot_product_attention(*xs), xs)

    for function in mapped, scanned:
        assert chosen(function, *stacked) == "cudnn"
        output = np.asarray(function(*stacked), np.float64)
        np.testing.assert_allclose(output, expected, atol=0.01 * abs(expected).max())


@on_cuda
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
@pytest.mark.usefixtures("kernels_by_default")
def test_gradients_are_ours_and_repeat(backend, wrap):
    operands = arrays(1, 1024, 1024)

    def gradients(query, *rest):
        return jax.vjp(wrap(jmo.dot_product_attention), query, *rest)[1](query)

    assert chosen(gradients, *operands) == "cuda"
    with backend.expecting_kernels("attention_gradient"):
        first, *others = jax.block_until_ready([jax.jit(gradients)(*operands) for _ in range(10)])
    for other in others:
        jax.tree.map(assert_same_bits, first, other)
    for actual, exact in zip(first, oracle.gradients(operands[0], *operands), strict=False):
        np.testing.assert_allclose(np.float64(actual), exact, atol=0.02 * abs(exact).max())


@on_cuda
@pytest.mark.usefixtures("kernels_by_default")
def test_cudnn_is_given_no_residual_and_no_exported_program(backend):
    operands = arrays()
    assert chosen(partial(jmo.dot_product_attention, return_residual=True), *operands) == "cuda"
    exported = jax.export.export(jax.jit(jmo.dot_product_attention))(*operands)
    assert not custom_calls(exported.mlir_module())


@on_cuda
@pytest.mark.usefixtures("kernels_by_default")
def test_our_kernel_takes_what_cudnn_refuses(backend, monkeypatch):
    """cuDNN has no window for more queries than keys. Here only its own refusal tells us so."""
    operands = arrays(queries=512, keys=256)
    options = dict(is_causal=True, local_window_size=(300, 0))
    monkeypatch.setattr(cudnn, "_has_our_meaning", lambda *_: True)
    monkeypatch.setattr(cudnn, "_is_faster", lambda *_: True)
    assert "fails to compile" in str(jmo.explain(jmo.dot_product_attention, *operands, **options))
    expected = oracle.attention(*operands, **options)
    with backend.expecting_kernels():
        output = np.float64(jax.jit(partial(jmo.dot_product_attention, **options))(*operands))
    np.testing.assert_allclose(output, expected, atol=0.01 * abs(expected).max())


def test_cudnn_is_not_taken_where_jax_refuses_it(monkeypatch):
    """The CPU stands in for the GPU, and JAX refuses to call cuDNN there."""
    monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices("cpu"))
    x = Operands(*map(typeof, (*arrays(), np.ones((1, 1, 1, 1), np.float32))))
    assert not cudnn._compiles(x, params_for(known_scale=0.123))
    monkeypatch.setattr(cudnn, "attention", lambda x, _: x.query)
    assert cudnn._compiles(x, params_for(known_scale=0.124))


@pytest.mark.parametrize("scale", [0.3, 1.0])
def test_an_eager_scale_is_a_constant_only_if_it_is_a_common_one(scale):
    query, seen = arrays()[0], []
    jax.eval_shape(lambda: seen.append(dot_product._known_scale(scale, query)))
    assert seen == [scale]
    assert dot_product._known_scale(scale, query) == (1 if scale == 1 else None)


@on_cuda
def test_naming_cudnn_gives_jaxs_bits(backend):
    options = dict(is_causal=True, implementation="cudnn")
    ours, theirs = (m.dot_product_attention(*arrays(), **options) for m in (jmo, jax.nn))
    assert_same_bits(ours, theirs)


@on_cuda
def test_the_tiniest_heads_go_to_xla(backend):
    assert chosen(jmo.dot_product_attention, *arrays(4096, 2, 2, 8)) == "xla"
    assert chosen(jmo.dot_product_attention, *arrays(4096, 8, 8, 16)) == "cuda"
