"""What softmax and its tangent maps share: their operands, and a softmax without its kernel."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.arguments import Axes
from jax_metal_ops._src.backends import Choice
from jax_metal_ops._src.core import late, shards, sums
from jax_metal_ops._src.core.numerics import keep, nan_unless
from jax_metal_ops._src.core.rounding import less_peak, widened
from jax_metal_ops._src.dtypes import arithmetic, is_float
from jax_metal_ops._src.ops.reduce import one_pass
from jax_metal_ops._src.ops.reduce.family import Lines
from jax_metal_ops._src.ops.reduce.normalizers import STATISTICS, statistics_across


class Modifiers(NamedTuple):
    """The optional operands, which follow the data."""

    mask: Any = None
    scale: Any = None
    # How many leading entries each row keeps. Causality is an operand rather than a flag because a
    # shard knows only its local row numbers.
    lengths: Any = None

    def live(self, shape: Sequence[int]) -> Array | None:
        """Which entries count, or None if all do."""
        if self.lengths is None:
            return self.mask
        columns = lax.broadcast_to_rank(lax.iota(jnp.int32, shape[-1]), len(shape))
        visible = columns < self.lengths
        return visible if self.mask is None else visible & self.mask

    def within(self, shard: shards.Shard) -> "Modifiers":
        """The lengths count from the start of the whole row, so they become part of the mask."""
        if self.lengths is None:
            return self
        own = self._replace(lengths=self.lengths - shard.number(-1) * shard.shape[-1])
        return Modifiers(own.live(shard.shape), self.scale)


def plain(
    x: Array, modifiers: Modifiers, axes: Axes, log: bool = False, for_derivative: bool = False
) -> Array:
    """In f32 at least. For a derivative, it keeps dead entries out of every step."""
    live, scale = modifiers.live(x.shape), modifiers.scale
    hidden = functools.partial(keep, live if for_derivative else None)
    z = hidden(widened(x))
    if scale is not None:
        # As in the kernels, only an exact power of two is applied before the peak is subtracted.
        mantissa = jnp.where(scale == 0, 1, 2 * abs(jnp.frexp(scale)[0]))
        z = z * (scale / mantissa).astype(z.dtype)
    z = keep(live, z, -np.inf)
    peak = jnp.max(lax.stop_gradient(z), axes, keepdims=True, initial=-np.inf)
    if for_derivative and late.may_take_one_pass(x.shape, axes):
        # If XLA saw the forward pass's peak here, it would fuse neither pass whole on a GPU.
        anew = -jnp.min(-lax.stop_gradient(z), axes, keepdims=True, initial=np.inf)
        peak = jnp.where(late.ask(late.on_cuda, z), anew, peak)
    z = hidden(less_peak(z, peak))
    if scale is not None:
        z = z * mantissa.astype(z.dtype)
    terms = hidden(jnp.exp(z))
    total = sums.total(terms, axes, keepdims=True)
    if log:
        return keep(live, z - sums.spread(jnp.log(total), z), -np.inf)
    return keep(live, terms / sums.spread(total, z))


def suits_two_passes(x: Any, modifiers: Modifiers, axes: Axes) -> bool:
    return is_float(x.dtype) and modifiers.scale is None and one_pass.suits_softmax(x.shape, axes)


def in_two_passes(x: Array, modifiers: Modifiers, axes: Axes, log: bool = False) -> Array:
    """As `plain`, which takes three."""
    live = modifiers.live(x.shape)
    z = keep(live, widened(x), -np.inf)
    peak, total = one_pass.statistics(z, axes)
    return _normalized(z, live, peak, nan_unless(jnp.isfinite(peak), total), log)


def _normalized(z: Array, live: Array | None, peak: Array, total: Array, log: bool) -> Array:
    z = less_peak(z, peak)
    return keep(live, z - jnp.log(total), -np.inf) if log else keep(live, jnp.exp(z) / total)


def merged(
    shard: shards.Shard,
    x: Array,
    own: Modifiers,
    axes: Axes,
    implementation: Choice,
    log: bool = False,
    **_: Any,
) -> Array:
    """A kernel finds each part's statistics, the devices merge them, and XLA has the rest."""
    z = x if own.scale is None else widened(x) * own.scale
    statistics = Lines(z, own.mask, axes, implementation).reduce(STATISTICS, arithmetic(x.dtype))
    whole = statistics_across(statistics, shard.across(axes))
    peak, total = (jnp.expand_dims(v, axes) for v in whole)
    return _normalized(z, own.mask, peak, total, log)
