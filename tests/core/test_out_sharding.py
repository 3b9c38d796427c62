"""`out_sharding=`, wherever the installed jax takes it."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_metal_ops as jmo
from tests.calls import X, exchanges
from tests.meshes import kernels, make_mesh, put, run

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def takes_it(function):
    return "out_sharding" in inspect.signature(function).parameters


def test_every_drop_in_takes_it_if_its_original_does():
    pairs = [(jmo, jnp), (jmo, jax.nn), (jmo, jax.lax), (jmo.random, jax.random)]
    wanted = [
        getattr(ours, name)
        for ours, theirs in pairs
        for name in ours.__all__
        if callable(getattr(theirs, name, None)) and takes_it(getattr(theirs, name))
    ]
    assert all(map(takes_it, [*wanted, jmo.sum, jmo.max]))


@pytest.mark.parametrize("name, keepdims", [("sum", False), ("max", True)])
def test_a_reduction_puts_its_result_there(mesh, name, keepdims):
    sharding = NamedSharding(mesh, P("b"))

    def function(x):
        return getattr(jmo, name)(x, 1, keepdims=keepdims, out_sharding=sharding)

    x = put(X, mesh, "a", "b")
    result, text = run(function, x)
    assert kernels(text) == ["reduce"]
    for actual in (result, function(x)):
        assert actual.sharding.is_equivalent_to(sharding, actual.ndim)
        expected = getattr(np, name)(np.float64(X), 1, keepdims=keepdims)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_more_axes_than_the_result_has(mesh):
    with pytest.raises(ValueError, match=r"out_sharding .* has more axes than the result"):
        jmo.sum(np.ones((4, 4)), 1, out_sharding=NamedSharding(mesh, P("a", "b")))


def test_a_spec_and_a_gradient():
    explicit = make_mesh("Explicit", "Explicit")
    with jax.set_mesh(explicit):
        x = put(X, explicit, "a")
        result, pull_back = jax.vjp(lambda x: jmo.sum(x, 1, out_sharding=P(None, "b")), x)
        [gradient] = pull_back(jnp.ones_like(result))
    assert (result.sharding.spec, gradient.sharding.spec[0]) == (P(None, "b"), "a")
    assert (np.asarray(gradient) == 1).all()


def test_partial_sums():
    explicit = make_mesh("Explicit", "Explicit")
    with jax.set_mesh(explicit):
        x, spec = put(X, explicit, "a"), P(unreduced={"a"})
        with pytest.raises(ValueError, match="no kernel for an unreduced result"):
            jmo.sum(x, 0, out_sharding=spec, implementation="cpu")
        if not takes_it(jnp.sum):
            with pytest.raises(NotImplementedError, match="needs a later jax"):
                jmo.sum(x, 0, out_sharding=spec)
            return
        result, text = run(lambda x: jmo.sum(x, 0, out_sharding=spec), x)
        assert not exchanges(text)
        np.testing.assert_allclose(jax.sharding.reshard(result, P()), X.sum(0), atol=1e-5)


def test_a_wrong_type():
    with pytest.raises(TypeError, match="out_sharding must be"):
        jmo.max(X, out_sharding="a")
