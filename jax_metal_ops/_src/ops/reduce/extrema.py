"""The ops behind `max` and `min`, and behind `any` and `all`, which are the same for booleans."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import compat, dtypes, numerics, sharding
from jax_metal_ops._src.numerics import fenced_sum, masked, widened
from jax_metal_ops._src.typing import Axes, Context, Value

from . import crossovers
from .family import Lines, Reduction, with_initial


def _may_lose_nan(ctx: Context, _: Value) -> bool:
    """XLA's own max can lose a NaN between devices, and on the CPU in some versions of jax. An
    exported program may meet either case later."""
    if sharding.may_be_partitioned(ctx) or compat.is_exported(ctx):
        return True
    is_large = compat.operand_types(ctx)[0].size >= compat.LOSES_NAN_FROM
    return compat.platforms_of(ctx) == ("cpu",) and compat.LOSES_NAN.hold and is_large


def best(x: Array, mask: Array | None, axes: Axes, least: bool = False) -> Array:
    """Finds each line's max, or its min if `least`, in plain JAX. It keeps the reduced axes."""
    identity = dtypes.extreme(x.dtype, highest=least)
    x = masked(mask, x, identity)
    found = (jnp.min if least else jnp.max)(x, axes, keepdims=True, initial=identity)
    if not dtypes.is_float(x.dtype):
        return found
    # Of all the ways to find a NaN, XLA is fastest at a sum of squares.
    squares = fenced_sum(jnp.square(x.astype(dtypes.arithmetic(x.dtype))), axes, keepdims=True)
    has_nan = numerics.when_lowered(_may_lose_nan, x) & jnp.isnan(squares)
    return jnp.where(has_nan, squares.astype(x.dtype), found)


def best_across(values: Array, names: sharding.MeshAxes, least: bool = False) -> Array:
    """Merges the devices' maxima, or their minima if `least`."""
    exchange = lax.pmin if least else lax.pmax
    if not dtypes.is_float(values.dtype):
        return exchange(values, names)
    # XLA's collective can lose a NaN, so the devices exchange that separately.
    return masked(~lax.pmax(jnp.isnan(values), names), exchange(values, names), np.nan)


class Extremum(Reduction):
    """Holds the rules that all the ops which find a max or a min share."""

    least: bool  # It finds the min if so, and otherwise the max.

    def in_xla(self, lines: Lines) -> list[Array]:
        return [best(lines.x, lines.mask, lines.axes, self.least)]

    def merge(self, lines: Lines, shard: sharding.Shard) -> list[Array]:
        [part] = lines.results(self, *lines.dtypes)
        return [best_across(part, shard.mesh_axes(lines.axes), self.least)]

    def derivative(self, lines: Lines, x_dot: Array) -> tuple[list[Array], Array]:
        """Averages the tangents of the entries that equal the result, as JAX does."""
        results = lines.results(self, *lines.dtypes)
        wide = dtypes.arithmetic(lines.x.dtype)
        x = masked(lines.mask, lines.x, dtypes.extreme(lines.x.dtype, highest=self.least))
        found = jnp.expand_dims(widened(lax.stop_gradient(results[0])), lines.axes)
        ties = widened(x) == found
        # A NaN result ties with no entry, and gives its whole line a NaN gradient.
        weights = jnp.where(ties, 1, masked(jnp.isnan(found), found))
        total = fenced_sum(masked(lines.mask, x_dot).astype(wide) * weights, lines.axes)
        return results, total / jnp.maximum(jnp.sum(ties.astype(wide), lines.axes), 1)


class MaxOrMin(Extremum):
    counts_axes_as_given = True

    def public_function(self, lines: Lines, initial: Array | None) -> Array:
        operation = f"reduction operation {self.name}"
        if initial is None and lines.mask is not None:
            raise ValueError(
                f"{operation} does not have an identity, so to use a where mask one has to "
                "specify 'initial'"
            )
        if initial is None and lines.is_empty():
            raise ValueError(f"zero-size array to {operation} which has no identity")
        result = lines.reduce(self, lines.x.dtype)
        return with_initial(result, initial, lax.min if self.least else lax.max)


class AnyOrAll(Extremum):
    counts_axes_as_given = True

    def public_function(self, lines: Lines) -> Array:
        return lines.reduce(self, np.bool_)

    def in_xla(self, lines: Lines) -> list[Array]:
        function = jnp.all if self.least else jnp.any
        return [function(lines.x, lines.axes, keepdims=True, where=lines.mask)]


MAX = MaxOrMin("max", crossovers.MAX, least=False)
MIN = MaxOrMin("min", crossovers.MAX, least=True)
ANY = AnyOrAll("any", crossovers.NO_GAIN, least=False)
ALL = AnyOrAll("all", crossovers.NO_GAIN, least=True)
