"""A trial is one case of the sweep: a workload inside an ordinary expression, at one size."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.stages import Lowered

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.cases import Entry, Function, Workload, inputs

# A step is a workload's call as a function of an array and a key.
Step = Callable[[Array, Array], Array]
# A context is the expression around a step. It takes the step, an array, weights and a key.
Context = Callable[[Step, Array, Array, Array], Any]

_STEPS = 4  # This is the length of the scan.


def _joined(x: Array, y: Array) -> Array:
    """Combines a step's result with its input, so that XLA has something to fuse it with."""
    return x * y.astype(x.dtype) if y.shape == x.shape else x - y.astype(x.dtype)


def _gradient(inner: Context) -> Context:
    def context(f: Step, x: Array, weights: Array, key: Array) -> object:
        return jax.value_and_grad(lambda x: (inner(f, x, weights, key) * weights).sum())(x)

    return context


def _pulled_back(f: Step, x: Array, cotangent: Array, key: Array) -> object:
    y, pull_back = jax.vjp(lambda x: f(x, key), x)
    return y, pull_back(cotangent.astype(y.dtype))


def _scan(f: Step, x: Array, _: Array, key: Array) -> Array:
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

    def _step(self, function: Function | None = None) -> Step:
        """Without a function, the step calls the reference."""
        function = function or self.workload.reference or self.entry.reference
        return lambda x, key: self.workload.call(function, x, self.axis, key)

    def _types(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the types of the array, the weights and the key. Only gradients use weights."""
        x = jax.ShapeDtypeStruct(self.shape, self.dtype)
        key = jax.ShapeDtypeStruct((_STEPS, 2) if self.context == "scan" else (2,), np.uint32)
        if self.context in ("grad", "vjp"):
            weights = jax.eval_shape(self._step(), x, key)
            return [x, jax.ShapeDtypeStruct(weights.shape, self.dtype), key]
        return [x, x if self.context in GRADIENTS else jax.ShapeDtypeStruct((), self.dtype), key]

    def arguments(self) -> list[Array]:
        *arrays, key = self._types()
        [block] = inputs.normal_blocks(1)
        drawn = (block if dtypes.is_float(self.dtype) else 100 * block).astype(self.dtype)
        keys = np.arange(math.prod(key.shape), dtype=np.uint32).reshape(key.shape)
        return jax.device_put([*(np.resize(drawn, x.shape) for x in arrays), keys])

    def of_jax(self) -> Lowered:
        return jax.jit(partial(CONTEXTS[self.context], self._step())).lower(*self._types())

    def of_ours(self, implementation: str | None) -> Lowered:
        step = self._step(self.entry.ours(implementation))
        return jax.jit(partial(CONTEXTS[self.context], step)).lower(*self._types())
