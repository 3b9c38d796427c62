"""The ops behind `max` and `min`, and behind `any` and `all`, which are the same for booleans."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes, sharding
from jax_metal_ops._src.numerics import best, fenced_sum, masked, nan_unless, widened

from . import crossovers
from .family import Lines, Reduction, with_initial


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
        # Every entry ties with a NaN result, and gets a NaN gradient through the count.
        ties = ~(widened(x) > found if self.least else widened(x) < found)
        count = jnp.maximum(jnp.sum(ties.astype(wide), lines.axes), 1)
        total = fenced_sum(masked(ties, masked(lines.mask, x_dot)).astype(wide), lines.axes)
        return results, total / nan_unless(~jnp.isnan(results[0]), count)


def check_has_identity(name: str, initial: Array | None, is_masked: bool, is_empty: bool) -> None:
    """Raises JAX's errors for a max or a min that may have no entry, and has no `initial`."""
    operation = f"reduction operation {name}"
    if initial is None and is_masked:
        raise ValueError(
            f"{operation} does not have an identity, so to use a where mask one has to specify "
            "'initial'"
        )
    if initial is None and is_empty:
        raise ValueError(f"zero-size array to {operation} which has no identity")


class MaxOrMin(Extremum):
    counts_axes_as_given = True

    def public_function(self, lines: Lines, initial: Array | None) -> Array:
        check_has_identity(self.name, initial, lines.mask is not None, lines.is_empty())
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
