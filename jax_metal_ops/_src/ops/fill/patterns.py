"""The ops behind `trig` and `sparsify`, which write fixed patterns."""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_metal_ops._src import arguments, compat, dtypes, sharding
from jax_metal_ops._src.numerics import masked
from jax_metal_ops._src.ops.reduce import NO_GAIN
from jax_metal_ops._src.primitives import bind
from jax_metal_ops._src.typing import Array, ArrayLike, Choice, Dots, Jvp, Linear, Size, Tangents

from . import crossovers, fields
from .family import Fill, FillParams, Operands, Output

_TURNS_PER_RADIAN = 0x28BE60DB_9391054A_7F09D5F4  # This is 2^96 / (2 pi).
# Bit i of the pattern is set if element i of each period is kept.
_SPARSITY_PATTERN, _SPARSITY_PERIOD = 0x12483596AC, 40


class Trig(Fill):
    def apply(self, output: Output, fn: str, absolute: bool) -> Array:
        if fn not in ("cos", "sin"):
            raise ValueError(f"trig: fn must be 'cos' or 'sin'; got {fn!r}")
        if not dtypes.is_float(output.dtype):
            raise ValueError(f"trig: dtype must be a float dtype; got {output.dtype}")
        own_fields = 0, fn == "sin", bool(absolute)
        return sharding.Placement().make(self.run, (), (output, own_fields))

    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: Array | None) -> Array:
        sine, absolute = settings.number(), settings.number(np.bool_)
        if dtype == np.float64:
            value = jnp.where(sine != 0, jnp.sin(i.astype(dtype)), jnp.cos(i.astype(dtype)))
        else:
            # The phase is a fraction of a turn. In fixed point it is exact, however large i is.
            high, low = map(np.uint64, divmod(_TURNS_PER_RADIAN, 2**32))
            phase = i * high + (i >> 32) * low + ((i & 0xFFFFFFFF) * low >> 32) - (sine << 62)
            quarter = (phase + 2**61) >> 62
            rest = (phase - (quarter << 62)).view(np.int64)
            angle = rest.astype(np.float32) * (math.tau / 2**64)
            value = jnp.where(quarter % 2 == 0, jnp.cos(angle), -jnp.sin(angle))
            value = jnp.where(quarter < 2, value, -value)
        return jnp.where(absolute, abs(value), value).astype(dtype)


class Sparsify(Fill):
    """The op is linear in its input, and is its own transpose."""

    @arguments.allows_scalar_transfers
    def apply(self, x: ArrayLike, start: Size, implementation: Choice) -> Array:
        arguments.check_implementation(implementation)
        if jax.export.is_symbolic_dim(start):
            start = jnp.asarray(start)
        elif not isinstance(start, Array):
            start = operator.index(start) % _SPARSITY_PERIOD
        elif start.shape or not jnp.issubdtype(start.dtype, jnp.integer):
            got = f"{start.dtype}{list(start.shape)}"
            raise TypeError(f"sparsify: start must be an integer; got {got}")
        return self._apply(implementation, arguments.array("sparsify", x), start)

    @compat.inlined_jit(static_argnums=(0, 1))
    def _apply(self, implementation: Choice, x: Array, start: Array) -> Array:
        x, first = jnp.asarray(x), jnp.asarray(start % _SPARSITY_PERIOD).astype(np.uint32)
        return self.run(Output(x.shape, x.dtype, implementation), [first], x)

    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: Array | None) -> Array:
        assert x is not None
        return masked(np.uint64(_SPARSITY_PATTERN) >> i % _SPARSITY_PERIOD & 1 == 1, x)

    def jvp(self, x: Operands[Array], dots: Dots, params: FillParams) -> Jvp:
        return bind(self, x, params), bind(self, Operands(dots["input"], x.settings), params)

    def transpose(
        self, cotangents: Tangents, x: Operands[Array], linear: Linear, params: FillParams
    ) -> Dots:
        cotangent = ad.instantiate_zeros(cotangents[0])
        return {"input": bind(self, Operands(cotangent, x.settings), params)[0]}


TRIG = Trig("trig", crossovers.TRIG)
SPARSIFY = Sparsify("sparsify", NO_GAIN)
