"""The values and derivatives of cross_entropy, compared with NumPy in float64 and with optax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads

import jax_metal_ops as jmo
from jax_metal_ops._src.cases import oracles
from tests import data
from tests.backends import enable_x64, on_primary_backends
from tests.reference import assert_close
from tests.strategies import LAYOUTS, for_each


def labels_for(rows, classes):
    return np.random.default_rng(3).integers(0, classes, rows, np.int32)


def loss_and_gradient(x, labels, weights=1, **options):
    loss, pull_back = jax.vjp(lambda x: jmo.cross_entropy(x, labels, **options), x)
    return loss, *pull_back(jnp.full_like(loss, weights))


def compare(backend, x, labels, axis=-1, strategy=None, **options):
    loss, gradient = backend.run(
        loss_and_gradient, x, labels, axis=axis, strategy=strategy, **options
    )
    expected = oracles.cross_entropy(np.moveaxis(x, axis, -1), labels, **options)
    assert (loss.dtype, gradient.dtype) == (np.promote_types(x.dtype, np.float32), x.dtype)
    assert_close(loss, expected[0], scale=0.1)
    # A probability may cancel against its target, which is near 1 at the label.
    is_label = np.arange(x.shape[axis]) == np.asarray(labels)[..., None]
    assert_close(np.moveaxis(gradient, axis, -1), expected[1], scale=np.where(is_label, 0.1, 0.02))


@for_each([each for each in LAYOUTS if len(each.axes) == 1])
@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_every_strategy(backend, layout, dtype, smoothing):
    [axis] = layout.axes
    labels = labels_for(np.delete(layout.shape, axis), layout.length)
    compare(backend, data.values(layout.shape, dtype), labels, axis, label_smoothing=smoothing)


def test_small_probabilities_are_right_too(backend):
    x, labels = data.values((9, 1001)), labels_for(9, 1001)
    weights = np.float32(np.arange(9) - 4)
    _, actual = backend.run(loss_and_gradient, x, labels, weights, strategy=backend.named("fill"))
    expected = oracles.cross_entropy(x, labels)[1] * weights[:, None]
    others = np.arange(1001) != labels[:, None]
    assert_close(actual[others], expected[others])


def test_f64(backend):
    with backend.holding("float64"):
        compare(backend, data.values((5, 77), "float64"), labels_for(5, 77), label_smoothing=0.2)


@pytest.mark.parametrize("smoothing", [0.0, 0.25])
def test_ignored_and_invalid_labels(backend, smoothing):
    x = data.values((9, 1001))
    x[0] = np.nan
    labels = np.int32([-100, -1002, -1, 1001, 2**31 - 1, -(2**31), -1001, 1000, 5])
    compare(backend, x, labels, ignore_index=-100, label_smoothing=smoothing)
    compare(backend, x.T, labels, 0, ignore_index=5, label_smoothing=smoothing)


def test_a_row_that_the_caller_masks_has_no_gradient(backend):
    x, labels = data.values((9, 1001)), np.int32([-2000] + [3] * 8)
    _, gradient = backend.run(loss_and_gradient, x, labels, np.float32(labels >= 0))
    assert not gradient[0].any() and gradient[1:].all()


@pytest.mark.parametrize(
    "row, label, smoothing, loss",
    [
        ([1e8, 1e8], 0, 0, np.log(2)),
        ([3e38, -3e38], 0, 0, 0),
        ([0, -np.inf], 0, 0, 0),
        ([0, -np.inf], 1, 0, np.inf),
        ([0, -np.inf], 0, 0.1, np.inf),
        ([0, -np.inf], 1, 1.0, np.inf),
        ([3e38, 3e38], 0, 0.1, np.log(2)),
        ([123456.7] * 7, 0, 0.1, np.log(7)),
        ([0, -3e38, -3e38], 0, 0.1, 2e37),
        ([0, np.inf], 0, 0, np.inf),
        ([-np.inf, -np.inf], 0, 0, np.nan),
        ([0, np.nan], 0, 0, np.nan),
    ],
)
@pytest.mark.real_xla
def test_special_values(backend, row, label, smoothing, loss):
    for amount in (smoothing, np.float32(smoothing)):
        actual = backend.run(jmo.cross_entropy, np.float32(row), label, label_smoothing=amount)
        assert_close(actual, loss)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
@on_primary_backends
def test_label_dtypes(backend, dtype):
    x, labels = data.values((3, 300)), np.array([0, 127, np.iinfo(dtype).max], dtype)
    with enable_x64():
        actual = backend.run(jmo.cross_entropy, x, labels, ignore_index=-100)
    assert_close(actual, oracles.cross_entropy(x, labels.astype(object))[0])


def test_a_huge_label_does_not_wrap_with_x64_off():
    assert np.isnan(jmo.cross_entropy(np.zeros((1, 3)), np.int64([2**32]))).all()
    assert np.isnan(jmo.cross_entropy(np.zeros(3), 2**70))


@pytest.mark.parametrize("axis, classes", [(-1, 5), (0, 3), ((2, 0), 15)])
@on_primary_backends
def test_it_is_optaxs(backend, axis, classes):
    x = data.values((3, 4, 5))
    labels = labels_for(np.delete(x.shape, axis), classes)
    expected = jax.jit(partial(optax.softmax_cross_entropy_with_integer_labels, axis=axis))(
        x, labels
    )
    assert_close(
        backend.run(jmo.cross_entropy, x, labels, axis=axis), np.float64(expected), scale=1
    )


@pytest.mark.parametrize("dtype", ["int8", "int32"])
@pytest.mark.usefixtures("kernels_by_default")
def test_padding_labels_count_from_the_end_as_in_optax(dtype):
    x, w = data.values((6, 8)), data.values((8, 1000), seed=1) / 9
    labels, weights = np.array([5, -1, 7, -100, -100, 0], dtype), np.float32([1, 0, 1, 0, 2, 1])

    def with_gradient(loss):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sum(loss(x) * weights)))(x)

    plain = optax.softmax_cross_entropy_with_integer_labels
    with jax.default_matmul_precision("highest"):
        expected = with_gradient(lambda x: plain(x @ w, np.int32(labels)))
        ours = with_gradient(lambda x: jmo.cross_entropy(x @ w, labels))
        linear = with_gradient(lambda x: jmo.linear_cross_entropy(x, w, labels, reduction="none"))
    for actual, wanted in zip((*ours, *linear), 2 * expected, strict=True):
        assert_close(actual, np.float64(wanted), scale=1)


def test_an_unsigned_label_never_counts_from_the_end():
    assert np.isnan(jmo.cross_entropy(np.zeros(3), np.uint32(2**32 - 1)))


@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("where", [None, data.mask((2, 1, 10)), data.mask((2, 8))], ids=np.shape)
@on_primary_backends
def test_labels_may_share_a_row_of_logits(backend, smoothing, where):
    x, labels = data.values((2, 1, 10)), np.int32([[0, 9, 3, -100, -2, 3, 1, 5]])
    options = dict(labels=labels, where=where, ignore_index=-100, label_smoothing=smoothing)
    actual = backend.run(partial(loss_and_gradient, **options), x)
    loss, gradient = backend.run(partial(loss_and_gradient, **options), x.repeat(8, 1))
    assert_close(actual[0], np.float64(loss), scale=1)
    assert_close(actual[1], np.float64(gradient).sum(1, keepdims=True), scale=1)


def test_a_shared_bf16_row_sums_its_gradient_in_f32(backend):
    x, labels = np.log([[0.4, 0.3, 0.2, 0.1]]).astype(jnp.bfloat16), np.arange(4096) % 4
    _, gradient = backend.run(loss_and_gradient, x, labels, weights=1 / 4096)
    np.testing.assert_allclose(np.float32(gradient), [[0.15, 0.05, -0.05, -0.15]], atol=0.003)


def test_a_shared_row_is_not_repeated():
    x, labels = np.zeros((1, 5000), np.float32), np.zeros(300, np.int32)
    assert "300x5000" not in jax.jit(loss_and_gradient).lower(x, labels).as_text()
    linear = jmo.linear_cross_entropy(x[:, :4], np.zeros((4, 2)), labels, reduction="none")
    assert_close(linear, np.full(300, np.log(2)))


@on_primary_backends
def test_smoothing_is_optaxs(backend):
    x, labels = data.values((4, 9)), labels_for(4, 9)
    expected = optax.softmax_cross_entropy(x, optax.smooth_labels(jax.nn.one_hot(labels, 9), 0.3))
    actual = backend.run(jmo.cross_entropy, x, labels, label_smoothing=0.3)
    assert_close(actual, np.float64(expected), scale=1)


@pytest.mark.parametrize("axis", [0, 1])
def test_derivatives_of_any_order(on_the_cpu, axis):
    def function(x, smoothing):
        options = dict(ignore_index=-1, label_smoothing=smoothing, implementation="cpu")
        return jmo.cross_entropy(x, np.int32([2, -1, 0]), axis, **options) ** 2

    with enable_x64():
        arguments = data.values((3, 3), "float64"), np.float64(0.2)
        if axis:
            check_grads(jax.jit(partial(function, smoothing=0.0)), arguments[:1], 3, ["rev"])
        else:
            check_grads(jax.jit(function), arguments, 2)


@pytest.mark.parametrize("offset", [1e5, -3e7])
def test_the_gradient_in_the_smoothing_far_from_zero(backend, offset):
    x, labels = data.values((4, 300)) + np.float32(offset), labels_for(4, 300)

    def slopes(x, **options):
        return jax.jacrev(lambda s: jmo.cross_entropy(x, labels, label_smoothing=s, **options))(0.1)

    expected = x[np.arange(4), labels] - x.mean(-1, np.float64)
    assert_close(backend.run(slopes, x), expected, scale=3)


def test_the_gradient_in_the_smoothing_where_a_gap_overflows():
    x = np.float32([-3e38, 3e38])
    assert jax.grad(lambda s: jmo.cross_entropy(x, 1, label_smoothing=s))(0.1) == x[1]


@pytest.mark.parametrize("in_axes", [(1, 0), (2, None), (None, 1)])
def test_vmap(backend, in_axes):
    xs, labels = data.values((2, 3, 40)), labels_for((2, 3), 40)
    actual, entries = backend.run_mapped(loss_and_gradient, (xs, labels), in_axes)
    whole = map(np.stack, zip(*entries, strict=True))
    for ours, expected in zip(actual, oracles.cross_entropy(*whole), strict=True):
        assert_close(ours, expected, scale=0.1)


def test_grad_of_vmap(on_the_cpu):
    xs, labels = data.values((2, 3, 40)), labels_for((2, 3), 40)
    losses = jax.vmap(partial(jmo.cross_entropy, implementation="cpu"))
    actual = jax.jit(jax.grad(lambda xs: losses(xs, labels).sum()))(xs)
    assert_close(actual, oracles.cross_entropy(xs, labels)[1], scale=0.1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@on_primary_backends
def test_nothing_of_the_logits_size_is_made_but_the_gradient(backend, dtype, smoothing):
    x, labels = data.values((64, 5001), dtype), labels_for(64, 5001)
    function = partial(
        jmo.cross_entropy, labels=labels, label_smoothing=smoothing, implementation=backend.name
    )
    compiled = jax.jit(jax.value_and_grad(lambda x: function(x).mean())).lower(x).compile()
    assert compiled.as_text().count('custom_call_target="jax_metal_ops_') == 2
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 10
    residuals = jax.tree.leaves(jax.vjp(function, x)[1])
    assert sum(np.asarray(r).nbytes for r in residuals) < 1.1 * x.nbytes


def test_no_rows():
    loss, gradient = loss_and_gradient(np.zeros((0, 5), np.float32), np.zeros(0, np.int32))
    assert (loss.shape, gradient.shape) == ((0,), (0, 5))


@pytest.mark.parametrize(
    "changes, error, cause",
    [
        (dict(labels=np.zeros(2)), TypeError, "labels must be integers"),
        (dict(labels=np.zeros((2, 3), int)), ValueError, r"must broadcast with \(2,\)"),
        (dict(labels=np.zeros(3, int)), ValueError, r"must broadcast with \(2,\)"),
        (dict(labels=[0, 1]), TypeError, "ndarray or scalar"),
        (dict(logits=np.zeros((2, 0))), ValueError, "no classes"),
        (dict(logits=np.zeros((2, 3), complex)), TypeError, "complex64"),
        (dict(axis=2), ValueError, "out of bounds"),
        (dict(label_smoothing=1.5), ValueError, r"in \[0, 1\]"),
        (dict(label_smoothing=np.zeros(2)), ValueError, "must be a scalar"),
        (dict(ignore_index=0.5), TypeError, "integer"),
    ],
)
def test_bad_arguments(changes, error, cause):
    with pytest.raises(error, match=cause):
        jmo.cross_entropy(**dict(logits=np.zeros((2, 3)), labels=np.zeros(2, int)) | changes)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("make", data.UNROUNDED)
@pytest.mark.real_xla
def test_logits_that_xla_computes_twice(backend, make, axis):
    source, compute = data.UNROUNDED[make]
    x = np.asarray(jax.jit(compute)(source))
    labels = np.float32(x).argmax(axis)

    def function(source, **options):
        return loss_and_gradient(compute(source), labels, axis=axis, **options)

    loss, gradient = backend.run(function, source)
    expected = oracles.cross_entropy(np.moveaxis(x, axis, -1), labels)
    assert_close(loss, expected[0], scale=0.1)
    assert_close(np.moveaxis(gradient, axis, -1), expected[1], scale=0.02)
