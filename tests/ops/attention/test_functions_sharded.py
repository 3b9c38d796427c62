"""Attention's functions, sinks and dropout on four CPU devices."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jax_metal_ops as jmo
from jax_metal_ops._src import compat
from jax_metal_ops._src.cases.attention.variants import in_plain_jax
from tests.calls import exchanges, jit
from tests.formulas.calls import CALLS
from tests.meshes import kernels, mesh_on_any_jax, put, run, shard_map, use_compilation_cache
from tests.ops.attention.everything import assert_near
from tests.ops.attention.harness import normal
from tests.ops.attention.test_functions_in_jax import OURS, attend, both, operands, scalarly

pytestmark = pytest.mark.usefixtures("on_the_cpu", "exact_products", "kernels_by_default")


def placed(mesh, floats, others):
    specs = dict.fromkeys("qkv", ("a", None, "b")) | dict(documents=("a",), sinks=("b",))
    return [
        {n: put(x, mesh, *specs.get(n, ())) for n, x in part.items()} for part in (floats, others)
    ]


def test_shards_see_global_indices_and_draw_the_same_bits(mesh):
    def function(floats, others):
        if mesh.explicit_axes:
            others = jax.sharding.reshard(others, P())
        return both(OURS, floats, others)

    x = operands(batch=4)
    with jax.set_mesh(mesh):
        actual, text = run(function, *placed(mesh, *x))
    assert_near(actual, both(in_plain_jax, *x), 1e-4)
    assert kernels(text) == ["attention", "attention_gradient"]
    assert max(size for _, size in exchanges(text)) < x[0]["q"].size // 4


def test_indexing_an_explicitly_sharded_array_works_or_says_what_to_do(explicit_mesh):
    """Which of the two depends on the version of JAX."""
    x = operands()
    try:
        actual = jit(functools.partial(both, OURS))(*placed(explicit_mesh, *x))
    except Exception as error:
        assert "replicate it with `reshard`" in "".join(error.__notes__)
    else:
        assert_near(actual, both(in_plain_jax, *x), 1e-4)


def test_sharding_with_the_compilation_cache_on():
    mesh, x = mesh_on_any_jax(), operands(batch=4)
    use_compilation_cache(True)
    actual = jit(functools.partial(both, jmo.dot_product_attention))(*placed(mesh, *x))
    assert_near(actual, both(in_plain_jax, *x), 1e-4)


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_inside_shard_map(implementation):
    """Each device has its own batch here, and so its own indices."""
    floats, others = operands(batch=4, length=130)
    own = ("q", "k", "v", "of_keys", "documents")
    specs = tuple({n: P("a") if n in own else P() for n in part} for part in (floats, others))
    ours = functools.partial(attend, functools.partial(OURS, implementation=implementation))
    mapped = shard_map(ours, mesh=mesh_on_any_jax(), in_specs=specs, out_specs=P("a"))

    def plain(floats, others):
        def half(part, start):
            return {n: x[start : start + 2] if n in own else x for n, x in part.items()}

        return jnp.concatenate(
            [attend(in_plain_jax, half(floats, i), half(others, i)) for i in (0, 2)]
        )

    def gradient(function):
        return jit(jax.value_and_grad(lambda floats: jnp.sin(function(floats, others)).sum()))(
            floats
        )

    assert_near(gradient(mapped), gradient(plain), 1e-4)


def _gated(call, function, q, gates):
    """Each example has gates of its own. The call is made both inside the kernel and before it."""

    def score_mod(s, b, h, i, j):
        return call(s, gates[b, j]) + call(gates[b, i], gates[b, 0]) * (j - i) / 9

    return function(q, q, q, score_mod=scalarly(score_mod))


def _with_gradients(function, *arrays):
    return jit(jax.value_and_grad(lambda *xs: jnp.sin(function(*xs)).sum(), (0, 1)))(*arrays)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("by", ["shard_map", "explicit mesh"])
def test_a_function_with_inner_functions(request, by, name, implementation):
    if name == "while" and not compat.TYPES_HOLD_VARYING_AXES:
        pytest.skip("this jax has no while in a shard_map")
    attention = functools.partial(jmo.dot_product_attention, implementation=implementation)
    ours, plain = (functools.partial(_gated, CALLS[name], f) for f in (attention, in_plain_jax))
    q, gates = normal((2, 5, 2, 4)), jnp.asarray(normal((2, 5), seed=1))
    expected = _with_gradients(plain, q, gates)
    if by == "shard_map":
        mapped = shard_map(ours, mesh=mesh_on_any_jax(), in_specs=P("a"), out_specs=P("a"))
        actual = _with_gradients(mapped, q, gates)
    else:
        mesh = request.getfixturevalue("explicit_mesh")
        actual = _with_gradients(ours, put(q, mesh, "a"), put(gates, mesh))
    assert_near(actual, expected, 1e-4)
