"""One function inside an ordinary expression, on one array: a case of the sweep."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.cases import inputs
from jax_metal_ops._src.cases.entry import Entry, Function, Workload

# (f, x, weights, key), where `f` takes an array and a key.
Context = Callable[[Callable[[Array, Array], Array], Array, Array, Array], Any]

_STEPS = 4


def _joined(x: Array, y: Array) -> Array:
    return x * y.astype(x.dtype) if y.shape == x.shape else x - y.astype(x.dtype)


def _gradient(inner: Context) -> Context:
    def context(f: Any, x: Array, weights: Array, key: Array) -> Any:
        return jax.value_and_grad(lambda x: (inner(f, x, weights, key) * weights).sum())(x)

    return context


def _pulled_back(f: Any, x: Array, cotangent: Array, key: Array) -> Any:
    y, pull_back = jax.vjp(lambda x: f(x, key), x)
    return y, pull_back(cotangent.astype(y.dtype))


def _scan(f: Any, x: Array, _: Array, key: Array) -> Array:
    def step(carry: Array, key: Array) -> tuple[Array, None]:
        return jnp.clip(_joined(x, f(carry + x, key)), -4, 4), None

    return lax.scan(step, x, key)[0]


CONTEXTS: dict[str, Context] = {
    "alone": lambda f, x, _, key: f(x, key),
    "after": lambda f, x, _, key: f(x * x, key),
    "between": lambda f, x, _, key: _joined(x, f(x + 1, key)),
    "before": lambda f, x, _, key: _joined(x, f(x, key)),
}
CONTEXTS |= {
    "grad": _gradient(CONTEXTS["alone"]),
    "grad between": _gradient(CONTEXTS["between"]),
    "vjp": _pulled_back,
    "scan": _scan,
}
GRADIENTS = "grad", "grad between", "vjp"


def _drawn(dtype: str) -> np.ndarray:
    [block] = inputs.normal_blocks(1)
    return (block if dtypes.is_float(dtype) else 100 * block).astype(jnp.dtype(dtype))


class Trial(NamedTuple):
    entry: Entry
    workload: Workload
    context: str
    dtype: str
    shape: tuple[int, ...]
    axis: int

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{self.workload.name} {self.dtype} {shape} axis={self.axis}, {self.context}"

    @property
    def _reference(self) -> Function:
        reference = self.workload.reference or self.entry.reference
        assert reference, f"{self.entry.name} has a workload but no reference"
        return reference

    def _bound(self, function: Function) -> Callable[[Array, Array], Array]:
        return lambda x, key: self.workload.call(function, x, self.axis, key)

    def _types(self) -> list[jax.ShapeDtypeStruct]:
        x = jax.ShapeDtypeStruct(self.shape, self.dtype)
        key = jax.ShapeDtypeStruct((_STEPS, 2) if self.context == "scan" else (2,), np.uint32)
        if self.context in ("grad", "vjp"):
            weights = jax.eval_shape(self._bound(self._reference), x, key)
            return [x, jax.ShapeDtypeStruct(weights.shape, self.dtype), key]
        return [x, x if self.context in GRADIENTS else jax.ShapeDtypeStruct((), self.dtype), key]

    def arguments(self) -> list[Array]:
        *arrays, key = self._types()
        keys = np.arange(math.prod(key.shape), dtype=np.uint32).reshape(key.shape)
        return jax.device_put([*(np.resize(_drawn(self.dtype), x.shape) for x in arrays), keys])

    def lowered(self, function: Function) -> Any:
        context = partial(CONTEXTS[self.context], self._bound(function))
        return jax.jit(context).lower(*self._types())

    def of_jax(self) -> Any:
        return self.lowered(self._reference)

    def of_ours(self, implementation: str | None) -> Any:
        return self.lowered(self.entry.ours(implementation))
