"""Runs attention with all its gradients, and compares them with the oracle's."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.attention import oracle
from tests import data
from tests.ops.attention import bounds

VECTORS = "cotangent", "query", "key", "value"


def normal(shape, dtype="float32", seed=0):
    return (data.values(shape, seed=seed) / 3).astype(jnp.dtype(dtype))


def vectors(layout, seed=0):
    sizes = layout.sizes
    shapes = sizes.output, sizes.query, sizes.key, sizes.value
    return {
        name: normal(shape, layout.dtype, [seed, i])
        for i, (name, shape) in enumerate(zip(VECTORS, shapes, strict=True))
    }


def _differentiated(cotangent, residual_cotangent=None, **arguments):
    moved = {name: arguments[name] for name in oracle.Gradients._fields if name in arguments}

    def attend(moved):
        return jmo.dot_product_attention(**(arguments | moved), return_residual=True)

    if residual_cotangent is None:
        output, pull_back, residual = jax.vjp(attend, moved, has_aux=True)
    else:
        (output, residual), pull_back = jax.vjp(attend, moved)
        cotangent = cotangent, residual_cotangent
    return dict(output=output, residual=residual) | pull_back(cotangent)[0]


def run(backend, layout, **arguments):
    """Gives the output, the residual, and the gradient of each argument under its name."""
    with backend.expecting_kernels(backend.named("attention_gradient")):
        return backend.run(_differentiated, strategy=layout.strategy, **arguments)


def exact(cotangent, residual_cotangent=None, **arguments):
    output, residual = oracle.attention(**arguments, return_residual=True)
    gradients = oracle.gradients(cotangent, **arguments, residual_cotangent=residual_cotangent)
    return dict(output=output, residual=residual) | gradients._asdict()


def _as_tf32(x):
    return (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def check(backend, layout, *, highest=False, exact_scores=False, **arguments):
    """Where TF32 may be used, the vectors are first cut to fit it, which keeps the bounds tight."""
    tf32 = backend.name == "cuda" and arguments["query"].dtype == np.float32 and not highest
    if tf32:
        arguments |= {name: _as_tf32(arguments[name]) for name in VECTORS}
    with jax.default_matmul_precision("highest" if highest else "default"):
        results = run(backend, layout, **arguments)
    expected = exact(**arguments)
    allowed = bounds.allowed_errors(**arguments, tf32=tf32, exact_scores=exact_scores)
    for name in filter(results.__contains__, expected):
        result = results[name]
        assert result.dtype == arguments.get(name, arguments["query"]).dtype, name
        assert_within(name, result, expected[name], allowed[name])
    return results


@np.errstate(all="ignore")
def assert_within(name, result, expected, allowed):
    assert result.shape == expected.shape, name
    stored = expected.astype(result.dtype).astype(np.float64)
    allowed = allowed + np.sqrt(bounds.rounding(expected, result.dtype))
    result = result.astype(np.float64)
    same = (result == stored) | (np.isnan(result) & np.isnan(expected))
    wrong = ~(same | (np.isfinite(stored) & (abs(result - expected) <= allowed)))
    assert not wrong.any(), (
        f"{name}: {wrong.sum()} of {wrong.size} are wrong, first at "
        f"{np.argwhere(wrong)[:4].tolist()}: got {result[wrong][:4]}, expected "
        f"{expected[wrong][:4]} within {allowed[wrong][:4]}"
    )
