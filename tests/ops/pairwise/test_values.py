"""A reduction of a pairwise array gives what it would for the stored array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jax_metal_ops as jmo
from jax_metal_ops._src.cases import oracles
from tests.backends import on_fast_kernels, on_kernels, on_primary_backends, only_on
from tests.ops.pairwise.harness import (
    LAYOUTS,
    assert_near,
    closeness,
    lattice,
    points,
    square,
    squares,
    stored,
)
from tests.reference import assert_close

every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str, indirect=True)


def run(backend, reduce, f, x, y, strategy=None):
    def call(x, y, implementation):
        return reduce(jmo.pairwise(f, x, y, implementation=implementation))

    return backend.run(call, x, y, strategy=strategy)


def four_ops(pairs):
    weights = jnp.arange(pairs.shape[1] * 2.0).reshape(-1, 2) % 3
    return (
        pairs @ weights,
        jmo.logsumexp(pairs, 1),
        *jmo.max_with_index(pairs, 1),
        *jmo.top_k(pairs, 5),
    )


def assert_four_ops(results, exact):
    weights = np.arange(exact.shape[1] * 2.0).reshape(-1, 2) % 3
    with np.errstate(invalid="ignore"):
        sums = (exact[..., None] * weights).sum(1), special.logsumexp(exact, 1)
    expected = *sums, exact.max(1), exact.argmax(1), *oracles.top_k(exact, 5)
    for actual, right in zip(results, expected, strict=True):
        assert_close(actual, right, scale=1)


@every_layout
def test_every_op_and_the_first_of_tied_entries(backend, layout):
    x, y = lattice(layout.rows, layout.columns)
    results = run(backend, four_ops, closeness, x, y, layout.strategy(backend))
    assert_four_ops(results, -squares(x, y))


@pytest.mark.also_on_arm64
@every_layout
def test_nan_and_infinities(backend, layout):
    """Each kind of row takes its entries from its own feature of the columns."""
    y = np.float32(np.arange(layout.columns * 6).reshape(-1, 6) % 17)
    y[:, 0] = y[:-1, 1] = -np.inf
    y[[7, 30], 2] = y[40, 4] = np.inf
    y[[11, -1], 3] = y[-2, 4] = np.nan
    for first in range(0, 6, layout.rows):
        kinds = np.int32(np.arange(first, first + layout.rows) % 6)
        results = run(backend, four_ops, lambda kind, b: b[kind], kinds, y)
        assert_four_ops(results, np.float64(y[:, kinds].T))


@every_layout
@on_kernels
def test_the_lanes_past_the_end_add_nothing(backend, layout):
    """A padding of zeros would give NaN here, and a repeated column would be counted twice."""
    x, y = np.ones(layout.rows, np.float32), np.ones(layout.columns, np.float32)
    y[-1] = 2**-10
    sums = run(backend, lambda pairs: jmo.sum(pairs, 1), lambda a, b: (a * b) / (a * b * b), x, y)
    assert_close(sums, np.full(layout.rows, layout.columns + 1023.0))


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float64", "int8", "int32", "uint32", "int64", "bool"]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_dtypes(backend, dtype, axis):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-100, 100, n).astype(jnp.dtype(dtype)) for n in (37, 150))
    selects = not (backend.is_gpu and dtype == "int64")

    def reduce(pairs):
        top = jmo.top_k(pairs, 3, axis=axis) if selects else ()
        return jmo.sum(pairs, axis), *jmo.min_with_index(pairs, axis), jmo.any(pairs, axis), *top

    with backend.holding(dtype):
        results = run(backend, reduce, jnp.multiply, x, y)
        dense = stored(jnp.multiply, x, y)
        expected = jax.jit(reduce)(dense)
    assert [r.dtype for r in results] == [e.dtype for e in expected]
    # The sum of half precision does not round its terms, as the stored array has.
    total = np.outer(np.float64(x), np.float64(y)).sum(axis) if "float" in dtype else expected[0]
    for actual, right in zip(results, [total, *expected[1:]], strict=True):
        assert_close(actual, right)


def test_half_precision_is_computed_in_f32(backend):
    x, y = points(20, 30, dtype="bfloat16")

    def reduce(pairs):
        return jmo.sum(pairs, 1, np.float32)

    sums = run(backend, reduce, lambda a, b: jnp.exp(-square(a, b)), x, y)
    assert_near(sums, np.exp(-squares(x, y)).sum(1))


_MASKS = np.random.default_rng(0).random((6, 9, 2)) < 0.6
_MASKS[2] = False
_CALLS = {
    "sum": dict(initial=3.0, where=_MASKS[:1]),
    "mean": dict(where=_MASKS),
    "max": dict(initial=-30.0, where=_MASKS[..., :1]),
    "min": dict(keepdims=True),
    "argmax": dict(where=_MASKS),
    "argmin": {},
    "max_with_index": dict(keepdims=True),
    "min_with_index": dict(where=_MASKS[:, :1]),
    "any": {},
    "all": dict(where=_MASKS),
    "logsumexp": dict(where=_MASKS),
    "logsumexp b": dict(b=np.float32([[0, 2.5]]) * _MASKS[0], return_sign=True),
    "softmax": dict(where=_MASKS, scale=0.5),
    "log_softmax": dict(scale=-1),
}


@on_primary_backends
@pytest.mark.parametrize("name", _CALLS)
@pytest.mark.parametrize("axis", [0, -2, (0, 1), (0, 2), None], ids=str)
def test_the_options_and_axes_of_an_array_of_vectors(backend, name, axis):
    function, (x, y) = getattr(jmo, name.split()[0]), lattice(6, 9, 2)

    def reduce(pairs):
        result = function(pairs, axis, **_CALLS[name])
        return result.to_array() if isinstance(result, jmo.PairwiseArray) else result

    expected = function(x[:, None] * y, axis, **_CALLS[name], implementation="xla")
    results = run(backend, reduce, jnp.multiply, x, y)
    assert jax.tree.map(lambda r: r.dtype, results) == jax.tree.map(lambda r: r.dtype, expected)
    assert_near(results, jax.tree.map(np.float64, expected))


def test_a_live_entry_of_minus_infinity_beats_a_hidden_one(backend):
    x, y = np.zeros(3, np.float32), np.full(4, -np.inf, np.float32)
    where = np.array([[0, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]], bool)
    found = run(backend, lambda pairs: jmo.argmax(pairs, 1, where=where), jnp.add, x, y)
    assert found.tolist() == [2, -1, 0]


@on_primary_backends
def test_a_mask_may_be_pairwise_or_causal(backend):
    x, y = points(7, 9)
    exact = -squares(x, y)

    def reduce(pairs):
        is_near = jmo.pairwise(lambda a, b: square(a, b) < 5, x, y)
        return jmo.sum(pairs, 1, where=is_near), jmo.softmax(pairs, is_causal=True) @ y

    weights = special.softmax(np.where(np.tri(7, 9), exact, -np.inf), 1)
    assert_near(
        run(backend, reduce, closeness, x, y), [exact.sum(1, where=exact > -5), weights @ y]
    )


@pytest.mark.parametrize("shape", [(), (3,), (91,)], ids=str)
def test_products_from_both_sides(backend, shape):
    """The widest takes several passes on a GPU."""
    x, y = points(12, 17)
    u, v = (
        np.float32(np.cos(np.indices((*shape, 12)).sum(0))),
        np.float32(np.sin(np.indices((17, *shape)).sum(0))),
    )
    results = run(backend, lambda pairs: (u @ pairs, pairs @ v, pairs.T @ u.T), square, x, y)
    exact = squares(x, y)
    assert_near(results, [u @ exact, exact @ v, exact.T @ u.T])


def test_points_may_be_trees_and_a_formula_may_ignore_them(backend):
    x, y = points(5, 8)
    tree = {"at": x, "label": np.int32([0, 1, 2, 0, 1])}, (y, np.int32(np.arange(8) % 3))

    def f(a, b):
        return jnp.stack([jnp.where(a["label"] == b[1], square(a["at"], b[0]), 0), a["at"][0], 1.0])

    same = tree[0]["label"][:, None] == tree[1][1]
    expected = np.stack([(same * squares(x, y)).sum(1), 8 * x[:, 0], np.full(5, 8)], 1)
    assert_near(run(backend, lambda pairs: jmo.sum(pairs, 1), f, *tree), expected)
    assert run(backend, jmo.sum, lambda a, b: 2, x, y) == 80


@on_primary_backends
def test_constant_points_beside_integers(backend):
    """XLA works out how to pack such points while it compiles, which it can get wrong."""
    (x, y), labels = points(4, 5), np.int32([0, 1, 0, 1])

    def call(labels, y, implementation):
        def f(a, b):
            return jnp.where(a[1] * (b[0] > 0), (a[0] * b)[:2] @ np.float32([1, 2]), 0)

        return jmo.sum(jmo.pairwise(f, (x, labels), y, implementation=implementation), 1)

    terms = (x[:, None] * y)[..., :2] @ [1, 2] * (labels[:, None] * (y[:, 0] > 0))
    assert_near(backend.run(call, labels, y), terms.sum(1))


def test_a_distance_is_never_expanded(backend):
    x, y = np.float32([[10000.25]] * 2), np.float32([[10000], [10000.25], [10001]])
    values, _ = run(backend, lambda pairs: jmo.top_k(pairs, 3), square, x, y)
    assert values.tolist() == [[0.5625, 0.0625, 0]] * 2


@pytest.mark.also_on_arm64
@pytest.mark.parametrize("rows", [1, 2, 3000])
def test_the_max_cancels_although_the_formula_is_computed_twice(backend, rows):
    def call(x, y, scale, implementation):
        def logsumexp(y):
            pairs = jmo.pairwise(lambda a, b: a * b * scale, x, y, implementation=implementation)
            return jmo.logsumexp(pairs, 1).mean(), jmo.softmax(pairs, 1) @ jnp.eye(3)

        return jax.value_and_grad(logsumexp, has_aux=True)(y)

    arrays = np.ones(rows, np.float32), np.float32([0.1, 0.7, 0.3]), np.float32(1e12)
    (total, weights), gradient = backend.run(call, *arrays)
    assert weights.tolist() == [[0, 1, 0]] * rows
    assert_near([total, gradient], [np.float64(7e11), np.float64([0, 1e12, 0])])


@pytest.mark.real_xla
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(
    "f, shape",
    [
        (closeness, (50, 70, 3)),
        (closeness, (701, 5003, 3)),
        (closeness, (90, 300, 20)),
        (jnp.dot, (701, 5003, 3)),
        (jnp.dot, (701, 5003, 80)),
    ],
)
def test_a_cold_softmax_selects_one_column(implementation, f, shape):
    """The entries are about 1e12, so any change in their rounding would lose all the weight."""

    @jax.jit
    def weights(x, y, width):
        def pairs(bias):
            return jmo.pairwise(
                lambda a, b: f(a, b[0]) / width + b[1], x, (y, bias), implementation=implementation
            )

        zeros = jnp.zeros(len(y))
        gradient = jax.grad(lambda bias: jmo.logsumexp(pairs(bias), 1).sum())(zeros)
        return jmo.softmax(pairs(zeros), 1) @ (zeros + 1), gradient.sum()

    sums, total = weights(*points(*shape), np.float32(1e-12))
    assert_near([sums, total], [np.ones(shape[0]), np.float64(shape[0])])


@on_fast_kernels
@pytest.mark.parametrize("rows", [2, 400])
def test_long_sums_stay_accurate(backend, rows):
    x, y = np.ones(rows, np.float32), np.full(1_000_003, 0.1, np.float32)
    y[0] = 0.2

    def reduce(pairs):
        return jmo.sum(pairs, 1), jmo.logsumexp(pairs, 1)

    expected = np.float64(y).sum(), special.logsumexp(np.float64(y))
    for actual, right in zip(run(backend, reduce, jnp.multiply, x, y), expected, strict=True):
        assert_close(actual, np.full(rows, right), ulps=16)


@on_fast_kernels
def test_sorted_points_and_a_large_k(backend):
    x = np.arange(3000, dtype=np.float32)[:, None]
    results = run(backend, lambda pairs: jmo.top_k(pairs, 100), closeness, x[::9], x)
    for actual, right in zip(results, oracles.top_k(-squares(x[::9], x), 100), strict=True):
        np.testing.assert_array_equal(actual, right)


@only_on("cuda", "cpu")
@on_primary_backends
def test_more_than_2_to_the_31_pairs(backend):
    x = np.arange(50_000, dtype=np.float32)

    def reduce(pairs):
        return jmo.argmax(pairs, 1), jmo.mean(pairs)

    found, mean = run(backend, reduce, lambda a, b: -abs(a - b), x[::-1], x)
    np.testing.assert_array_equal(found, x[::-1])
    assert_close(mean, -(50_000**2 - 1) / 150_000)


@pytest.mark.parametrize("rows, columns", [(0, 4), (4, 0)])
@pytest.mark.parametrize("implementation", [None, "cpu"])
def test_empty_sets(on_the_cpu, rows, columns, implementation):
    x, y = points(rows, columns)

    def results(pairs):
        sums = jmo.sum(pairs, 1), jmo.logsumexp(pairs, 1), jmo.all(pairs, 1), pairs @ y
        return *sums, jmo.max(pairs, 1, initial=2), *jmo.top_k(pairs, min(columns, 2))

    pairs = jmo.pairwise(square, x, y, implementation=implementation)
    for actual, right in zip(results(pairs), results(pairs.to_array()), strict=True):
        np.testing.assert_array_equal(actual, right, strict=True)
    gradient = jax.grad(lambda x: jmo.sum(jmo.pairwise(square, x, y)))(x)
    np.testing.assert_array_equal(gradient, np.zeros_like(x), strict=True)
