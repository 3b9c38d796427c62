"""One small call of attention with every operand, and with NaN wherever the call must not read."""

import jax
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.attention import oracle
from tests import data

FLOATS = oracle.Gradients._fields
STATIC = dict(local_window_size=(3, 1))


def operands(seed=0, batch=2, heads=4, key_heads=2, queries=6, keys=10):
    """The call's arrays by name, and a cotangent for its output."""
    rng = np.random.default_rng(seed)

    def floats(*shape):
        return rng.standard_normal(shape, np.float32)

    x = dict(
        query=floats(batch, queries, heads, 8),
        key=floats(batch, keys, key_heads, 8),
        value=floats(batch, keys, key_heads, 8),
        bias=floats(1, heads, queries, keys),
        scale=np.float32(rng.uniform(0.2, 0.5)),
        mask=data.mask((batch, 1, queries, keys), seed),
        query_seq_lengths=np.int32(rng.integers(queries - 3, queries, batch)),
        key_value_seq_lengths=np.int32(rng.integers(keys - 4, keys, batch)),
        query_offset=np.int32(rng.integers(-2, 4, batch)),
        cotangent=floats(batch, queries, heads, 8),
    )
    for name in ("query", "key", "value", "cotangent"):
        x[name][:, -1] = np.nan
    return x


def without(x, *names):
    return {name: each for name, each in x.items() if name not in names}


def floats_of(x):
    return {name: x[name] for name in FLOATS if name in x}


def output(x, **options):
    return jmo.dot_product_attention(**without(x, "cotangent"), **STATIC, **options)


def both(x, function=output, **options):
    """The output, and the gradient of each float operand under its name."""
    y, pull_back = jax.vjp(lambda floats: function(x | floats, **options), floats_of(x))
    return {"output": y} | pull_back(x["cotangent"])[0]


def gradients(x, **options):
    return without(both(x, **options), "output")


def exact_output(x):
    return oracle.attention(**without(x, "cotangent"), **STATIC)


def exact_gradients(x):
    return floats_of(without(oracle.gradients(**x, **STATIC)._asdict(), *{*FLOATS} - {*x}))


def exact_both(x):
    return {"output": exact_output(x)} | exact_gradients(x)


def assert_near(actual, expected, tolerance=2e-5):
    """Compares two pytrees. A NaN never passes."""

    def check(path, a, e):
        assert np.shape(a) == np.shape(e), path
        atol = tolerance * max(1, np.abs(e).max(initial=0))
        a = np.asarray(a, np.float64)
        np.testing.assert_allclose(a, e, 0, atol, equal_nan=False, err_msg=str(path))

    jax.tree_util.tree_map_with_path(check, actual, expected)
