"""Every op under JAX's modes and tools: export, x64, strict promotion, donation and debugging."""

import functools

import _jax_metal_ops as native
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests.backends import CPU, Backend, enable_x64, only_on, reloaded
from tests.calls import CALLS, TARGETS, X, assert_same, custom_calls, every_target, everything, jit

pytestmark = pytest.mark.usefixtures("on_the_cpu", "kernels_by_default")
KEY = np.uint32([0, 7])


def run(x=X, **options):
    return jax.block_until_ready(jit(functools.partial(everything, **options))(x, KEY))


@functools.cache
def expected():
    return run(implementation="xla")


@pytest.mark.parametrize("name", CALLS)
def test_the_default_can_take_a_kernel(name):
    assert custom_calls(jax.jit(CALLS[name]).lower(X, KEY).as_text()) & TARGETS


def test_eval_shape():
    shapes = jax.eval_shape(everything, X, KEY)
    describe = functools.partial(jax.tree.map, lambda x: (x.shape, x.dtype))
    assert describe(shapes) == describe(expected())


@pytest.mark.parametrize(
    "shape, implementation",
    [
        pytest.param("4, 8, 16", "cpu", marks=pytest.mark.slow),
        ("batch, rows, 2 * half", "cpu"),
        ("batch, rows, 2 * half", None),
    ],
)
def test_export(shape, implementation):
    """The default needs no disabled checks, even where it would otherwise take every kernel."""
    # As in JAX, the gradient of a product needs static shapes.
    calls = {name: call for name, call in CALLS.items() if name != "prod" or shape[0].isdigit()}
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
    function = reloaded(
        functools.partial(everything, calls=calls), x, KEY, implementation=implementation
    )
    with Backend(implementation or "xla").expecting_kernels():
        actual = jax.block_until_ready(jit(function)(X, KEY))
    assert_same(actual, {name: expected()[name] for name in calls})


def test_export_for_several_platforms():
    export = jax.export.export(jax.jit(everything), platforms=["cuda", "cpu", "tpu"])
    exported = export(X, KEY)
    assert not custom_calls(exported.mlir_module()) & TARGETS
    assert_same(jit(exported.call)(X, KEY), expected())


@pytest.mark.parametrize("size", [8, 64])
def test_export_does_not_depend_on_the_size(size):
    x = np.zeros((size, size), np.float32)
    serialized = jax.export.export(jax.jit(lambda x: jmo.softmax(x)), platforms=["cpu"])(
        x
    ).serialize(vjp_order=1)
    np.testing.assert_array_equal(jax.export.deserialize(serialized).call(x), x + 1 / size)


def test_a_named_kernel_is_exported_for_its_own_platform_alone():
    function = jax.jit(functools.partial(jmo.softmax, implementation="cpu"))
    options = dict(platforms=["cpu", "cuda"], disabled_checks=jmo.export_checks())
    with pytest.raises(ValueError, match="export for that one alone"):
        jax.export.export(function, **options)(X)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_strict_promotion(implementation, x64, dtype):
    with enable_x64(x64), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        function = jax.jit(functools.partial(everything, implementation=implementation))
        lowered = function.lower(X.astype(dtype), KEY)
    assert lowered.out_info["softmax"][0].dtype == dtype
    assert lowered.out_info["argmax"][0].dtype == (np.int64 if x64 else np.int32)


def test_x64():
    with enable_x64(True):
        with CPU.expecting_kernels():
            actual = run(X.astype(np.float64))
        assert_same(actual, run(X.astype(np.float64), implementation="xla"))
    assert {y.dtype.name for y in jax.tree.leaves(actual)} == {
        *("float64", "int64", "bool"),
        *("int8", "bfloat16", "int32"),  # Calls ask for these by name, and sample gives int32.
    }


def test_donation():
    x = jnp.array(X)
    assert_same(jit(everything, donate_argnums=0)(x, KEY), expected())
    assert x.is_deleted()


@pytest.mark.parametrize("name", CALLS)
def test_debug_nans_finds_none_in_an_eager_call(name):
    with jax.debug_nans(True), CPU.expecting_kernels():
        results = jax.block_until_ready(jax.tree.leaves(CALLS[name](X, KEY)))
    assert_same({name: results}, {name: expected()[name][: len(results)]})


def test_debug_nans_sees_no_nan_that_stays_inside_an_op():
    with jax.debug_nans(True):
        gradient = jax.grad(jmo.cross_entropy)(jnp.zeros(2), 1)
        token = jmo.sample(KEY, jnp.full(4, -np.inf))
    assert (gradient.tolist(), token) == ([0.5, -0.5], -1)


def test_a_symbolic_size_as_sparsifys_start():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    function = jax.jit(lambda x: jmo.sparsify(x, start=x.shape[0], implementation="xla"))
    actual = jax.export.export(function, platforms=["cpu"])(x).call(X[0, 0, :7])
    np.testing.assert_array_equal(actual, jmo.sparsify(X[0, 0, :7], start=7))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "function",
    [
        jmo.softmax,
        jmo.var,
        lambda x: jmo.cross_entropy(x, 0),
        lambda x: jmo.random.normal(KEY, (3,), mean=x[0], stddev=x[1]) * 0,
    ],
)
def test_debug_nans_finds_one(function, wrap):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        wrap(function)(np.float32([-np.inf, -np.inf]))


@only_on("cuda")
def test_cuda_graph_capture_inside_scan(on_the_cpu, backend):
    def loop(x, steps, implementation):
        """XLA keeps a call out of its graphs if it reads a slice of the scanned arrays."""

        def results(x, key):
            zeros = jmo.zeros(x.shape, implementation=implementation)
            return every_target(x + zeros, key, implementation=implementation)

        def step(carry, _):
            x, key, _ = carry
            return (-x, key + np.uint32(1), results(x, key)), None

        return jax.lax.scan(step, (x, KEY, results(x, KEY)), length=steps)[0][2]

    options = {"xla_gpu_graph_min_graph_size": 1}
    captured = jax.jit(loop, static_argnums=(1, 2), compiler_options=options)
    # XLA may run a graph's contents directly the first time. New arrays then make it update.
    for i in range(4):
        x = np.roll(X, i, axis=0)
        before = sum(native.counts().values())
        assert_same(captured(x, 200, "cuda"), loop(x, 200, "xla"))
    # The counters see each launch that is recorded, but not those that a graph replays.
    assert sum(native.counts().values()) - before < 200
