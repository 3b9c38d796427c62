"""One small call of every public function, for tests that transform or shard them all alike.

Each call takes an array `x`, a key, and options that it passes on to its function. A call's name
starts with the name of its function. The calls in `ALONG` also take an `axis`. Those in `BY_INDEX`
depend on where each element lies in the whole array. Those in `FILLS` take no data from `x`.
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops._src.ops.fill import Output
from jax_metal_ops._src.primitives import DEFINED
from tests import data

X = data.values((4, 8, 16)) / 3
FAMILIES = "softmax", "softmax_tangent", "reduce", "sample", "top_k", "fill", "pairwise"
TARGETS = {f"jax_metal_ops_{name}" for name in (*FAMILIES, "attention", "attention_gradient")}

# LLVM's optimisations would take most of these tests' time.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def _plain(op):
    return lambda x, key, axis=-1, **options: op(x, axis, **options)


def _masked(op, **fixed):
    return lambda x, key, axis=-1, **options: op(x, axis, where=x < 1, **fixed, **options)


def _cross_entropy(x, key, axis=-1, **options):
    labels = jax.lax.iota(np.int32, x.shape[axis - 1]) % 5 - 1
    if axis == 1:
        labels = labels[:, None]
    return jmo.cross_entropy(x, labels, axis, ignore_index=-1, label_smoothing=0.1, **options)


def _linear_cross_entropy(reduction):
    def call(x, key, **options):
        labels = jax.lax.iota(np.int32, x.shape[1]) % 5 - 1
        w = jnp.cos(jax.lax.iota(x.dtype, x.shape[-1] * 5)).reshape(-1, 5)
        options |= dict(ignore_index=-1, label_smoothing=0.1, reduction=reduction)
        with jax.default_matmul_precision("highest"):
            return jnp.atleast_1d(jmo.linear_cross_entropy(x, w, labels, **options))

    return call


def _attention(x, key, **options):
    """Has enough heads that a shard takes the kernel. It avoids TF32, which is too inexact."""
    kv = x[:, :, None]
    query = jnp.tile(kv, (1, 1, 12, 1))
    with jax.default_matmul_precision("highest"):
        return jmo.dot_product_attention(query, kv, kv, is_causal=True, **options)


def _pairwise(x, key, **options):
    """Each entry of the first axis is a cloud of points, which meets some fixed ones."""
    fixed = jnp.cos(jax.lax.iota(x.dtype, 30)).reshape(10, 3)

    def of_cloud(points):
        pairs = jmo.pairwise(
            lambda a, b: -jnp.sum((a[0] * a[1] - b) ** 2), points, fixed, **options
        )
        return jmo.logsumexp(pairs, 1)

    return jax.vmap(of_cloud)(x)


ALONG = {
    "softmax": _masked(jmo.softmax, scale=0.5),
    "log_softmax": _plain(jmo.log_softmax),
    "logsumexp": _masked(jmo.logsumexp),
    "cross_entropy": _cross_entropy,
    "cross_entropy masked": lambda x, *rest, **kw: _cross_entropy(x, *rest, where=x < 1, **kw),
    "sum": _plain(jmo.sum),
    "prod": _plain(jmo.prod),
    "max": _masked(jmo.max, initial=-9),
    "min": _plain(jmo.min),
    "mean": _masked(jmo.mean),
    "var": _masked(jmo.var),
    "std": _plain(functools.partial(jmo.std, ddof=1)),
    "any": lambda x, key, axis=-1, **options: jmo.any(x > 1.5, axis, **options),
    "all": lambda x, key, axis=-1, **options: jmo.all(x < 1.5, axis, **options),
    "argmax": _masked(jmo.argmax),
    "argmin": _plain(jmo.argmin),
    "max_with_index": _plain(jmo.max_with_index),
    "min_with_index": _masked(jmo.min_with_index),
    "top_k": lambda x, key, axis=-1, **options: jmo.top_k(x, 2, axis=axis, **options),
}
BY_INDEX = {
    "softmax causal": lambda x, key, **options: jmo.softmax(x, is_causal=True, **options),
    "sparsify": lambda x, key, **options: jmo.sparsify(x, start=3, **options),
    "sample": lambda x, key, **options: jmo.sample(
        key, x, temperature=2.0, top_k=9, top_p=0.9, **options
    ),
    "sample min_p": lambda x, key, **options: jmo.sample(key, x, min_p=0.2, **options),
}
FILLS = {
    "full": lambda x, key, **options: jmo.full(x.shape, 2.5, x.dtype, **options),
    "zeros": lambda x, key, **options: jmo.zeros(x.shape, np.int8, **options),
    "ones": lambda x, key, **options: jmo.ones(x.shape, jnp.bfloat16, **options),
    "sequence": lambda x, key, **options: jmo.sequence(x.shape, 0.5, 0.25, stop=90, **options),
    "trig": lambda x, key, **options: jmo.trig(x.shape, **options),
    "uniform": lambda x, key, **options: jmo.random.uniform(key, x.shape, x.dtype, **options),
    "normal": lambda x, key, **options: jmo.random.normal(key, x.shape, x.dtype, mean=1, **options),
    "randint": lambda x, key, **options: jmo.random.randint(key, x.shape, -5, 1000, **options),
}
CALLS = {
    **ALONG,
    **BY_INDEX,
    **FILLS,
    "dot_product_attention": _attention,
    "pairwise": _pairwise,
    "linear_cross_entropy": _linear_cross_entropy("mean"),
    "linear_cross_entropy unreduced": _linear_cross_entropy("none"),
    "unique": lambda x, key, **options: jmo.random.unique(key, (6,), np.int32, 0, 99, **options),
}


def with_gradient(call, x, key, **options):
    """Returns the results, and the gradient too if the first is a float that depends on `x`."""

    def first(x):
        results = jax.tree.leaves(call(x, key, **options))
        return results[0], results

    if call in FILLS.values() or not jnp.issubdtype(jax.eval_shape(first, x)[0].dtype, np.floating):
        return first(x)[1]
    y, pull_back, results = jax.vjp(first, x, has_aux=True)
    return [*results, *pull_back(jnp.cos(y))]


def everything(x, key, calls=CALLS, **options):
    """Makes all the calls, with their gradients. One program compiles faster than many."""
    return {name: with_gradient(call, x, key, **options) for name, call in calls.items()}


def every_target(x, key, **options):
    """Makes fewer calls than `everything`, but still uses every FFI target."""
    logits = x + jmo.random.uniform(key, x.shape, **options)
    y, pull_back = jax.vjp(lambda x: jmo.softmax(x, scale=0.5, is_causal=True, **options), logits)
    loss, gradient = jax.value_and_grad(lambda x: jmo.cross_entropy(x, 3, **options).sum())(x)
    return {
        "softmax": [y, *pull_back(x)],
        "attention": with_gradient(_attention, x, key, **options),
        "pairwise": [_pairwise(x, key, **options)],
        "cross_entropy": [loss, gradient],
        "max_with_index": list(jmo.max_with_index(x, 1, where=x < 1, **options)),
        "top_k": list(jmo.top_k(x, 3, **options)),
        "sample": [jmo.sample(key, x, top_k=9, top_p=0.9, **options)],
    }


def assert_same(actual, expected):
    """Compares two results of `everything` or of `every_target`."""
    assert actual.keys() == expected.keys()
    for name in expected:
        for a, e in zip(actual[name], expected[name], strict=True):
            assert (a.shape, a.dtype) == (e.shape, e.dtype), name
            a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
            np.testing.assert_allclose(a, e, rtol=2e-5, atol=1e-5, err_msg=name)


def custom_calls(text):
    """Finds the targets of the custom calls in a program's StableHLO or HLO."""
    return set(re.findall(r'custom_call(?: @|_target=")([\w.]+)', text))


def exchanges(text):
    """Lists the kind and the size of each array that a compiled program's collectives return."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return [
        (kind, math.prod(int(size) for size in shape.split(",") if size))
        for types, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", text)
        for shape in re.findall(r"\[([\d,]*)\]", types)
    ]


def raw_fill(op, shape, dtype, fields, *, implementation):
    """Runs a fill with any values in the fields that docs/ffi.md lists, such as a first index."""
    return DEFINED[op].run(Output(shape, np.dtype(dtype), implementation), fields)
