"""An op has the rules that its definition gives, and using any other rule is an error."""

import copy
import pickle

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

from jax_metal_ops._src.cases import workloads
from jax_metal_ops._src.dispatch.crossovers import KINDS
from jax_metal_ops._src.ops.fill import Fill
from jax_metal_ops._src.ops.reduce.family import Lines, Reduction
from jax_metal_ops._src.primitives import DEFINED
from tests.meshes import make_mesh, put

pytestmark = pytest.mark.usefixtures("on_the_cpu")

X = np.ones((4, 8), np.float32)


def bare_reduction(implementation):
    """This op has the name of a real one, which must not bring it that op's rules."""
    bare = Reduction("logsumexp", KINDS["any"])
    return lambda x: Lines(x, None, (1,), implementation).reduce(bare, np.float32)


def test_a_missing_rule_is_an_error():
    function = bare_reduction("cpu")
    np.testing.assert_allclose(function(X), 1 + np.log(8), 1e-6)
    with pytest.raises(NotImplementedError, match="logsumexp has no derivative"):
        jax.jvp(function, (X,), (X,))
    with pytest.raises(NotImplementedError, match="logsumexp has no transpose"):
        jax.linear_transpose(function, X)(X[:, 0])
    with pytest.raises(NotImplementedError, match="logsumexp has no XLA form"):
        bare_reduction("xla")(X)
    with pytest.raises(TypeError, match=r"abstract.*element"):
        Fill("full", KINDS["any"])


def test_only_split_lines_need_a_merge():
    mesh = make_mesh("Explicit", "Explicit")
    function = jax.jit(bare_reduction("cpu"))
    function.lower(put(X, mesh, "a"))
    with pytest.raises(NotImplementedError, match="logsumexp has no merge across shards"):
        function.lower(put(X, mesh, None, "a"))


def test_a_copy_of_a_definition_is_the_definition():
    assert pickle.loads(pickle.dumps(DEFINED)) == copy.deepcopy(DEFINED) == DEFINED


def test_each_kernel_has_a_definition_whose_crossovers_are_timed():
    timed = {kind for _, each in workloads() for kind in (each.kind, each.backward_kind)}
    # The pairwise ops have a primitive of their own, since their operands depend on the formula.
    ops = {name: op for name, op in native.ops().items() if name not in KINDS["pairwise"].metal}
    assert all(DEFINED[name].target == op.target for name, op in ops.items())
    assert {op.crossovers.kind for op in DEFINED.values()} <= KINDS.keys() <= timed
