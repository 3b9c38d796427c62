"""Runs a function of one point inside a kernel, and reads the programs that a call compiles to."""

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops._src import dispatch


def in_kernel(function):
    """Makes a call that applies `function` to each row of some arrays.

    What depends on one point alone is left to XLA. So each argument first passes through a
    selection by the column, and the result is the larger of two equal columns.
    """

    def of_pair(point, is_kept):
        return function(*(jnp.where(is_kept, x, jnp.zeros_like(x)) for x in point))

    def call(*arrays, implementation):
        pairs = jmo.pairwise(of_pair, arrays, np.ones(2, bool), implementation=implementation)
        return jmo.max(pairs, 1)

    return call


def joined(functions, dtype=None):
    """Joins the results of a dict of functions in one vector, so that one kernel serves all."""

    def function(*arguments):
        parts = [jnp.ravel(f(*arguments)) for f in functions.values()]
        return jnp.concatenate([x.astype(dtype or x.dtype) for x in parts])

    return function


def by_name(functions, results, arrays):
    """Splits the rows that `joined` gave into the results of each function."""
    point = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in arrays]
    ends = np.cumsum([jax.eval_shape(f, *point).size for f in functions.values()])
    return dict(zip(functions, np.split(results, ends[:-1], 1), strict=True))


def assert_like_jax(backend, functions, *arrays, dtype=None, tolerance=0):
    """Compares the kernel with JAX on the CPU, for functions that only JAX defines."""
    function = joined(functions, dtype)
    got = backend.run(in_kernel(function), *arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(jax.jit(jax.vmap(function))(*arrays))
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if np.array_equal(got, expected, equal_nan=True):
        return
    for name, both in by_name(functions, np.stack([got, expected], -1), arrays).items():
        if tolerance:
            np.testing.assert_allclose(*both.T, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(*both.T, err_msg=name)


def programs(call, *arrays):
    """Gives the encoded programs of a call on the CPU's kernels, and runs nothing."""
    with dispatch.recording() as records, jax.default_device(jax.devices("cpu")[0]):
        jax.jit(lambda *given: call(*given, implementation="cpu")).lower(*arrays)
    return [record.custom_call().attributes["formula"] for record in records]


def steps(call, *arrays):
    """Lists the names of the steps in a call's programs."""
    table = native.steps()
    return [table[code].name for each in programs(call, *arrays) for code in each[3 + each[2] :: 4]]
