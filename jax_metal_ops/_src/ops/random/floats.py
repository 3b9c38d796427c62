"""uniform and normal, with the bits of `jax.random`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.arguments import Shape
from jax_metal_ops._src.backends import Choice, check_implementation
from jax_metal_ops._src.core import placement, transfers
from jax_metal_ops._src.core.op import missing
from jax_metal_ops._src.core.rounding import widened
from jax_metal_ops._src.ops.fill import fields
from jax_metal_ops._src.ops.fill.family import Fill
from jax_metal_ops._src.ops.random import draws, keys


def unusual_mode(mode: str | None) -> str | None:
    """The mode of a normal draw, or None if it is the one that the kernels have."""
    mode = compat.default_normal_mode() if mode is None else mode
    return None if mode == "low" else mode


class FloatDraw(Fill):
    """Each has two parameters, `a` and `b`, and may round its draws to whole numbers."""

    parameter_dtype = missing("dtypes")  # (dtype), raising if it cannot draw that
    of_jax = missing("form in jax.random")  # (key, shape, dtype, a, b, mode)
    own_fields = missing("settings")  # (a, b, whole), giving those after the key
    transform = missing("portable form")  # (u, shift, scale), from the draws in [0, 1)

    @transfers.of_numbers_allowed
    def apply(
        self,
        key: Any,
        a: Any,
        b: Any,
        shape: Any,
        dtype: Any,
        whole: bool,
        implementation: Choice,
        out_sharding: Any = None,
        mode: str | None = None,
    ) -> Array:
        check_implementation(implementation)
        key, dtype = keys.typed(self.name, key), arguments.static_dtype(dtype, float)
        work = self.parameter_dtype(dtype)
        a, b = (arguments.array(self.name, x) for x in (a, b))
        # A tracer is converted later: JAX cannot transpose that here if `out_sharding` is explicit.
        a, b = (x if arguments.is_traced(x) else lax.convert_element_type(x, work) for x in (a, b))
        static = arguments.static_shape(shape), dtype, bool(whole), mode, implementation
        return placement.make(self._draw, (key, a, b), static, out_sharding=out_sharding)

    def _draw(self, key: Array, a: Array, b: Array, *static: Any) -> Array:
        shape, dtype, whole, mode, implementation = static
        a, b = (lax.convert_element_type(x, self.parameter_dtype(dtype)) for x in (a, b))

        def plain(key: Array, a: Array, b: Array) -> Array:
            values = self.of_jax(key, shape, dtype, a, b, mode)
            return jnp.round(values) if whole else values

        def kernel(key: Array, a: Array, b: Array) -> Array:
            own = self.own_fields(a, b, whole)
            return self.run(shape, dtype, [0, keys.words(key), *own], implementation)

        draws.check_broadcast(self.name, shape, a, b)
        operands = lax.broadcast_to_rank(a, len(shape)), lax.broadcast_to_rank(b, len(shape))
        lacking = mode and f"mode={mode!r}"
        return draws.draw(self.name, plain, kernel, key, operands, dtype, implementation, lacking)

    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: None) -> Array:
        u = keys.unit(settings.words(), i, dtype)
        shift, scale = (settings.number(dtypes.arithmetic(dtype)) for _ in range(2))
        value = self.transform(u, shift, scale).astype(dtype)
        return jnp.where(settings.number(np.bool_), jnp.rint(value), value)


class Uniform(FloatDraw):
    """`a` and `b` are the bounds."""

    def parameter_dtype(self, dtype: np.dtype) -> np.dtype:
        if not dtypes.is_float(dtype):
            raise ValueError(f"dtype argument to `uniform` must be a float dtype, got {dtype}")
        return dtype

    def of_jax(
        self, key: Array, shape: Shape, dtype: np.dtype, a: Array, b: Array, mode: None
    ) -> Array:
        return jax.random.uniform(key, shape, dtype, a, b)

    def own_fields(self, a: Array, b: Array, whole: bool) -> list[fields.Field]:
        low, high = widened(a), widened(b)
        return [low, widened((high - low).astype(a.dtype)), whole]

    def transform(self, u: Array, shift: Array, scale: Array) -> Array:
        shift, scale = shift.astype(u.dtype), scale.astype(u.dtype)
        return jnp.maximum(shift, u * scale + shift)


class Normal(FloatDraw):
    """`a` and `b` are the mean and the deviation."""

    def parameter_dtype(self, dtype: np.dtype) -> np.dtype:
        if not dtypes.is_inexact(dtype):
            raise ValueError(
                f"dtype argument to `normal` must be a float or complex dtype, got {dtype}"
            )
        return dtypes.arithmetic(dtype)

    def of_jax(
        self, key: Array, shape: Shape, dtype: np.dtype, a: Array, b: Array, mode: str | None
    ) -> Array:
        if mode is None and compat.default_normal_mode() != "low":
            mode = "low"  # the kernels' own, which is not JAX's default here
        normal = compat.taking(jax.random.normal, mode=mode)
        return (normal(key, shape, dtype).astype(b.dtype) * b + a).astype(dtype)

    def own_fields(self, a: Array, b: Array, whole: bool) -> list[fields.Field]:
        return [a, b, whole, compat.has_accurate_erf_inv()]

    def transform(self, u: Array, shift: Array, scale: Array) -> Array:
        # The maximum changes nothing, but keeps XLA from merging the constants here and in `u`.
        centred = jnp.maximum(u * 2, 0) + np.nextafter(*np.array([-1, 0], u.dtype))
        z = np.array(np.sqrt(2), u.dtype) * lax.erf_inv(centred)
        return z.astype(scale.dtype) * scale + shift


UNIFORM = Uniform("uniform", costs_like="uniform")
NORMAL = Normal("normal", costs_like="normal")
