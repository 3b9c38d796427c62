"""The cases in which `check` compares attention with the oracle."""

from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src.cases.calls import Function
from jax_metal_ops._src.cases.entry import Check, Comparison
from jax_metal_ops._src.cases.inputs import Case, Setting, Shape

from . import oracle
from .shapes import array_shapes, scores_shape
from .variants import VARIANTS


def _checked(dtype: str, shape: Shape, keys: int, key_heads: int, **rest: object) -> Case:
    """The rest are `masked`, `biased`, the matmul `precision`, the names of some `variants`, and
    attention's own options."""
    setting = (
        dict(keys=keys, key_heads=key_heads, biased=False, precision="default", variants=()) | rest
    )
    return Case(dtype, shape, None, bool(setting.pop("masked", False)), Setting(**setting))


def _arguments(case: Case) -> tuple[np.ndarray, list[np.ndarray], dict[str, Any]]:
    """Returns the cotangent, the arrays that are differentiated, and the other arguments."""
    options, rng = dict(vars(case.setting)), np.random.default_rng(0)
    keys, _, biased, *_ = map(options.pop, ("keys", "key_heads", "biased", "precision", "variants"))
    shapes = case.shape, *array_shapes(case, "shared" if biased else "")
    cotangent, *arrays = (rng.standard_normal(s).astype(jnp.dtype(case.dtype)) for s in shapes)
    options |= {name: np.array(x, np.int32) for name, x in options.items() if type(x) is list}
    if case.masked:
        options["mask"] = rng.random((case.shape[0], 1, case.shape[1], keys)) < 0.7
        options["mask"][0, 0, -1] = False
    # The unfilled part of a cache may hold anything, so it must not reach the results.
    for entry, length in enumerate(options.get("key_value_seq_lengths", ())):
        arrays[1][entry, length:] = arrays[2][entry, length:] = np.nan
    return cotangent, arrays, options


def _varied(xp: ModuleType, case: Case) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for variant in map(VARIANTS.__getitem__, case.setting.variants):
        options |= variant.options(xp, xp.asarray(variant.array(scores_shape(case))))
    return options


def _comparison(case: Case, name: str, actual: Array, expected: np.ndarray) -> Comparison:
    """Allows for the rounding of each product's factors to half precision, or to TF32 on a GPU."""
    in_tf32 = case.setting.precision == "default" and actual.devices().pop().platform == "gpu"
    # TF32 has as many digits as f16.
    factors = "float16" if case.dtype == "float32" and in_tf32 else case.dtype
    ulps = max(64, 2 * float(jnp.finfo(factors).eps) / float(np.finfo(np.float32).eps))
    return Comparison(actual, expected, abs(expected).max(), ulps, name)


def _compare_outputs(ours: Function, exact: Function, case: Case) -> list[Comparison]:
    _, arrays, options = _arguments(case)
    with jax.default_matmul_precision(case.setting.precision):
        output = jax.jit(partial(ours, **options, **_varied(jnp, case)))(*arrays)
    return [_comparison(case, "output", output, exact(*arrays, **options, **_varied(np, case)))]


def _compare_gradients(ours: Function, _: Function, case: Case) -> list[Comparison]:
    g, arrays, options = _arguments(case)
    with jax.default_matmul_precision(case.setting.precision):
        actual = jax.jit(
            lambda g, *xs: jax.vjp(partial(ours, **options, **_varied(jnp, case)), *xs)[1](g)
        )(g, *arrays)
    expected = oracle.gradients(g, *arrays, **(options | _varied(np, case)))._asdict().items()
    results = zip(actual, expected, strict=False)
    return [_comparison(case, f"{name}'s gradient", a, e) for a, (name, e) in results]


_CACHED = {"is_causal": True, "query_offset": [20, 3], "key_value_seq_lengths": [90, 61]}
_WINDOWED = {"local_window_size": (40, 7), "query_seq_lengths": [139]}

# The cases are small, because an emulated GPU and an emulated processor run them too.
_CHECKED_GRADIENTS = [
    _checked("float32", (2, 70, 4, 40), 90, 2, precision="highest", **_CACHED),
    _checked("bfloat16", (2, 45, 2, 64), 77, 2, masked=True, biased=True),
    _checked("float16", (1, 150, 1, 21), 150, 1, **_WINDOWED),
    _checked(
        "bfloat16", (1, 70, 2, 64), 260, 1, variants=("soft cap", "documents", "sinks", "dropout")
    ),
]
_CHECKED_OUTPUTS = [
    *_CHECKED_GRADIENTS,
    _checked("float32", (1, 40, 1, 16), 2100, 1, masked=True, scale=0.2),
    _checked("bfloat16", (1, 1, 4, 128), 4200, 1, key_value_seq_lengths=[3001]),
]


CHECKS = [
    Check("attention", _CHECKED_OUTPUTS, _compare_outputs),
    Check("attention_gradient", _CHECKED_GRADIENTS, _compare_gradients),
]
