"""max and min, and any and all, which are those of truth values."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import compat
from jax_metal_ops._src.arguments import Axes
from jax_metal_ops._src.core import late, origins, shards, sums
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.core.partitioning import may_be_partitioned
from jax_metal_ops._src.core.rounding import widened
from jax_metal_ops._src.dtypes import arithmetic, extreme, is_float
from jax_metal_ops._src.ops.reduce.family import Lines, Reduction, with_initial


def _loses_nan(platform: str | None, ctx: Any, _: Any) -> bool:
    """Whether XLA's own max can: between devices, and on the CPU in some versions.
    A saved program may yet meet either."""
    if may_be_partitioned(ctx) or origins.is_saved(ctx):
        return True
    [x] = ctx.avals_in
    return platform == "cpu" and compat.LOSES_NAN.hold and x.size >= compat.LOSES_NAN_FROM


def best(x: Array, mask: Array | None, axes: Axes, least: bool = False) -> Array:
    """In plain JAX. Dimensions are kept."""
    identity = extreme(x.dtype, highest=least)
    x = keep(mask, x, identity)
    found = (jnp.min if least else jnp.max)(x, axes, keepdims=True, initial=identity)
    if not is_float(x.dtype):
        return found
    # Of all the ways to find a NaN, XLA is fastest at a sum of squares.
    squares = sums.total(jnp.square(x.astype(arithmetic(x.dtype))), axes, keepdims=True)
    return jnp.where(late.ask(_loses_nan, x) & jnp.isnan(squares), squares.astype(x.dtype), found)


def best_across(values: Array, names: shards.Names, least: bool = False) -> Array:
    exchange = lax.pmin if least else lax.pmax
    if not is_float(values.dtype):
        return exchange(values, names)
    # XLA's own max can lose NaN.
    return keep(~lax.pmax(jnp.isnan(values), names), exchange(values, names), np.nan)


class Extremum(Reduction):
    counts_axes_as_given, costs_like = True, "max"
    least: bool

    def compose(self, lines: Lines, initial: Array | None) -> Array:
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

    def plain(self, lines: Lines) -> list[Array]:
        return [best(lines.x, lines.mask, lines.axes, self.least)]

    def merge(self, lines: Lines, shard: shards.Shard) -> list[Array]:
        return [
            best_across(lines.reduce(self, lines.x.dtype), shard.across(lines.axes), self.least)
        ]

    def derivative(self, lines: Lines, x_dot: Array) -> tuple[list[Array], Array]:
        results = lines.results(self, *lines.dtypes)
        return results, self.shared_among_ties(lines, results[0], x_dot)

    def shared_among_ties(self, lines: Lines, result: Array, x_dot: Array) -> Array:
        wide = arithmetic(lines.x.dtype)
        x = keep(lines.mask, lines.x, extreme(lines.x.dtype, highest=self.least))
        found = jnp.expand_dims(widened(lax.stop_gradient(result)), lines.axes)
        ties = widened(x) == found
        # A NaN ties with nothing, and spreads over its line.
        weights = jnp.where(ties, 1, keep(jnp.isnan(found), found))
        total = sums.total(keep(lines.mask, x_dot).astype(wide) * weights, lines.axes)
        return total / jnp.maximum(jnp.sum(ties.astype(wide), lines.axes), 1)


class Truth(Reduction):
    counts_axes_as_given, costs_like = True, "any"
    least: bool

    def compose(self, lines: Lines) -> Array:
        return lines.reduce(self, np.bool_)

    def plain(self, lines: Lines) -> list[Array]:
        function = jnp.all if self.least else jnp.any
        return [function(lines.x, lines.axes, keepdims=True, where=lines.mask)]

    def merge(self, lines: Lines, shard: shards.Shard) -> list[Array]:
        return [best_across(lines.reduce(self, np.bool_), shard.across(lines.axes), self.least)]


MAX = Extremum("max", least=False)
MIN = Extremum("min", least=True)
ANY = Truth("any", least=False)
ALL = Truth("all", least=True)
