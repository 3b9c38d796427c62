"""sum and prod."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import compat, dtypes
from jax_metal_ops._src.core import placement, shards, sums
from jax_metal_ops._src.ops.reduce.extrema import ALL, ANY
from jax_metal_ops._src.ops.reduce.family import Lines, Reduction, terms, with_initial


def as_float(x: Array, dtype: np.dtype) -> Array:
    """Casts, unless the kernel that yields `dtype` converts as it reads."""
    widens = dtype == dtypes.arithmetic(dtypes.inexact(x.dtype))
    return x if widens else lax.convert_element_type(x, dtype)


class Accumulation(Reduction):
    counts_axes_as_given, costs_like = True, "sum"
    of_jax: Callable[..., Array]
    of_two: Callable[..., Array]
    of_devices: Callable[..., Array]
    of_bools: Reduction

    def compose(self, lines: Lines, initial: Array | None, **options: Any) -> Array:
        dtype = lines.dtype_from(self.of_jax, **options)
        if dtype == np.bool_:
            result = lines.reduce(self.of_bools, dtype)
        elif initial is None and dtypes.is_float(dtype) and lines.x.dtype == dtype:
            result = lines.reduce(self, dtype)
        else:
            result = self.unrounded(lines, dtype)
        return with_initial(result, initial, self.of_two).astype(dtype)

    def unrounded(self, lines: Lines, dtype: np.dtype) -> Array:
        """Of the entries cast to `dtype`. For a float narrower than f32, the result is f32."""
        x = lines.x
        if dtypes.is_inexact(dtype):
            cast = as_float if dtypes.is_float(x.dtype) else lax.convert_element_type
            return lines.of(cast(x, dtype)).reduce(self, dtypes.arithmetic(dtype))
        if dtypes.is_inexact(x.dtype):
            x = lax.convert_element_type(x, dtype)
        # Integers wrap, so casting after the reduction gives the same as casting before.
        kind = "u" if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else "i"
        size = max(4, x.dtype.itemsize, dtype.itemsize)
        return lines.of(x).reduce(self, f"{kind}{size}").astype(dtype)

    def plain(self, lines: Lines) -> list[Array]:
        x = terms(lines.x, lines.dtypes[0])
        return [sums.fenced(self.of_jax(x, lines.axes, x.dtype, keepdims=True, where=lines.mask))]

    def merge(self, lines: Lines, shard: shards.Shard) -> list[Array]:
        return [self.of_devices(lines.wide(self), shard.across(lines.axes))]

    def derivative(self, lines: Lines, x_dot: Array) -> tuple[list[Array], Array]:
        def plain(x: Array, mask: Array | None) -> list[Array]:
            return self.portable_results(lines._replace(x=x, mask=mask))

        [result] = lines.results(self, *lines.dtypes)
        # JAX cannot follow the shardings through the slices that prod's derivative takes.
        untyped = placement.untyped(plain, [compat.typeof(lines.x)], [compat.typeof(result)])
        return [result], jax.jvp(lambda x: untyped(x, lines.mask), (lines.x,), (x_dot,))[1][0]


SUM = Accumulation(
    "sum", is_linear=True, of_jax=jnp.sum, of_two=jnp.add, of_devices=lax.psum, of_bools=ANY
)
PROD = Accumulation(
    "prod",
    of_jax=jnp.prod,
    of_two=jnp.multiply,
    of_devices=lambda part, names: jnp.prod(lax.all_gather(part, names), 0, part.dtype),
    of_bools=ALL,
    costs_like="any",
)
