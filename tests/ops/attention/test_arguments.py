"""The arguments that dot_product_attention accepts, JAX's and its own, and those it refuses."""

import inspect
import math
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.attention import oracle
from jax_metal_ops._src.ops.attention import window
from tests import data
from tests.backends import CPU, XLA, enable_x64
from tests.calls import jit
from tests.ops.attention.everything import assert_near

pytestmark = pytest.mark.usefixtures("on_the_cpu")
Q, K, V = (
    data.values((2, n, h, 8), seed=n + i) / 3 for i, (n, h) in enumerate([(5, 4), (7, 2), (7, 2)])
)
ARRAYS = dict(query=Q, key=K, value=V)


def test_it_has_all_of_jaxs_parameters():
    ours = inspect.signature(jmo.dot_product_attention).parameters
    for name, theirs in inspect.signature(jax.nn.dot_product_attention).parameters.items():
        assert (ours[name].kind, ours[name].default) == (theirs.kind, theirs.default)


AS_IN_JAX = {
    "no batch": dict(query=Q[0], key=K[0], value=V[0], key_value_seq_lengths=np.int32([4])),
    "mixed ranks": dict(query=Q[0, 0], key=K[:1], value=V[0]),
    "one vector": dict(query=Q[0, 0, 0], key=K[0, :, :1], value=V[0, :, :1]),
    "lists": dict(query=Q.tolist(), mask=[True, False] * 3 + [True], key_value_seq_lengths=[3, 9]),
    "NumPy's wide dtypes": dict(key=np.float64(K), key_value_seq_lengths=np.int64([1, 6])),
    "scalars": dict(bias=2, mask=True, scale=-3, is_causal=1),
    "an integer bias": dict(bias=np.arange(7, dtype=np.int8), scale=np.float16([0.5])),
    "a boolean bias": dict(bias=data.mask((4, 1, 7)), scale=0),
    # Older versions of JAX ignore a window that comes alone.
    "a window's list": dict(local_window_size=[-1, 3], mask=True),
    "a window's array": dict(local_window_size=np.array([1, 2]), is_causal=np.True_),
    "a window's floats": dict(local_window_size=(1.5, math.inf), mask=True),
}


@pytest.mark.parametrize("case", AS_IN_JAX)
def test_it_takes_what_jax_does(case):
    arguments = ARRAYS | AS_IN_JAX[case]
    expected = jit(lambda: jax.nn.dot_product_attention(**arguments, implementation="xla"))()
    with CPU.expecting_kernels():
        actual = jmo.dot_product_attention(**arguments, implementation="cpu")
        assert_near(actual, np.asarray(expected))
    assert actual.dtype == expected.dtype


@pytest.mark.parametrize("rank", [1, 3, 4])
def test_the_residual(rank):
    q = Q[(0,) * (4 - rank)].astype(jnp.bfloat16)
    k = (K if rank == 4 else K[0, :, :1]).astype(q.dtype)
    actual = jmo.dot_product_attention(q, k, k, return_residual=True, implementation="cpu")
    assert_near(actual, oracle.attention(q, k, k, return_residual=True), 2e-2)
    assert [y.dtype for y in actual] == [q.dtype, q.dtype]


@pytest.mark.parametrize(
    "dtype, passed", [("bfloat16", "bf16"), ("float16", "f16"), ("float64", "f32"), ("int8", "f32")]
)
def test_a_bias_is_cast_only_if_it_must_be(dtype, passed):
    def function(bias):
        return jmo.dot_product_attention(Q, K, V, bias, implementation="cpu")

    with enable_x64(True):
        text = jax.jit(function).lower(np.zeros((5, 7), dtype)).as_text()
    assert f"tensor<1x1x5x7x{passed}>) -> (" in text


@pytest.mark.parametrize("offset", [None, 2, np.int32([-1, 3])], ids=str)
def test_a_traced_window_as_in_jax(offset):
    @jit
    def function(left, right):
        options = dict(mask=data.mask(7), query_offset=offset, implementation="cpu")
        sizes = (left, right), (left, 1), right
        return [jmo.dot_product_attention(Q, K, V, local_window_size=n, **options) for n in sizes]

    for left, right in [(1, 2), (2**31 - 1, 0), (-1, 2**31 - 1)]:
        expected = [
            oracle.attention(Q, K, V, mask=data.mask(7), query_offset=offset, local_window_size=n)
            for n in [(left, right), (left, 1), right]
        ]
        assert_near(function(left, right), expected)


def _near(*centres):
    return st.builds(int.__add__, st.sampled_from(centres), st.integers(-9, 9))


POWERS = [sign * 2**power for power in (29, 30, 31, 32, 40, 63, 64, 70) for sign in (1, -1)]


@settings(max_examples=300)
@given(st.data(), st.sampled_from([*data.INTEGERS, "object"]), _near(0, *POWERS))
def test_any_offset_and_window_keep_their_meaning(drawn, dtype, offset):
    if dtype != "object":
        offset = min(max(offset, np.iinfo(dtype).min), np.iinfo(dtype).max)
    ends = [drawn.draw(st.none() | _near(0, 0, offset, *POWERS)) for _ in range(2)]
    left = None if ends[0] is None else offset - ends[0]
    right = None if ends[1] is None else ends[1] - offset
    given = offset if dtype == "object" else np.array(offset, dtype)
    own, own_left, own_right = window.for_kernels(given, left, right)
    own = int(own or 0)
    assert -(2**31) <= own < 2**31 and max(abs(own_left), abs(own_right)) <= window.OPEN
    farthest = window.LONGEST - 1
    for ahead in (*range(-10, 11), -farthest, farthest):
        kept = (left is None or ahead >= ends[0]) and (right is None or ahead <= ends[1])
        assert (own - own_left <= ahead <= own + own_right) == kept


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_traced_offsets_of_any_dtype(dtype, implementation):
    info = np.iinfo(dtype)
    sizes = [(2, 1), (info.max - 2, 0), (sys.maxsize * 4, 2 - info.max)]

    @jit
    def function(offset):
        options = dict(query_offset=offset, implementation=implementation)
        return [jmo.dot_product_attention(Q, K, V, local_window_size=n, **options) for n in sizes]

    ahead = (np.arange(7) - np.arange(5)[:, None]).astype(object)
    for offsets in ([info.min, info.max], [3, info.max - 1]):
        distance = ahead - np.array(offsets, object).reshape(2, 1, 1, 1)
        masks = [(-left <= distance) & (distance <= right) for left, right in sizes]
        with enable_x64(info.bits == 64):
            actual = function(np.array(offsets, dtype))
        assert_near(actual, [oracle.attention(Q, K, V, mask=mask) for mask in masks])


def test_long_integers_do_not_wrap():
    def ours(**options):
        return jmo.dot_product_attention(Q, K, V, **options, implementation="cpu")

    whole = oracle.attention(Q, K, V)
    assert_near(ours(is_causal=True, query_offset=2**80), whole)
    assert_near(ours(is_causal=True, query_offset=np.int64([2**32, 2**40])), whole)
    assert_near(ours(key_value_seq_lengths=np.int64([2**32, 2**32 + 1])), whole)
    assert not ours(is_causal=True, query_offset=-(2**32)).any()
    shifted = ours(query_offset=2**80, local_window_size=(2**80 + 1, 2 - 2**80))
    assert_near(shifted, oracle.attention(Q, K, V, local_window_size=(1, 2)))


def test_a_new_offset_compiles_nothing():
    def step(offset):
        options = dict(is_causal=True, query_offset=offset, implementation="cpu")
        return jmo.dot_product_attention(Q, K, V, **options)

    step(1)
    with jax.no_tracing(True):
        actual = step(2)
    assert_near(actual, oracle.attention(Q, K, V, is_causal=True, query_offset=2))


@pytest.mark.parametrize("empty", "BTSNH")
def test_empty_arrays(empty):
    b, t, s, n, h = (0 if axis == empty else 2 for axis in "BTSNH")
    q, k = np.ones((b, t, n, h), np.float32), np.ones((b, s, 1, h), np.float32)

    def function(q, k, bias):
        options = dict(is_causal=True, return_residual=True, implementation="cpu")
        return jmo.dot_product_attention(q, k, k, bias, **options)

    def results(*arrays):
        y, pull_back, residual = jax.vjp(function, *arrays, has_aux=True)
        return y, pull_back(jnp.ones_like(y)), residual

    bias = np.ones((t, s), np.float32)
    with XLA.expecting_kernels():
        y, gradients, residual = jit(results)(q, k, bias)
    assert_near((y, gradients), (0 * q, (0 * q, 0 * k, 0 * bias)))
    assert residual.shape == (b, t, n) and (
        s or (residual == np.float32(-0.7 * float(np.finfo("f").max))).all()
    )


@pytest.mark.parametrize(
    "dtype, size, cause",
    [("float32", 257, "over 256"), ("float64", 8, "float64"), ("float8_e4m3fn", 8, "float8")],
)
@pytest.mark.usefixtures("kernels_by_default")
def test_what_has_no_kernel_takes_the_xla_form(dtype, size, cause):
    q = (data.values((1, 40, 2, size)) / 6).astype(jnp.dtype(dtype))
    with enable_x64(dtype == "float64"):
        assert jmo.explain(jmo.dot_product_attention, q, q, q).implementation == "xla"
        actual = jmo.dot_product_attention(q, q, q)
        with pytest.raises(ValueError, match=f"'cpu' has no kernel for .*{cause}"):
            jmo.dot_product_attention(q, q, q, implementation="cpu")
    assert actual.dtype == q.dtype
    assert_near(actual, oracle.attention(q, q, q), float(jnp.finfo(q.dtype).eps) ** 0.8)


@pytest.mark.usefixtures("kernels_by_default")
def test_an_array_of_scales_as_in_jax():
    def with_gradient(attend, scale):
        output, pull_back = jax.vjp(lambda s: attend(Q, K, V, scale=s, is_causal=True), scale)
        return output, *pull_back(Q)

    scale = data.values((2, 1, 7)) / 3  # for each key head and key
    ours, theirs = jit(
        lambda: [with_gradient(m.dot_product_attention, scale) for m in (jmo, jax.nn)]
    )()
    for actual, expected in zip(ours, theirs, strict=True):
        assert_near(actual, np.asarray(expected))
    with pytest.raises(ValueError, match="no kernel for an array of scales"):
        jmo.dot_product_attention(Q, K, V, scale=scale, implementation="cpu")


def test_cudnn_is_jaxs(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda **given: (Q, given))
    options = dict(scale=2, is_causal=True, local_window_size=3, return_residual=True)
    options |= dict(query_seq_lengths=[1], key_value_seq_lengths=[2], implementation="cudnn")
    output, given = jmo.dot_product_attention(*"qkvbm", **options)
    assert (output == Q).all()
    assert given == dict(query="q", key="k", value="v", bias="b", mask="m", **options)


BAD = {
    "query": [None, "q", Q[None], Q.astype(np.int32), Q + 1j, Q[:1], Q[..., :4], Q[:, :, :3]],
    "key": [K[None], K.astype(np.float16), K[:, :6]],
    "value": [V.astype(jnp.bfloat16), V[:, :6], V[0]],
    "bias": [np.zeros((5, 6)), np.zeros((2, 5, 7)), np.zeros((1,) * 5), 1j, {}, [[1], [1, 2]]],
    "mask": [np.ones((5, 7)), np.ones((3, 1, 1, 1), bool), np.ones((1,) * 5, bool), 1],
    "scale": [np.ones(2), 1j, "1"],
    "query_seq_lengths": [3, np.int32([1]), np.float32([1, 2]), np.int32([[1, 2]])],
    "key_value_seq_lengths": [np.int32([1, 2, 3]), np.uint8([1, 2]), [True, False]],
    "local_window_size": [(1,), (1, 2, 3), 1.5, "12", (None, 1), (math.nan, 1), ([1], 1), (1j, 1)],
    "query_offset": [1.0, True, np.int32([1, 2, 3]), np.int32([[1], [2]]), "1"],
    "score_mod": [
        3,
        lambda s: s,
        lambda s, b, h, i, j, k: s,
        *(
            lambda s, b, h, i, j, f=f: f(s)
            for f in (jnp.isnan, jnp.atleast_1d, jnp.complex64, jnp.int32)
        ),
        lambda s, *_: (s, s),
        lambda *_: None,
    ],
    "mask_mod": [
        np.ones((5, 7), bool),
        lambda i, j: i > j,
        lambda b, h, i, j: i - j,
        lambda *_: jnp.ones(2, bool),
    ],
    "sinks": [
        1.0,
        np.zeros(2),
        np.zeros((1, 4)),
        np.zeros(4, bool),
        np.zeros(4, np.complex64),
        "1",
    ],
    "dropout_rate": [-0.1, 1, 1.5, math.nan, np.zeros(2), 1j, "0", None, 0.5],
    "residual_dtype": [np.int32, "text", 3],
    "is_causal": [np.array([True, False])],
    "implementation": ["flash", 3],
}


@pytest.mark.parametrize(
    "name, index", [(name, i) for name, values in BAD.items() for i in range(len(values))]
)
def test_a_bad_argument_is_named(name, index):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        jmo.dot_product_attention(**ARRAYS | {name: BAD[name][index]})


@pytest.mark.parametrize(
    "key", [None, 3, np.zeros(2), np.zeros((3, 2), np.uint32), np.zeros(3, np.uint32)], ids=repr
)
def test_a_bad_dropout_key_is_named(key):
    with pytest.raises((TypeError, ValueError), match="dropout_key"):
        jmo.dot_product_attention(Q, K, V, dropout_rate=0.5, dropout_key=key)


def test_an_error_inside_a_function_says_which():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="raised by mask_mod"):
        jmo.dot_product_attention(Q, K, V, mask_mod=lambda b, h, i, j: i > j and j > 2)


def test_the_residual_may_be_wider_than_the_query():
    q, k = Q.astype(jnp.bfloat16), K.astype(jnp.bfloat16)
    options = dict(return_residual=True, residual_dtype="float32", implementation="cpu")
    output, residual = jmo.dot_product_attention(q, k, k, **options)
    assert (output.dtype, residual.dtype) == (q.dtype, np.float32)
    assert_near(residual, oracle.attention(q, k, k, return_residual=True)[1], 1e-6)
    with enable_x64(True), warnings.catch_warnings(action="error"):
        assert (
            jmo.dot_product_attention(Q, K, V, **options | dict(residual_dtype=float))[1].dtype
            == np.float64
        )


def test_other_errors():
    with pytest.raises(ValueError, match="multiple of the key and value heads; got 4 and 0"):
        jmo.dot_product_attention(Q, K[:, :, :0], V[:, :, :0])
    with pytest.raises(ValueError, match="'cudnn' does not take query_offset"):
        jmo.dot_product_attention(Q, K, V, query_offset=1, implementation="cudnn")
    with pytest.raises(TypeError, match="is_causal must be known statically"):
        jax.jit(lambda flag: jmo.dot_product_attention(Q, K, V, is_causal=flag))(True)
