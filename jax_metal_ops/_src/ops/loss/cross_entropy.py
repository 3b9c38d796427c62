"""The loss over a vocabulary: one pass for each row's statistics, and one for the gradient."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat
from jax_metal_ops._src.arguments import Axes, Axis
from jax_metal_ops._src.backends import Choice, check_implementation
from jax_metal_ops._src.core import placement, sums, transfers
from jax_metal_ops._src.core.derivatives import with_tangent
from jax_metal_ops._src.core.numerics import keep, nan_unless
from jax_metal_ops._src.core.rounding import less_peak, widened
from jax_metal_ops._src.ops.loss import labels as labelling
from jax_metal_ops._src.ops.loss.labels import IGNORED, INVALID
from jax_metal_ops._src.ops.loss.tangent import live_classes, tangent_p
from jax_metal_ops._src.ops.reduce.family import Lines
from jax_metal_ops._src.ops.reduce.normalizers import STATISTICS, STATISTICS_WITH_GAP, shift_for
from jax_metal_ops._src.ops.reduce.positions import ARGMAX

_NAME = "cross_entropy"


@transfers.of_numbers_allowed
def cross_entropy(
    logits: Any,
    labels: Any,
    axis: Axis,
    where: Any,
    ignore_index: Any,
    smoothing: Any,
    implementation: Choice,
) -> Array:
    check_implementation(implementation)
    return _cross_entropy(
        arguments.array(_NAME, logits),
        labelling.checked_labels(_NAME, labels),
        arguments.optional_array(f"{_NAME}'s where", where),
        labelling.checked_smoothing(_NAME, smoothing),
        arguments.static_axis(axis),
        labelling.checked_ignore_index(_NAME, ignore_index),
        implementation,
    )


def _with_mask(x: Array, where: Array | None, axes: Axes) -> tuple[Array, Array | None]:
    """Gives the mask the rank of `x`. As in optax, one of a lower rank is for whole rows."""
    if where is None:
        return x, None
    shape = where.shape
    if where.ndim <= x.ndim - len(axes):
        where = jnp.expand_dims(lax.broadcast_to_rank(where, x.ndim - len(axes)), axes)
    sizes = enumerate(zip(where.shape, x.shape, strict=False))
    fits = all(own in (1, size) or (size == 1 and i not in axes) for i, (own, size) in sizes)
    if where.ndim != x.ndim or not fits:
        raise ValueError(
            f"{_NAME}: where of shape {shape} suits neither the logits, {x.shape}, nor their rows"
        )
    return arguments.with_mask(_NAME, x, where)


def _with_classes_last(v: Array, order: Axes, sizes: tuple[Any, ...]) -> Array:
    """As in optax, a label counts through several axes in the order given."""
    rows = v.ndim - len(order)
    v = placement.split_only(jnp.moveaxis(v, order, range(rows, v.ndim)), range(rows + 1))
    v = jnp.broadcast_to(v, v.shape[:rows] + tuple(sizes[i] for i in order))
    return v.reshape(*v.shape[:rows], math.prod(v.shape[rows:]))


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=compat.INLINE_EARLY)
def _cross_entropy(x: Array, labels: Array, where: Any, smoothing: Any, *static: Any) -> Array:
    axis, ignore_index, implementation = static
    x, labels = arguments.logits(_NAME, x), jnp.asarray(labels)
    axes = arguments.resolve_axes(axis, x.ndim)
    x, mask = _with_mask(x, None if where is None else jnp.asarray(where), axes)
    rows = tuple(size for i, size in enumerate(x.shape) if i not in axes)
    losses = labelling.shape_of_losses(_NAME, labels, "logits", x.shape, rows)
    classes = math.prod(x.shape[i] for i in axes)
    if classes == 0:
        raise ValueError(f"{_NAME}: logits of shape {x.shape} have no classes")
    labels = labelling.classified(_NAME, labels, classes, ignore_index)
    is_live = None
    if mask is not None:
        [x] = placement.sharded_alike([x], [mask])
        is_live = jnp.broadcast_to(jnp.any(mask, axes), rows)
        mask = None if all(mask.shape[i] == 1 for i in axes) else mask
    if len(axes) != 1:
        flatten = functools.partial(_with_classes_last, order=axis or axes, sizes=x.shape)
        x, mask = jax.tree.map(flatten, (x, mask))
        axes = (len(rows),)
    loss = of_classified if losses == rows else _of_shared_rows
    return loss(x, mask, labels, smoothing, axes[0], implementation, is_live)


def _of_shared_rows(
    x: Array,
    mask: Array | None,
    labels: Array,
    smoothing: Any,
    axis: int,
    implementation: Choice,
    is_live: Array | None,
) -> Array:
    """`of_classified`, where several labels share a row of logits. Each row is reduced once, for
    the loss of its likeliest class. Another label's loss is larger by the gap between the two."""
    lines = Lines(lax.stop_gradient(x), mask, (axis,), implementation)
    likeliest = lines.reduce(ARGMAX, labels.dtype)
    least = of_classified(x, mask, likeliest, smoothing, axis, implementation, is_live)
    labels = keep(is_live, lax.broadcast_to_rank(labels, least.ndim), IGNORED)
    # Widened first, the gradients of many equal labels add up in f32.
    peak, own = (_picked(widened(x), each, axis) for each in (likeliest, labels))
    share = jnp.asarray(1 if smoothing is None else 1 - smoothing, least.dtype)
    gap = keep((labels >= 0) & (labels != likeliest), peak - own)
    return _labelled(least + keep(jnp.isfinite(gap) | (share != 0), share * gap), labels)


def of_classified(
    x: Array,
    mask: Array | None,
    labels: Array,
    smoothing: Any,
    axis: int,
    implementation: Choice,
    is_live: Array | None = None,
) -> Array:
    """The loss, from checked arguments. A row that is not live counts as ignored."""
    x, amount, picks = labelling.for_each_row(x, labels, smoothing, axis)
    # The gather goes by the labels as given: JAX cannot always shard it if vmap maps only them.
    is_live = None if is_live is None else placement.sharded_as(is_live, compat.typeof(picks))
    labels = keep(is_live, picks, IGNORED)
    masks = [] if mask is None else [placement.sharded_as(mask, compat.typeof(x))]
    x, amount, labels, picks, *masks = compat.varying_alike(x, amount, labels, picks, *masks)
    # The statistics only save work: no derivative goes through them.
    lines = Lines(lax.stop_gradient(x), mask, (axis,), implementation)
    statistics = lines.reduce(
        STATISTICS if smoothing is None else STATISTICS_WITH_GAP, amount.dtype
    )
    loss = _loss(axis, lines.x, lax.stop_gradient(amount), labels, picks, statistics)
    operands = x, amount, labels, picks, statistics, shift_for(lines, statistics), *masks
    return with_tangent(loss, functools.partial(_tangent, axis, implementation), *operands)


def _picked(x: Array, labels: Array, axis: int) -> Array:
    """Each row's logit at its label."""

    def pick(x: Array, labels: Array) -> list[Array]:
        index = jnp.expand_dims(jnp.maximum(labels, 0), axis)
        return [jnp.take_along_axis(x, index, axis, mode="promise_in_bounds").squeeze(axis)]

    [picked] = placement.untyped(pick, [compat.typeof(x)], [compat.typeof(labels)])(x, labels)
    return picked


def _labelled(loss: Array, labels: Array) -> Array:
    return keep(labels != IGNORED, nan_unless(labels != INVALID, loss))


def _smooths(statistics: Array) -> bool:
    return statistics.shape[-1] == STATISTICS_WITH_GAP.values[0]


def _loss(
    axis: int, x: Array, smoothing: Array, labels: Array, picks: Array, statistics: Array
) -> Array:
    peak, total = statistics[..., 0], statistics[..., 1]
    # Measured from the peak, large logits lose no digits.
    gap = 0 - less_peak(_picked(x, picks, axis), peak)
    if _smooths(statistics):
        gap = keep(smoothing != 1, (1 - smoothing) * gap)
        gap += keep(smoothing != 0, smoothing * statistics[..., 2])
    return _labelled(gap + keep(peak != np.inf, jnp.log(total)), labels)


def _tangent(axis: int, implementation: Choice, primals: Any, tangents: Any) -> Array:
    x, smoothing, labels, picks, statistics, peak, *masks = primals
    (x_dot, smoothing_dot, *_), terms = tangents, []
    if x_dot is not None:
        operands = x_dot, x, smoothing, labels, peak, statistics[..., 1], *masks
        terms.append(tangent_p.bind(*operands, axis=axis, implementation=implementation))
    if _smooths(statistics) and smoothing_dot is not None:
        # Measured from the peak, and halved so that no gap overflows.
        mask = masks[0] if masks else None
        gaps = keep(mask, less_peak(widened(x) / 2, jnp.expand_dims(peak / 2, axis)))
        shares = gaps / live_classes(x, mask, axis, peak.dtype)
        own = less_peak(widened(_picked(x, picks, axis)) / 2, peak / 2)
        slope = 2 * (own - sums.total(shares, axis))
        terms.append(_labelled(slope, labels) * smoothing_dot)
    zeros, _ = compat.varying_alike(jnp.zeros_like(peak), peak)
    return sums.broadcastable(sum(terms[1:], terms[0])) if terms else zeros
