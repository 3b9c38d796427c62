"""`out_sharding=` and JAX's other newer keywords, wherever the installed jax takes them."""

import functools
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

pytestmark = pytest.mark.usefixtures("on_the_cpu", "kernels_by_default")


def takes_it(function):
    return "out_sharding" in inspect.signature(function).parameters


def test_every_drop_in_takes_each_keyword_that_its_original_does():
    originals = [(jmo, name, jnp, jax.nn) for name in jmo.__all__ if name != "top_k"]
    originals += [(jmo, "top_k", jax.lax)]
    originals += [(jmo.random, name, jax.random) for name in jmo.random.__all__]
    lacking = {
        (name, parameter)
        for ours, name, *modules in originals
        if (original := next(filter(callable, (getattr(m, name, None) for m in modules)), None))
        for parameter, declared in inspect.signature(original).parameters.items()
        if declared.kind == declared.KEYWORD_ONLY
        if parameter not in inspect.signature(getattr(ours, name)).parameters
    }
    assert not lacking and takes_it(jmo.sum) and takes_it(jmo.max)


def test_a_reduction_order_is_left_to_jax():
    with pytest.raises(ValueError, match="no kernel for a given reduction_order"):
        jmo.sum(X, reduction_order="linear", implementation="cpu")
    if "reduction_order" not in inspect.signature(jnp.sum).parameters:
        with pytest.raises(NotImplementedError, match="needs a later jax"):
            jmo.sum(X, reduction_order="linear")
        return
    ours, theirs = (module.sum(X, 2, reduction_order="unordered") for module in (jmo, jnp))
    np.testing.assert_array_equal(ours, theirs)


def test_top_k_may_be_asked_for_any_order_of_ties():
    assert jmo.top_k(jnp.array([1, 7, 7]), 2, is_stable=False)[1].tolist() == [1, 2]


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


def test_an_eager_gradient_of_a_draw_in_a_python_number():
    def slope(module):
        draw = functools.partial(module.random.uniform, jax.random.key(0), (8, 9))
        return jax.grad(lambda high: draw(maxval=high, out_sharding=P("a")).sum())(2.0)

    explicit = make_mesh("Explicit", "Explicit")
    with jax.set_mesh(explicit):
        np.testing.assert_allclose(slope(jmo), slope(jax), 1e-6)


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
