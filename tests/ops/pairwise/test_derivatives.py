"""The derivatives of the pairwise reductions, which run in the kernels too."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests.backends import on_fast_kernels, on_primary_backends, only_on
from tests.ops.pairwise.harness import assert_near, in_f64, points, square, stored
from tests.reference import assert_same_bits

# Each takes a library, with the functions that it names, and then an array of pairs and a matrix.
REDUCTIONS = {
    "sum": lambda m, pairs, v: m.sum(pairs, 0),
    "product": lambda m, pairs, v: pairs @ v,
    "logsumexp": lambda m, pairs, v: m.logsumexp(pairs, 1),
    "softmax": lambda m, pairs, v: m.softmax(pairs, 1) @ v,
    "log_softmax": lambda m, pairs, v: m.mean(m.log_softmax(pairs, 0), 1),
    "min": lambda m, pairs, v: m.min(pairs, 1),
    "top_k": lambda m, pairs, v: m.top_k(pairs, 2)[0],
}


class Plain:
    sum, mean, min, top_k = jnp.sum, jnp.mean, jnp.min, jax.lax.top_k
    logsumexp, softmax, log_softmax = jax.nn.logsumexp, jax.nn.softmax, jax.nn.log_softmax


def both(name):
    """Gives our loss, which takes `implementation`, and plain JAX's."""

    def loss(library, pairwise, arrays):
        x, y, width, v = arrays
        pairs = pairwise(lambda a, b: jnp.sin(a[0]) * b[1] - square(a, b) / width, x, y)
        return jnp.sum(jnp.sin(REDUCTIONS[name](library, pairs, v) / 8))

    def ours(arrays, implementation):
        return loss(jmo, partial(jmo.pairwise, implementation=implementation), arrays)

    return ours, partial(loss, Plain, stored)


def arguments(rows=11, columns=14):
    return (*points(rows, columns), np.float32(1.5), points(columns, 0, 2, seed=1)[0])


def compare(backend, transform, ours, plain, arrays):
    def call(arrays, implementation):
        return transform(partial(ours, implementation=implementation))(arrays)

    with jax.default_matmul_precision("highest"):
        assert_near(backend.run(call, arrays), in_f64(transform(plain), arrays), 1e-4)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_gradients_in_the_points_and_in_captured_values(backend, name):
    compare(backend, jax.value_and_grad, *both(name), arguments())


def forward(function):
    return lambda arrays: jax.jvp(function, (arrays,), (jax.tree.map(jnp.cos, arrays),))[1]


def backward(function):
    def size_of_gradient(arrays):
        # The first gradient goes unused, so the next derivative has a cotangent that is zero.
        return sum(jnp.sum(g * g) for g in jax.grad(function)(arrays)[1:])

    return size_of_gradient


@on_primary_backends
@pytest.mark.parametrize(
    "name, first, second",
    [
        ("product", backward, jax.grad),
        ("logsumexp", jax.grad, forward),
        ("softmax", forward, jax.grad),
        ("top_k", backward, jax.grad),
        ("logsumexp", lambda f: backward(forward(f)), jax.grad),
    ],
)
def test_higher_derivatives(backend, name, first, second):
    compare(backend, lambda f: second(first(f)), *both(name), arguments(5, 6))


@on_primary_backends
@pytest.mark.parametrize("name", ["product", "logsumexp", "min"])
@pytest.mark.parametrize(
    "in_axes",
    [(0, None, None, None), (None, 0, None, 0), (None, None, 0, None), (0, 0, 0, 0)],
    ids=str,
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_vmap_inside_and_outside_a_gradient(backend, name, in_axes, is_inside):
    def transform(f):
        if is_inside:
            return jax.grad(lambda arrays: jnp.sum(jax.vmap(f, (in_axes,))(arrays) ** 2))
        return jax.vmap(jax.grad(f), (in_axes,))

    pairs = zip(arguments(4, 6), in_axes, strict=True)
    arrays = tuple(x if axis is None else np.stack([x, 2 * x, x / 2]) for x, axis in pairs)
    compare(backend, transform, *both(name), arrays)


@on_primary_backends
def test_vmap_twice_over_different_sets(backend):
    def transform(f):
        def total(arrays):
            inner = jax.vmap(f, ((0, None, None, None),))
            return jnp.sum(jax.vmap(inner, ((None, 0, None, None),))(arrays) ** 2)

        return jax.value_and_grad(total)

    x, y, *rest = arguments(4, 6)
    arrays = np.stack([x, 2 * x]), np.stack([y, -y, y / 2]), *rest
    for name in "sum", "logsumexp":
        compare(backend, transform, *both(name), arrays)


def of_formula(formula, reduce=jnp.sum):
    """Gives two losses of the points and of a further array, which the formula takes last."""

    def ours(arrays, implementation):
        pairs = jmo.pairwise(
            lambda a, b: formula(a, b, arrays[2]), *arrays[:2], implementation=implementation
        )
        return jnp.sum(getattr(jmo, reduce.__name__)(pairs, 1) ** 2)

    def plain(arrays):
        return jnp.sum(reduce(stored(lambda a, b: formula(a, b, arrays[2]), *arrays[:2]), 1) ** 2)

    return ours, plain


@on_primary_backends
def test_any_code_may_embed_a_point(backend):
    def formula(a, b, matrix):
        return square(jnp.sort(matrix @ a), jax.scipy.special.gammaln(2 + jnp.tanh(matrix @ b)))

    compare(backend, jax.grad, *of_formula(formula), (*points(6, 7), points(20, 0)[0]))


@pytest.mark.usefixtures("kernels_by_default")
@pytest.mark.parametrize("size", [5, 5000])
def test_the_gradient_of_a_table(size):
    def formula(a, b, table):
        # Under vmap, jax 0.5.0 drops the gradient of an index that it clamps, so we clamp it first.
        return table[jnp.minimum(jnp.int32(square(a, b) * size / 20), size - 1)] * a[0] * b[0]

    ours, plain = of_formula(formula)
    arrays = (*(np.round(4 * x) / 4 for x in points(30, 40)), np.float32(np.cos(np.arange(size))))
    assert_near(
        jax.jit(jax.grad(partial(ours, implementation=None)))(arrays),
        in_f64(jax.grad(plain), arrays),
    )


@jax.custom_vjp
def sine(x):
    """JAX could not differentiate this body."""
    return jnp.sin(jax.lax.stop_gradient(x))


sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))


@on_primary_backends
@pytest.mark.parametrize("function", [jax.nn.softplus, sine], ids=["jvp", "vjp"])
def test_custom_rules_are_followed(backend, function):
    losses = of_formula(lambda a, b, scale: function(a @ b * scale))
    arrays = *points(5, 6), np.float32(0.5)
    compare(backend, lambda f: jax.value_and_grad(backward(f)), *losses, arrays)


@pytest.mark.backends(where=lambda backend: str(backend) == "xla" or not backend.is_secondary)
def test_a_formula_with_branches(backend):
    def formula(a, b, scale):
        return jax.lax.cond(a[0] < b[0], jnp.sin, lambda x: x * x * scale, a @ b)

    compare(
        backend,
        lambda f: jax.value_and_grad(backward(f)),
        *of_formula(formula),
        (*points(5, 6), np.float32(0.5)),
    )


@on_primary_backends
def test_the_max_of_each_entry_of_a_vector(backend):
    losses = of_formula(lambda a, b, scale: jnp.sin(a * b * scale), jnp.max)
    compare(backend, jax.grad, *losses, (*points(5, 6), np.float32(0.5)))


def test_the_square_root_at_distance_zero(backend):
    def safe_distance(a, b):
        s = square(a, b)
        return jnp.where(s > 0, jnp.sqrt(jnp.where(s > 0, s, 1)), 0)

    def gradient(x, implementation, f):
        return jax.grad(lambda x: jmo.sum(jmo.pairwise(f, x, x, implementation=implementation)))(x)

    x = np.float32([[0, 0], [3, 4]])
    assert np.isnan(backend.run(gradient, x, f=lambda a, b: jnp.sqrt(square(a, b)))).all()
    assert_near(backend.run(gradient, x, f=safe_distance), np.array([[-1.2, -1.6], [1.2, 1.6]]))


@on_fast_kernels
@on_primary_backends
@pytest.mark.parametrize("name", ["logsumexp", "top_k"])
@pytest.mark.parametrize("repeats", [3])
def test_the_bits_of_a_gradient_repeat(backend, name, repeats):
    """Thousands of rows select the same few columns, whose gradients are long sums."""
    ours, plain = both(name)
    arrays = arguments(20_000, 9)
    gradient = jax.jit(jax.grad(partial(ours, implementation=backend.name)))
    with backend.expecting_kernels():
        first = jax.block_until_ready(gradient(arrays))
    assert_near(first, in_f64(jax.grad(plain), arrays), 2e-4)
    for _ in range(repeats):
        jax.tree.map(assert_same_bits, gradient(arrays), first)


@only_on("cuda", "cpu", "xla")
@pytest.mark.backends(where=lambda backend: not backend.is_older_instruction_set)
@pytest.mark.parametrize("name", ["softmax", "min"])
def test_a_million_points_on_each_side_need_little_memory(backend, name):
    types = [
        jax.ShapeDtypeStruct(shape, np.float32) for shape in [(10**6, 3)] * 2 + [(), (10**6, 2)]
    ]
    gradient = jax.jit(jax.grad(partial(both(name)[0], implementation=backend.name)))
    limit = 1500e6 if backend.name == "xla" and jax.default_backend() != "cpu" else 300e6
    assert gradient.lower(types).compile().memory_analysis().temp_size_in_bytes < limit


def test_vmap_over_queries_shares_the_gradient_of_the_points(on_the_cpu):
    def loss(queries, y):
        def density(query):
            return jmo.logsumexp(jmo.pairwise(lambda a, b: -square(a, b), query[None], y))

        return jax.vmap(density)(queries).sum()

    many = jax.ShapeDtypeStruct((10**5, 3), np.float32)
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(many, many).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 30e6
    x, y = points(9, 20)
    plain = jax.grad(lambda x, y: jax.nn.logsumexp(-stored(square, x, y), 1).sum(), (0, 1))
    assert_near(jax.grad(loss, (0, 1))(x, y), in_f64(plain, x, y))


@jax.custom_jvp
def _rounded_total(x):
    return jnp.round(x.sum())


_rounded_total.defjvp(lambda xs, dots: (_rounded_total(*xs), dots[0].sum()))


@pytest.mark.parametrize(
    "reduce", [jmo.sum, lambda pairs: pairs.to_array().sum()], ids=["sum", "stored"]
)
def test_a_rule_of_differentiation_holds_in_a_part_that_has_only_one_point(on_the_cpu, reduce):
    def formula(a, b):
        return (jax.nn.relu(a[0]) + _rounded_total(a)) * b

    x, y = np.float32([[0, 0.3], [2, 1]]), np.float32([1, 2])
    gradient = jax.grad(lambda x: reduce(jmo.pairwise(formula, x, y)))(x)
    np.testing.assert_array_equal(gradient, [[3, 3], [6, 3]])
