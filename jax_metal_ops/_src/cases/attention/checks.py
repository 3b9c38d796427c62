"""The cases of `check` for attention. Shapes are (B, T, N, H)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src.cases.attention.oracle import gradients
from jax_metal_ops._src.cases.entry import Case, Check, Comparison, Function


class Setting(NamedTuple):
    keys: int
    key_heads: int
    options: dict[str, Any]
    biased: bool = False
    precision: str = "default"

    def __str__(self) -> str:
        fields = self._asdict()
        options = fields.pop("options")
        return ", ".join(f"{name}={value!r}" for name, value in (fields | options).items())


def _arguments(case: Case) -> tuple[np.ndarray, list[np.ndarray], dict[str, Any]]:
    """The cotangent, the arrays that are differentiated, and the rest."""
    (batch, queries, heads, size), setting = case.shape, case.setting
    rng = np.random.default_rng(0)
    keys = (batch, setting.keys, setting.key_heads, size)
    shapes = [case.shape, case.shape, keys, keys]
    shapes += [(1, heads, queries, setting.keys)] * setting.biased
    cotangent, *arrays = (rng.standard_normal(s).astype(jnp.dtype(case.dtype)) for s in shapes)
    options = dict(setting.options)
    options |= {name: np.array(x, np.int32) for name, x in options.items() if type(x) is list}
    if case.masked:
        options["mask"] = rng.random((batch, 1, queries, setting.keys)) < 0.7
        options["mask"][0, 0, -1] = False
    for entry, length in enumerate(options.get("key_value_seq_lengths", ())):
        arrays[1][entry, length:] = arrays[2][entry, length:] = np.nan
    return cotangent, arrays, options


def _comparison(case: Case, name: str, actual: Any, expected: Any) -> Comparison:
    """A product's factors may be rounded: to a half's own dtype, or to TF32 on a GPU."""
    in_tf32 = case.setting.precision == "default" and actual.device.platform == "gpu"
    factors = "float16" if case.dtype == "float32" and in_tf32 else case.dtype  # as many digits
    ulps = max(64, 2 * float(jnp.finfo(factors).eps) / float(np.finfo(np.float32).eps))
    return Comparison(actual, expected, abs(expected).max(), ulps, name)


def _compare_outputs(ours: Function, oracle: Function, case: Case) -> list[Comparison]:
    _, arrays, options = _arguments(case)
    with jax.default_matmul_precision(case.setting.precision):
        output = jax.jit(partial(ours, **options))(*arrays)
    return [_comparison(case, "output", output, oracle(*arrays, **options))]


def _compare_gradients(ours: Function, _: Function, case: Case) -> list[Comparison]:
    cotangent, arrays, options = _arguments(case)
    attention = partial(ours, **options)
    with jax.default_matmul_precision(case.setting.precision):
        actual = jax.jit(lambda g, *arrays: jax.vjp(attention, *arrays)[1](g))(cotangent, *arrays)
    expected = gradients(cotangent, *arrays, **options)
    results = zip(expected._fields, actual, expected, strict=False)
    return [_comparison(case, f"{name}'s gradient", *pair) for name, *pair in results]


_CACHED = {"is_causal": True, "query_offset": [20, 3], "key_value_seq_lengths": [90, 61]}
_WINDOWED = {"local_window_size": (40, 7), "query_seq_lengths": [139]}
_PARTLY_FILLED = {"key_value_seq_lengths": [3001]}

# They are small, since an emulated GPU and an emulated processor run them too.
_BOTH_PASSES = [
    Case("float32", (2, 70, 4, 40), None, setting=Setting(90, 2, _CACHED, precision="highest")),
    Case("bfloat16", (2, 45, 2, 64), None, True, Setting(77, 2, {}, biased=True)),
    Case("float16", (1, 150, 1, 21), None, setting=Setting(150, 1, _WINDOWED)),
]
_FORWARD_ONLY = [
    Case("float32", (1, 40, 1, 16), None, True, Setting(2100, 1, {"scale": 0.2})),
    Case("bfloat16", (1, 1, 4, 128), None, setting=Setting(4200, 1, _PARTLY_FILLED)),
]
FORWARD = Check("attention", _BOTH_PASSES + _FORWARD_ONLY, _compare_outputs)
BACKWARD = Check("attention_gradient", _BOTH_PASSES, _compare_gradients)
