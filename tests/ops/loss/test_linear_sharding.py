"""linear_cross_entropy on four CPU devices: its results, and what the devices exchange."""

import functools
import re

import jax
import pytest
from jax.sharding import PartitionSpec as P

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.oracles import linear_cross_entropy as oracle
from tests.calls import exchanges
from tests.meshes import kernels, make_mesh, put, run
from tests.ops.loss.test_linear import assert_near, operands, small_chunks  # noqa: F401

pytestmark = pytest.mark.usefixtures("on_the_cpu", "kernels_by_default", "small_chunks")
X, W, LABELS = operands((4, 44), 8, 30)
LOSSES, *GRADIENTS = oracle(X, W, LABELS, 1 / LABELS.size)


def training(x, w, labels, reduction="mean"):
    def loss(x, w):
        return jmo.linear_cross_entropy(x, w, labels, reduction=reduction).mean()

    loss, gradients = jax.value_and_grad(loss, (0, 1))(x, w)
    return loss, *gradients


def within_loops(text):
    bodies = re.findall(r"body=(%?[\w.]+)", text)
    assert bodies
    return "".join(re.search(rf"^{name} .*?^}}", text, re.M | re.S)[0] for name in bodies)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("spec", [(("a", "b"),), ("b", "a"), (None, "a")], ids=str)
def test_only_the_weights_gradient_and_the_loss_are_exchanged(mesh, spec, reduction):
    arrays = put(X, mesh, *spec), put(W, mesh), put(LABELS, mesh, *spec)
    actual, text = run(functools.partial(training, reduction=reduction), *arrays)
    assert_near(actual, [LOSSES.mean(), *GRADIENTS])
    assert [each for each in exchanges(text) if each[1] > 1] == [("all-reduce", W.size)]
    assert not exchanges(within_loops(text))
    assert {"reduce", "fill"} <= set(kernels(text))


@pytest.mark.parametrize(
    "of_x, of_w, of_labels",
    [(("a",), ("a", "b"), ()), ((), (None, "b"), ()), ((None, None, "b"), ("b",), ("a",))],
    ids=str,
)
def test_any_other_sharding(mesh, of_x, of_w, of_labels):
    arrays = put(X, mesh, *of_x), put(W, mesh, *of_w), put(LABELS, mesh, *of_labels)
    assert_near(run(training, *arrays)[0], [LOSSES.mean(), *GRADIENTS])


def test_shard_map():
    mesh, tokens = make_mesh("Auto", "Auto"), P(("a", "b"))

    def own(x, w, labels):
        return jax.lax.pmean(jmo.linear_cross_entropy(x, w, labels), ("a", "b"))

    mapped = jax.shard_map(own, mesh=mesh, in_specs=(tokens, P(), tokens), out_specs=P())
    assert_near(jax.jit(jax.grad(mapped, (0, 1)))(X, W, LABELS), GRADIENTS)


def test_an_exported_program_gathers_no_tokens(mesh):
    arrays = put(X, mesh, ("a", "b")), put(W, mesh), put(LABELS, mesh, ("a", "b"))
    exported = jax.export.export(jax.jit(training), platforms=["cpu"])(*arrays)
    actual, text = run(exported.call, *arrays)
    assert_near(actual, [LOSSES.mean(), *GRADIENTS])
    assert {kind for kind, _ in exchanges(text)} == {"all-reduce"}
