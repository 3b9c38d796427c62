"""Small vectors and tables within a formula, and derivatives through them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_metal_ops as jmo
from jax_metal_ops._src.compat import enable_x64
from tests.backends import on_kernels
from tests.formulas.running import assert_like_jax, in_kernel, joined, steps

pytestmark = [on_kernels, pytest.mark.usefixtures("exact_products")]

RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(3, 3)).astype(np.float32)
LINE, GRID = RNG.normal(size=300).astype(np.float32), RNG.normal(size=(5, 3)).astype(np.float32)


@jax.custom_vjp
def with_own_gradient(x):
    return x * x


with_own_gradient.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))

REARRANGING = {
    "slices": lambda u, v: u[::-1][:2] * v[::2] + u[-1],
    "listed": lambda u, v: u[np.array([2, 0])] * v[1:],
    "stack": lambda u, v: jnp.stack([u, v], 1).T.reshape(3, 2)[1],
    "concatenate": lambda u, v: jnp.concatenate([u, v[:1]]),
    "split": lambda u, v: jnp.split(u * v, [1])[1],
    "unpacked": lambda u, v: sum(x * y for x, y in zip(u, v, strict=True)),
    "roll": lambda u, v: jnp.roll(u, 1) * v,
    "tile": lambda u, v: jnp.tile(u * v, 2)[2:4],
    "pad": lambda u, v: lax.pad(u, v[0], [(-1, 1, 1)]),
    "set": lambda u, v: u.at[1].set(v[0]),
    "add at": lambda u, v: u.at[np.array([0, 0, 2])].add(v),
    "multiply at": lambda u, v: u.at[1:].multiply(v[:2]),
    "max at": lambda u, v: u.at[0].max(v[0]),
    "triangle": lambda u, v: jnp.tril(jnp.outer(u, v)).sum(0),
}
REDUCING = {
    "cross": jnp.cross,
    "norm": lambda u, v: jnp.linalg.norm(u - v),
    "other norms": lambda u, v: jnp.linalg.norm(u - v, 1) + jnp.linalg.norm(u - v, np.inf),
    "dot": jnp.dot,
    "quadratic form": lambda u, v: u @ MATRIX @ v,
    "batched product": lambda u, v: jnp.einsum("ij,ij->i", jnp.outer(u, v), MATRIX),
    "trace": lambda u, v: jnp.trace(jnp.outer(u, v) @ (MATRIX + jnp.eye(3))),
    "cumulative": lambda u, v: jnp.cumsum(u) + lax.cumsum(v, reverse=True) + jnp.cumprod(u * v),
    "product": lambda u, v: jnp.prod(u + v),
    "variance": lambda u, v: jnp.var(u * v),
    "softmax": lambda u, v: jax.nn.softmax(u * v),
    "logsumexp": lambda u, v: jax.nn.logsumexp(u * v),
    "all": lambda u, v: jnp.where(jnp.all(u < v) | jnp.any(u > 1), u[0], v[0]),
    "argmax": lambda u, v: v[jnp.argmax(u)] * v[jnp.argmin(u)],
}
CALLING = {
    "relu": lambda u, v: jax.nn.relu(u - v),
    "softplus": lambda u, v: jax.nn.softplus(u @ v),
    "gelu": lambda u, v: jax.nn.gelu(u @ v) + jax.nn.gelu(u[0] - v[0], approximate=False),
    "activations": lambda u, v: jax.nn.elu(u @ v) + jax.nn.silu(u @ v) + jax.nn.leaky_relu(u @ v),
    "clip": lambda u, v: jnp.clip(u, -abs(v), 0.5),
    "hypot": lambda u, v: jnp.hypot(u[0], v[0]) + jnp.arctan2(u[1], v[1]) + jnp.sinc(u @ v),
    "cond": lambda u, v: lax.cond(u[0] < v[0], jnp.sin, lambda x: x * v, u),
    "switch": lambda u, v: lax.switch((u @ v * 2).astype(int), [jnp.sin, jnp.cos, abs], u[0]),
    "polyval": lambda u, v: jnp.polyval(u, v[0]),
    "loop": lambda u, v: lax.fori_loop(0, 3, lambda i, x: x * u[i] + v[i], u[0]),
    "scan": lambda u, v: lax.scan(lambda c, x: (c * x + v[1], c), v[0], u, reverse=True)[1],
    "custom_vjp": lambda u, v: with_own_gradient(u @ v),
    "checkpoint": jax.checkpoint(lambda u, v: jnp.sin(u @ v)),
    "stop_gradient": lambda u, v: lax.stop_gradient(u @ v) * u[0],
    "inner gradient": lambda u, v: jax.grad(lambda w: jnp.exp(-jnp.sum((w - v) ** 2)))(u),
    "table": lambda u, v: jnp.asarray(GRID)[(u @ v).astype(int)] * u,
}
VECTORS = {"rearranging": REARRANGING, "reducing": REDUCING, "calling": CALLING}


def vectors(count, seed):
    return np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)


@pytest.mark.parametrize("kind", VECTORS)
def test_small_vectors(backend, kind):
    assert_like_jax(backend, VECTORS[kind], vectors(20, 1), vectors(20, 2), tolerance=2e-5)


@pytest.mark.parametrize("kind", VECTORS)
def test_gradients_through_small_vectors(backend, kind):
    def f(u, v):
        results = joined(VECTORS[kind])(u, v)
        return results @ np.linspace(1, 2, results.size, dtype=np.float32)

    def ours(x, y, implementation):
        return jmo.sum(jmo.pairwise(f, x, y, implementation=implementation))

    x, y = vectors(4, 1), vectors(5, 2)
    got = backend.run(jax.grad(ours, (0, 1)), x, y)
    with jax.default_device(jax.devices("cpu")[0]):
        each = jax.vmap(jax.vmap(jax.grad(f, (0, 1)), (None, 0)), (0, None))
        of_x, of_y = map(np.asarray, jax.jit(each)(x, y))
    np.testing.assert_allclose(np.vstack(got), [*of_x.sum(1), *of_y.sum(0)], 1e-4, 1e-3)


def test_positions_of_ties_and_nan(backend):
    x = np.array([[1, 3, 3, 1], [0, np.nan, 5, np.nan], [np.nan, 1, 2, 0], [-np.inf] * 4], "f4")
    got = backend.run(in_kernel(lambda u: jnp.stack([u.argmax(), u.argmin()])), x)
    np.testing.assert_array_equal(got.T, [x.argmax(1), x.argmin(1)])


def test_searching_a_table(backend):
    knots = np.array([-np.inf, -1, 0, 0, 0.5, 2, np.inf, np.nan], np.float32)
    functions = {
        "left": lambda x: jnp.searchsorted(knots, x),
        "right": lambda x: jnp.searchsorted(knots, x, "right"),
        "integers": lambda x: jnp.searchsorted(jnp.arange(-3, 9, 2), x.astype(int)),
        "interp": lambda x: jnp.interp(x, np.linspace(-1, 1, LINE.size, dtype="f4"), LINE / 99),
    }
    x = np.concatenate([knots, -knots, LINE[:20]])
    assert_like_jax(backend, functions, x, dtype="f4", tolerance=1e-5)


def reads(mode):
    line, grid = jnp.asarray(LINE), jnp.asarray(GRID)
    return {
        f"line, {mode}": lambda u, i, j: line.at[i].get(mode=mode),
        f"grid, {mode}": lambda u, i, j: grid.at[i, j].get(mode=mode),
        f"row, {mode}": lambda u, i, j: grid.at[i].get(mode=mode),
        f"column, {mode}": lambda u, i, j: grid.at[1:3, j].get(mode=mode),
        f"several, {mode}": lambda u, i, j: line.at[jnp.stack([i, j])].get(mode=mode),
        f"own, {mode}": lambda u, i, j: u.at[i].get(mode=mode),
        f"set, {mode}": lambda u, i, j: u.at[i].set(9, mode=mode),
        f"add, {mode}": lambda u, i, j: u.at[jnp.stack([i, j])].add(1, mode=mode),
    }


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "int64"])
def test_indices_in_and_out_of_range(backend, dtype):
    line, grid, counts = jnp.asarray(LINE), jnp.asarray(GRID), jnp.arange(7, dtype=np.uint8) * 40
    functions = {
        **reads("clip"),
        **reads("fill"),
        "plain": lambda u, i, j: line[i] + grid[i, j] + u[j],
        "fill value": lambda u, i, j: line.at[i].get(mode="fill", fill_value=-5),
        "wrap": lambda u, i, j: jnp.take(line, i, mode="wrap"),
        "bytes": lambda u, i, j: jnp.take(counts, i),
        "booleans": lambda u, i, j: jnp.take(line > 0, i),
        "along an axis": lambda u, i, j: jnp.take_along_axis(
            grid[:2], jnp.stack([i, j])[:, None], 1
        ),
        "window": lambda u, i, j: lax.dynamic_slice(grid, (i, j), (2, 2)),
        "new window": lambda u, i, j: lax.dynamic_update_slice(u, -u[:2], (i.astype(int),)),
    }
    # JAX itself narrows some indices of 64 bits, so none is beyond 32.
    info = np.iinfo("int32" if dtype == "int64" else dtype)
    places = [0, 1, 2, 3, 4, 5, 299, 300, -1, -3, -4, -6, -300, -301, info.min, info.max]
    places = np.array([n for n in places if n >= info.min], dtype)
    i, j = (x.ravel() for x in np.meshgrid(places, places))
    with enable_x64(dtype == "int64"):
        assert_like_jax(backend, functions, vectors(i.size, 0), i, j, dtype="f4", tolerance=1e-6)
        assert "float_read" in steps(in_kernel(functions["plain"]), vectors(i.size, 0), i, j)


def test_the_gradient_of_a_table(backend):
    def total(table, i, j, implementation):
        pairs = jmo.pairwise(lambda a, b: table[a - b] ** 2, i, j, implementation=implementation)
        return jmo.sum(pairs)

    table, i, j = LINE[:7], np.arange(5, dtype=np.int32), np.arange(3, dtype=np.int32)
    counts = np.bincount((i[:, None] - j).ravel() % 7)
    np.testing.assert_allclose(backend.run(jax.grad(total), table, i, j), 2 * table * counts, 1e-6)
