"""Fixed patterns: trig and sparsify."""

import functools
import math
import operator
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.backends import Choice, check_implementation
from jax_metal_ops._src.core import placement, transfers
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.ops.fill import fields
from jax_metal_ops._src.ops.fill.family import Fill

_TURNS_PER_RADIAN = 0x28BE60DB_9391054A_7F09D5F4  # 2^96 / (2 pi)
_SPARSITY_PATTERN, _SPARSITY_PERIOD = 0x12483596AC, 40


class Trig(Fill):
    def apply(
        self, shape: Any, fn: str, absolute: bool, dtype: Any, implementation: Choice
    ) -> Array:
        check_implementation(implementation)
        if fn not in ("cos", "sin"):
            raise ValueError(f"trig: fn must be 'cos' or 'sin'; got {fn!r}")
        dtype = arguments.static_dtype(dtype, float)
        if not dtypes.is_float(dtype):
            raise ValueError(f"trig: dtype must be a float dtype; got {dtype}")
        own_fields = 0, fn == "sin", bool(absolute)
        static = arguments.static_shape(shape), dtype, own_fields, implementation
        return placement.make(self.run, (), static)

    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: None) -> Array:
        sine, absolute = settings.number(), settings.number(np.bool_)
        if dtype == np.float64:
            value = jnp.where(sine != 0, jnp.sin(i.astype(dtype)), jnp.cos(i.astype(dtype)))
        else:
            # The fraction of a turn, in fixed point, where it is exact however large i is.
            high, low = map(np.uint64, divmod(_TURNS_PER_RADIAN, 2**32))
            phase = i * high + (i >> 32) * low + ((i & 0xFFFFFFFF) * low >> 32) - (sine << 62)
            quarter = (phase + 2**61) >> 62
            rest = (phase - (quarter << 62)).view(np.int64)
            angle = rest.astype(np.float32) * (math.tau / 2**64)
            value = jnp.where(quarter % 2 == 0, jnp.cos(angle), -jnp.sin(angle))
            value = jnp.where(quarter < 2, value, -value)
        return jnp.where(absolute, abs(value), value).astype(dtype)


class Sparsify(Fill):
    """It is linear in its array, and its own transpose."""

    @transfers.of_numbers_allowed
    def apply(self, x: Any, start: Any, implementation: Choice) -> Array:
        check_implementation(implementation)
        if jax.export.is_symbolic_dim(start):
            start = jnp.asarray(start)
        elif not isinstance(start, Array):
            start = operator.index(start) % _SPARSITY_PERIOD
        elif start.shape or not jnp.issubdtype(start.dtype, jnp.integer):
            got = f"{start.dtype}{list(start.shape)}"
            raise TypeError(f"sparsify: start must be an integer; got {got}")
        return self._apply(implementation, arguments.array("sparsify", x), start)

    @functools.partial(jax.jit, static_argnums=(0, 1), inline=compat.INLINE_EARLY)
    def _apply(self, implementation: Choice, x: Array, start: Array) -> Array:
        x, first = jnp.asarray(x), jnp.asarray(start % _SPARSITY_PERIOD).astype(np.uint32)
        return self.run(x.shape, x.dtype, [first], implementation, x=x)

    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: Array) -> Array:
        return keep(np.uint64(_SPARSITY_PATTERN) >> i % _SPARSITY_PERIOD & 1 == 1, x)

    def jvp(self, operands: Any, tangents: Any, **params: Any) -> tuple[list[Array], list[Array]]:
        results = bind(self, *operands, **params)
        return results, bind(self, ad.instantiate_zeros(tangents[0]), operands[1], **params)

    def transpose(self, cotangents: Any, x: Any, settings: Array, **params: Any) -> list[Any]:
        return [*bind(self, ad.instantiate_zeros(cotangents[0]), settings, **params), None]


TRIG = Trig("trig", costs_like="trig")
SPARSIFY = Sparsify("sparsify", costs_like="any")
