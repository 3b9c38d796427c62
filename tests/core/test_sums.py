"""Some versions of XLA miscompile what follows a sum of products on the CPU, so we fence our sums.

The fault needs thousands of elements and a factor that is broadcast, as under `vmap`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src import compat
from tests import data

pytestmark = [pytest.mark.usefixtures("on_the_cpu"), pytest.mark.real_xla]

FUNCTIONS = {
    "softmax": lambda z, t: jmo.softmax(z),
    "log_softmax": lambda z, t: jmo.log_softmax(z),
    "logsumexp": lambda z, t: z - jmo.logsumexp(z, -1, keepdims=True),
    "var": lambda z, t: t * jmo.var(z, -1, keepdims=True),
    "max": lambda z, t: z - jmo.max(z, -1, keepdims=True),
    "sum": lambda z, t: z - jmo.sum(z * t, -1, keepdims=True),
    "cross_entropy": lambda z, t: t * jmo.cross_entropy(z, 1)[:, None],
}


@pytest.mark.skipif(not compat.MISCOMPILES_SUMS.hold, reason="this XLA has no such fault")
@pytest.mark.parametrize("shape", [(200, 200), (40_000, 3)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_mapped_derivatives_are_those_without_ynnpack(name, shape):
    def derivatives(z, t, directions):
        def function(z):
            return FUNCTIONS[name](z, t)

        forward = jax.vmap(lambda d: jax.jvp(function, (z,), (d,))[1])(directions)
        return forward, *jax.vmap(jax.vjp(function, z)[1])(jnp.cos(directions))

    arrays = (
        data.values(shape) / 3,
        data.values(shape, seed=1) / 3,
        data.values((2, *shape), seed=2),
    )
    lowered = jax.jit(derivatives).lower(*arrays)
    without_ynnpack = {
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_backend_optimization_level": 0,
    }
    pairs = zip(lowered.compile()(*arrays), lowered.compile(without_ynnpack)(*arrays), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, 0, 1e-5 * abs(expected).max())


@pytest.mark.parametrize("platform, is_fenced", [("cpu", True), ("cuda", False)])
def test_an_exported_program_is_fenced_on_any_version(platform, is_fenced):
    export = jax.export.export(jax.jit(lambda x: jmo.sum(x * x[0], 1)), platforms=[platform])
    assert ("reduce_precision" in export(np.ones((4, 4), "f")).mlir_module()) == is_fenced
