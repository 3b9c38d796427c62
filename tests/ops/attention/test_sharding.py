"""Attention on four CPU devices: what each device runs, and what the devices exchange."""

import functools

import jax
import jax.export
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.backends import reloaded
from tests.calls import exchanges, jit
from tests.meshes import holds, kernels, make_mesh, mesh_on_any_jax, put, run, shard_map
from tests.ops.attention.everything import (
    assert_near,
    both,
    exact_both,
    floats_of,
    gradients,
    operands,
    output,
    without,
)
from tests.ops.attention.test_transformations import DIRECTION, X, slope, stacked

pytestmark = pytest.mark.usefixtures("on_the_cpu", "kernels_by_default")
on_cpu = functools.partial(both, implementation="cpu")
ROWS = "query", "key", "value", "cotangent"
PER_ENTRY = "mask", "query_seq_lengths", "key_value_seq_lengths", "query_offset"
BOTH_KERNELS = ["attention", "attention_gradient"]


def specs(batch=None, heads=None):
    rows = dict.fromkeys(ROWS, (batch, None, heads))
    return rows | dict.fromkeys(PER_ENTRY, (batch,)) | {"bias": (None, heads)}


def placed(x, mesh, specs):
    return {name: put(each, mesh, *specs.get(name, ())) for name, each in x.items()}


def checked(x, mesh, specs, function=on_cpu):
    """Checks the results, and gives the text of the program that each device runs."""
    with jax.set_mesh(mesh):
        actual, text = run(function, placed(x, mesh, specs))
    assert_near(actual, exact_both(x))
    return text


def sums(text):
    """The sizes of what the devices add up. They may exchange nothing else."""
    assert {kind for kind, _ in exchanges(text)} <= {"all-reduce"}
    return {size for _, size in exchanges(text)}


@pytest.mark.parametrize("batch, heads", [("a", "b"), (None, ("b", "a"))], ids=str)
def test_batch_and_heads_need_no_collective(mesh, batch, heads):
    x = without(operands(batch=4, heads=12, key_heads=4), "scale")
    x["bias"] = np.repeat(x["bias"], 4, 0)
    text = checked(x, mesh, specs(batch, heads) | {"bias": (batch, heads)})
    assert not exchanges(text) and kernels(text) == BOTH_KERNELS
    assert not any(holds(text, x[name].shape) for name in ("query", "key", "bias"))


def test_only_a_shared_bias_and_scale_are_summed(mesh):
    text = checked(X, mesh, specs("a", "b"))
    assert sums(text) == {1, X["bias"].size // 2} and kernels(text) == BOTH_KERNELS


def test_one_key_head_serves_every_shard(mesh):
    x = without(operands(key_heads=1), "scale", "bias")
    text = checked(x, mesh, specs("a", "b") | dict.fromkeys(("key", "value"), ("a",)))
    assert sums(text) == {x["key"].size // 2} and not holds(text, (1, 6, 4, 8))


@pytest.mark.parametrize(
    "specs",
    [
        dict.fromkeys(ROWS, (None, "a", None, "b")) | {"bias": (None, None, "b", "a")},
        dict.fromkeys(("query", "cotangent"), (None, None, ("a", "b"))),
        {"key": ("a",), "value": (None, None, "a"), "bias": (None, "b"), "query_offset": ("b",)},
    ],
    ids=["positions", "more shards than key heads", "at odds"],
)
def test_any_other_sharding_gives_the_right_answer(mesh, specs):
    def function(x):
        if mesh.explicit_axes:
            y = output(x, implementation="cpu")
            x = x | {"cotangent": jax.sharding.reshard(x["cotangent"], jax.typeof(y).sharding)}
        return on_cpu(x)

    assert {*kernels(checked(X, mesh, specs, function))} == {*BOTH_KERNELS}


def test_the_xla_form(mesh):
    text = checked(X, mesh, specs("a", "b"), functools.partial(both, implementation="xla"))
    assert sums(text) == {1, X["bias"].size // 2} and not kernels(text)


def test_explicit_types_follow_the_arguments():
    mesh = make_mesh("Explicit", "Explicit")

    def types(x):
        y, residual = output(x, return_residual=True)
        assert jax.typeof(y) == jax.typeof(x["query"])
        assert jax.typeof(residual).sharding.spec == P("a", "b", None)
        assert jax.tree.map(jax.typeof, gradients(x)) == jax.tree.map(jax.typeof, floats_of(x))

    with jax.set_mesh(mesh):
        jax.eval_shape(types, placed(X, mesh, specs("a") | dict.fromkeys(ROWS, ("a", "b"))))


def test_second_order_on_an_explicit_mesh():
    mesh = make_mesh("Explicit", "Explicit")

    def tangents(x, direction):
        return jax.jvp(lambda floats: on_cpu(x | floats), (floats_of(x),), (direction,))[1]

    with jax.set_mesh(mesh):
        actual = jit(tangents)(*(placed(x, mesh, specs("a", "b")) for x in (X, DIRECTION)))
    assert_near(actual, slope(exact_both), 1e-4)


def test_a_mapped_axis(mesh):
    entries = [X | {name: operands(seed)[name] for name in ROWS} for seed in range(4)]
    axes = {name: 0 if name in ROWS else None for name in X}
    x = X | {name: np.stack([entry[name] for entry in entries]) for name in ROWS}
    with jax.set_mesh(mesh):
        x = placed(x, mesh, dict.fromkeys(ROWS, (("a", "b"),)))
        actual, text = run(jax.vmap(on_cpu, (axes,)), x)
    assert_near(actual, stacked(map(exact_both, entries)))
    assert not exchanges(text) and kernels(text) == BOTH_KERNELS


def test_the_gradient_through_shard_map_on_any_jax():
    mesh = mesh_on_any_jax()
    own = {name: P(*specs("a", "b").get(name, ())) for name in X}
    local = functools.partial(output, implementation="cpu")
    mapped = shard_map(local, mesh=mesh, in_specs=(own,), out_specs=own["query"])
    function = functools.partial(both, function=mapped)
    actual, text = run(function, placed(X, mesh, specs("a", "b")))
    assert_near(actual, exact_both(X))
    assert sums(text) == {1, X["bias"].size // 2} and kernels(text) == BOTH_KERNELS


def test_an_exported_program(mesh):
    x = operands(batch=4)
    split = specs("a", "b") if mesh.explicit_axes else specs(("a", "b"))
    text = checked(x, mesh, split, reloaded(both, placed(x, mesh, split), implementation="cpu"))
    assert max(sums(text)) <= x["bias"].size and kernels(text) == BOTH_KERNELS
    assert not holds(text, x["query"].shape)


@pytest.mark.parametrize("implementation", [None, "cpu"])
def test_any_jax_gives_the_unsharded_result(implementation):
    mesh = mesh_on_any_jax([[2, 0], [1, 3]])
    shardings = {name: NamedSharding(mesh, P(*specs("b", "a").get(name, ()))) for name in X}
    function = functools.partial(both, implementation=implementation)
    assert_near(run(function, X, in_shardings=(shardings,))[0], exact_both(X))
