"""Runs a program as a user would, and its reference in float64, and compares the results."""

import functools
import math

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src import compat
from tests.default.arguments import Arguments, W, inputs_for

# The references are not under test, so they use the options with which XLA compiles fastest.
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
if jax.__version_info__[:2] == (0, 10):  # XLA refuses an option that it does not have.
    _QUICK_TO_COMPILE["xla_cpu_use_fusion_emitters"] = False


def _launches():
    return sum(n for event, n in native.counts().items() if not event.endswith("/compile"))


def _bound(function, size):
    return lambda w, inputs: function(Arguments(size, w, inputs))


def run(program, size, transformation):
    """Gives the results under a plain `jax.jit`, and the number of kernels that ran."""
    before = _launches()
    results = jax.jit(transformation(_bound(program.ours, size)))(W, inputs_for(size))
    return jax.block_until_ready(results), _launches() - before


def _widened(x):
    return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x


@functools.lru_cache(maxsize=4)
def expected(program, size, transformation):
    """Gives the results of the program's reference, in float64."""
    arguments = jax.tree.map(_widened, (W, inputs_for(size)))
    with compat.enable_x64(True):
        lowered = jax.jit(transformation(_bound(program.reference, size))).lower(*arguments)
        return jax.tree.map(np.asarray, lowered.compile(_QUICK_TO_COMPILE)(*arguments))


def _tolerance(size):
    """Gives the error that is allowed, as a share of the largest entry of a result.

    A derivative in `w` is a sum whose terms cancel, so its relative error in f32 grows with the
    square root of the length of a line.
    """
    growth = max(1, math.sqrt(size.shape[size.axis] / 256))
    return {"float32": 2e-5 * growth, "bfloat16": 2e-2, "int32": 0}[size.dtype]


def assert_agree(results, references, size, slack=1):
    for result, reference in zip(*map(jax.tree.leaves, (results, references)), strict=True):
        assert result.shape == reference.shape
        if not jnp.issubdtype(reference.dtype, jnp.floating):
            np.testing.assert_array_equal(result, reference)
            continue
        result, reference = (np.asarray(x, np.float64) for x in (result, reference))
        largest = np.abs(reference).max(where=np.isfinite(reference), initial=0)
        tolerance = slack * _tolerance(size) * largest
        np.testing.assert_allclose(result, reference, rtol=0, atol=tolerance, equal_nan=False)
