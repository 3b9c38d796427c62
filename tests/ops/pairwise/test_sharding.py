"""With sharded points, each device works on its own pairs, and only results are exchanged."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_metal_ops as jmo
from tests import meshes
from tests.calls import exchanges
from tests.formulas.calls import CALLS
from tests.ops.pairwise.harness import assert_near, closeness, in_f64, lattice, squares
from tests.ops.pairwise.test_derivatives import arguments, both
from tests.ops.pairwise.test_values import assert_four_ops, four_ops

pytestmark = pytest.mark.usefixtures("on_the_cpu")

ALL = "a", "b"
ROWS, COLUMNS = 44, 1000


def reductions(x, y, implementation=None):
    return four_ops(jmo.pairwise(closeness, x, y, implementation=implementation))


@pytest.mark.parametrize(
    "rows, columns, implementation",
    [(ALL, None, None), (None, ALL, None), ("a", "b", None), ("b", "a", "xla")],
)
def test_either_set_may_be_sharded(mesh, rows, columns, implementation):
    x, y = lattice(ROWS, COLUMNS)
    placed = meshes.put(x, mesh, rows), meshes.put(y, mesh, columns)
    results, text = meshes.run(partial(reductions, implementation=implementation), *placed)
    assert_four_ops(results, -squares(x, y))
    assert meshes.kernels(text).count("pairwise") == (0 if implementation else 4)
    sizes = [size for _, size in exchanges(text)]
    if columns is None:
        assert sizes == [] and f"[{ROWS},3]" not in text
    else:
        assert 0 < max(sizes) < COLUMNS and f"{COLUMNS},3]" not in text


@pytest.mark.parametrize("rows, columns", [(ALL, None), (None, ALL)])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_they_are_split_even_with_the_compilation_cache_on(rows, columns, implementation):
    mesh = meshes.make_mesh("Auto", "Auto")
    meshes.use_compilation_cache(True)
    x, y = lattice(ROWS, COLUMNS)
    placed = meshes.put(x, mesh, rows), meshes.put(y, mesh, columns)
    call = partial(reductions, implementation=implementation)
    assert_four_ops(meshes.run(call, *placed)[0], -squares(x, y))
    # XLA gathers the operand of its own top_k, so that is left out here.
    _, text = meshes.run(lambda x, y: call(x, y)[:4], *placed)
    assert max((size for _, size in exchanges(text)), default=0) <= 4 * ROWS * bool(columns)
    assert (
        meshes.holds(text, (1, 4, ROWS // 4, 3) if rows else (4, 1, COLUMNS // 4, 3))
        or implementation
    )


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "cached"])
@pytest.mark.parametrize(
    "name, rows, columns", [("softmax", ALL, ALL), ("top_k", "a", "b"), ("sum", None, "a")]
)
def test_gradients(kind, name, rows, columns):
    mesh = meshes.make_mesh(*["Explicit" if kind == "Explicit" else "Auto"] * 2)
    meshes.use_compilation_cache(kind == "cached")
    (ours, plain), arrays = both(name), arguments(8, 12)
    specs = (rows,), (columns,), (), (columns,)
    placed = tuple(meshes.put(x, mesh, *spec) for x, spec in zip(arrays, specs, strict=True))
    with jax.set_mesh(mesh):
        gradients, text = meshes.run(jax.grad(partial(ours, implementation="cpu")), placed)
    assert "pairwise" in meshes.kernels(text)
    assert_near(gradients, in_f64(jax.grad(plain), arrays), 1e-4)


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("name", ["softmax", "min"])
def test_inside_shard_map(implementation, name):
    (ours, plain), arrays = both(name), arguments(8, 12)

    def on_device(arrays):
        return jax.lax.psum(ours(arrays, implementation), ALL)

    specs = ((P(ALL), P(), P(), P()),)
    loss = meshes.shard_map(on_device, mesh=meshes.mesh_on_any_jax(), in_specs=specs, out_specs=P())
    assert_near(jax.jit(jax.grad(loss))(arrays), in_f64(jax.grad(plain), arrays), 1e-4)


@pytest.mark.parametrize("name", CALLS)
def test_a_formula_with_inner_functions_inside_shard_map(name):
    def formula(a, b):
        return CALLS[name](a @ b, b[0])

    def ours(x, y):
        return jmo.sum(
            jmo.pairwise(formula, x, y, implementation="xla" if name == "while" else "cpu"), 1
        )

    def plain(x, y):
        return jax.vmap(jax.vmap(formula, (None, 0)), (0, None))(x, y).sum(1)

    def gradients(function):
        x, y = np.random.default_rng(0).standard_normal((2, 8, 3), np.float32)
        return jax.jit(jax.value_and_grad(lambda *xs: (function(*xs) ** 2).sum(), (0, 1)))(x, y)

    specs = dict(in_specs=(P("a"), P()), out_specs=P("a"))
    mapped = meshes.shard_map(ours, mesh=meshes.mesh_on_any_jax(), **specs)
    assert_near(gradients(mapped), jax.device_get(gradients(plain)), 1e-4)


def test_a_shard_may_have_fewer_columns_than_k(mesh):
    x, y = lattice(3, 8)
    results, _ = meshes.run(partial(reductions, implementation="cpu"), x, meshes.put(y, mesh, ALL))
    assert_four_ops(results, -squares(x, y))
    assert np.shape(results[-1]) == (3, 5)
