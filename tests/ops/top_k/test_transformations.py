"""top_k under differentiation, vmap, export and sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.oracles import top_k as oracle
from tests.backends import CPU, reloaded
from tests.calls import exchanges
from tests.data import rows_to_rank
from tests.meshes import kernels, put, run

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def test_ties_do_not_share_a_derivative(backend):
    def both_modes(x, **options):
        def values(x):
            return jmo.top_k(x, 2, **options)[0]

        weights = jnp.arange(1.0, 5)
        return jax.jvp(values, (x,), (weights,))[1], jax.grad(lambda x: values(x) @ weights[2:])(x)

    tangent, gradient = backend.run(both_modes, np.float32([1, 5, 1, 1]))
    assert (tangent.tolist(), gradient.tolist()) == ([2, 1], [4, 3, 0, 0])


@pytest.mark.parametrize("in_axis, axis", [(0, -1), (2, -1), (1, 0), (2, 0)])
def test_vmap(backend, in_axis, axis):
    def mapped(x, **options):
        return jax.vmap(lambda x: jmo.top_k(x, 3, axis=axis, **options), in_axis)(x)

    x = rows_to_rank(35, "float32").reshape(12, 7, 5)
    lines = np.moveaxis(np.moveaxis(x, in_axis, 0), 1 if axis == 0 else -1, -1)
    expected = np.moveaxis(oracle(lines, 3)[1], -1, 1 if axis == 0 else -1)
    np.testing.assert_array_equal(backend.run(mapped, x)[1], expected)


def test_a_symbolic_k():
    rows, length, k = jax.export.symbolic_shape("rows, length, k", constraints=["length >= k"])
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((rows, length), (k,))]
    program = reloaded(
        lambda x, like, **k: jmo.top_k(x, like.shape[0], **k), *types, implementation="cpu"
    )
    x = rows_to_rank(40, "float32")
    with CPU.expecting_kernels():
        np.testing.assert_array_equal(program(x, x[0, :7])[1], oracle(x, 7)[1])


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(
    "spec, k, dtype",
    [(("a", "b"), 5, "bfloat16"), ((None, ("b", "a")), 5, "float32"), ((None, "a"), 300, "int8")],
)
@pytest.mark.usefixtures("kernels_by_default")
def test_a_split_axis_exchanges_only_candidates(mesh, implementation, spec, k, dtype):
    x = rows_to_rank(400, dtype)
    (values, indices), text = run(
        lambda x: jmo.top_k(x, k, implementation=implementation), put(x, mesh, *spec)
    )
    np.testing.assert_array_equal(indices, oracle(x, k)[1])
    np.testing.assert_array_equal(np.float64(values), np.float64(oracle(x, k)[0]))
    assert kernels(text) == ["top_k"] * (0 if implementation else 2)
    assert 0 < max(size for _, size in exchanges(text)) <= len(x) * 4 * k
