"""An op is its definition: the core and the tools use what it gives, and refuse what it lacks."""

import copy
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jax_metal_ops._src import compat
from jax_metal_ops._src.cases import workloads
from jax_metal_ops._src.core import op
from jax_metal_ops._src.core.crossovers import WINS
from jax_metal_ops._src.ops.fill.family import Fill
from jax_metal_ops._src.ops.reduce.family import Lines, Reduction

ROOT = Path(__file__).parents[2]
X = np.ones((4, 8), np.float32)


@pytest.fixture(autouse=True)
def forget_new_ops():
    count = len(op.DEFINED)
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    del op.DEFINED[count:]


def bare_reduction(implementation):
    """It has the name of a kernel, which must not bring it that op's rules."""
    bare = Reduction("logsumexp")
    return lambda x: Lines(x, None, (1,), implementation).reduce(bare, np.float32)


def test_a_missing_rule_is_an_error():
    function = bare_reduction("cpu")
    np.testing.assert_allclose(function(X), 1 + np.log(8), 1e-6)
    with pytest.raises(NotImplementedError, match="logsumexp has no derivative"):
        jax.jvp(function, (X,), (X,))
    with pytest.raises(NotImplementedError, match="logsumexp has no transpose"):
        jax.linear_transpose(function, X)(X[:, 0])
    with pytest.raises(NotImplementedError, match="logsumexp has no portable form"):
        bare_reduction("xla")(X)
    with pytest.raises(NotImplementedError, match="full has no portable form"):
        Fill("full").run((3,), X.dtype, [0, 0], "xla")


@pytest.mark.skipif(not compat.PARTITIONS, reason="this jax cannot split the kernels")
def test_only_split_lines_need_a_merge():
    mesh = jax.make_mesh(
        (4,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    function = jax.jit(bare_reduction("cpu"))
    function.lower(jax.device_put(X, NamedSharding(mesh, PartitionSpec("a"))))
    with pytest.raises(NotImplementedError, match="logsumexp has no merge across shards"):
        function.lower(jax.device_put(X, NamedSharding(mesh, PartitionSpec(None, "a"))))


def test_a_copy_of_a_definition_is_the_definition():
    assert pickle.loads(pickle.dumps(op.DEFINED)) == copy.deepcopy(op.DEFINED) == op.DEFINED


def test_a_misspelt_field_is_an_error():
    with pytest.raises(TypeError, match="Reduction has no field 'merges'"):
        Reduction("sum", merges=None)


def test_each_kernel_has_a_crossover_that_is_timed():
    with_kernels = {each.name: each.costs_like for each in op.DEFINED if each.costs_like}
    timed = {kind for _, each in workloads() for kind in (each.kind, each.backward_kind)}
    assert set(with_kernels.values()) <= WINS["cpu"].keys() == WINS["cuda"].keys() <= timed
    text = (ROOT / "docs" / "ffi.md").read_text()
    tables = re.findall(r"^\| (?:Op|Fill) \|.*?\n\n", text, re.MULTILINE | re.DOTALL)
    first_cells = "".join(re.findall(r"^\|[^|]*", "".join(tables), re.MULTILINE))
    assert with_kernels.keys() == {
        "sample",
        "sample_with_min_p",
        "top_k",
        "attention",
        "attention_gradient",
        *re.findall(r"`(\w+)`", first_cells),
    }
