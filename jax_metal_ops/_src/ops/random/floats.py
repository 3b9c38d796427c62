"""The ops behind `uniform` and `normal`. They draw the same random bits as `jax.random`."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes, sharding
from jax_metal_ops._src.numerics import widened
from jax_metal_ops._src.ops.fill import Fill, Output, fields
from jax_metal_ops._src.typing import ArrayLike

from . import crossovers, draws, keys


def unusual_mode(mode: str | None) -> str | None:
    """Gives the mode of a normal draw, or None if it is the one that the kernels have."""
    mode = compat.default_normal_mode() if mode is None else mode
    return None if mode == "low" else mode


def _parameter(x: ArrayLike, dtype: np.dtype) -> ArrayLike:
    """Rounds a parameter to its dtype before jit could round it to another."""
    # A tracer is converted later: JAX cannot transpose that here if `out_sharding` is explicit.
    # A Python float can wait too, if the dtype has at least 32 bits. That saves an eager cast.
    is_later = arguments.is_traced(x) or (type(x) is float and dtype.itemsize >= 4)
    return x if is_later else lax.convert_element_type(x, dtype)


class FloatDraw(Fill):
    """A draw of floats has two parameters, `a` and `b`, and rounds to integers if `whole`."""

    @abc.abstractmethod
    def parameter_dtype(self, dtype: np.dtype) -> np.dtype:
        """Gives the dtype of `a` and `b` for a draw of `dtype`. Raises if there is no such draw."""

    @abc.abstractmethod
    def by_jax(self, key: Array, a: Array, b: Array, output: Output, mode: str | None) -> Array:
        """Makes the same draw with `jax.random`."""

    @abc.abstractmethod
    def own_fields(self, a: Array, b: Array, whole: bool) -> list[fields.Field]:
        """Gives the fields of the settings that follow the key."""

    @abc.abstractmethod
    def transform(self, u: Array, shift: Array, scale: Array) -> Array:
        """Turns uniform draws from [0, 1) into this op's values, in plain JAX."""

    @arguments.allows_scalar_transfers
    def apply(
        self,
        key: ArrayLike,
        a: ArrayLike,
        b: ArrayLike,
        output: Output,
        whole: bool,
        out_sharding: sharding.OutSharding = None,
        mode: str | None = None,
    ) -> Array:
        key, work = keys.checked(key), self.parameter_dtype(output.dtype)
        a, b = (_parameter(arguments.array(self.name, x), work) for x in (a, b))
        static = output, bool(whole), mode
        return sharding.Placement(None, out_sharding).make(self._draw, (key, a, b), static)

    def _draw(
        self, key: Array, a: Array, b: Array, output: Output, whole: bool, mode: str | None
    ) -> Array:
        key = keys.single(self.name, keys.wrapped(key))
        a, b = (lax.convert_element_type(x, self.parameter_dtype(output.dtype)) for x in (a, b))

        def plain(key: Array, a: Array, b: Array) -> Array:
            values = self.by_jax(key, a, b, output, mode)
            return jnp.round(values) if whole else values

        def kernel(key: Array, a: Array, b: Array) -> Array:
            return self.run(output, [0, keys.words(key), *self.own_fields(a, b, whole)])

        draws.check_broadcast(self.name, output.shape, a, b)
        a, b = (lax.broadcast_to_rank(x, len(output.shape)) for x in (a, b))
        lacking = mode and f"mode={mode!r}"
        return draws.draw(self.name, plain, kernel, output, key, a, b, lacking=lacking)

    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: Array | None) -> Array:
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

    def by_jax(self, key: Array, a: Array, b: Array, output: Output, mode: str | None) -> Array:
        return jax.random.uniform(key, output.shape, output.dtype, a, b)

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

    def by_jax(self, key: Array, a: Array, b: Array, output: Output, mode: str | None) -> Array:
        if mode is None and compat.default_normal_mode() != "low":
            mode = "low"  # This is the kernels' mode, which is not JAX's default here.
        z = compat.with_options(jax.random.normal, mode=mode)(key, output.shape, output.dtype)
        return (z.astype(b.dtype) * b + a).astype(output.dtype)

    def own_fields(self, a: Array, b: Array, whole: bool) -> list[fields.Field]:
        return [a, b, whole, compat.has_accurate_erf_inv()]

    def transform(self, u: Array, shift: Array, scale: Array) -> Array:
        # The maximum changes nothing, but keeps XLA from merging the constants here and in `u`.
        centred = jnp.maximum(u * 2, 0) + np.nextafter(*np.array([-1, 0], u.dtype))
        z = np.array(np.sqrt(2), u.dtype) * lax.erf_inv(centred)
        return z.astype(scale.dtype) * scale + shift


UNIFORM = Uniform("uniform", crossovers.UNIFORM)
NORMAL = Normal("normal", crossovers.NORMAL)
