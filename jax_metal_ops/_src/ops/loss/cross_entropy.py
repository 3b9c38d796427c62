"""Computes `cross_entropy` in one pass over the logits, and its gradient in one more."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, numerics, primitives, sharding
from jax_metal_ops._src.numerics import fenced_sum, masked, minus_max, nan_unless, widened
from jax_metal_ops._src.ops.reduce import ARGMAX, STATISTICS, STATISTICS_WITH_GAP, Lines, shift_for
from jax_metal_ops._src.typing import ArrayLike, Axes, Axis, Choice, Shape

from .labels import IGNORED, INVALID, Targets, for_each_row
from .tangent import live_classes, tangent_p

_NAME = "cross_entropy"


@arguments.allows_scalar_transfers
def cross_entropy(
    logits: ArrayLike, targets: Targets, axis: Axis, where: ArrayLike | None, implementation: Choice
) -> Array:
    arguments.check_implementation(implementation)
    x, mask = arguments.array(_NAME, logits), arguments.optional_array(f"{_NAME}'s where", where)
    return _cross_entropy(x, mask, targets.checked(), arguments.static_axis(axis), implementation)


def _with_mask(x: Array, where: Array | None, axes: Axes) -> tuple[Array, Array | None]:
    """Gives the mask the rank of `x`. As in optax, a mask of a lower rank hides whole rows."""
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


def _with_classes_last(v: Array, order: Axes, sizes: Shape) -> Array:
    """Joins the axes of classes into one. As in optax, a label counts through them in `order`."""
    rows = v.ndim - len(order)
    v = sharding.split_only(jnp.moveaxis(v, order, range(rows, v.ndim)), range(rows + 1))
    v = jnp.broadcast_to(v, v.shape[:rows] + tuple(sizes[i] for i in order))
    return v.reshape(*v.shape[:rows], math.prod(v.shape[rows:]))


@compat.inlined_jit(static_argnums=(3, 4))
def _cross_entropy(
    x: Array, where: Array | None, targets: Targets, axis: Axes | None, implementation: Choice
) -> Array:
    x = arguments.logits(_NAME, x)
    axes = arguments.resolve_axes(axis, x.ndim)
    x, mask = _with_mask(x, None if where is None else jnp.asarray(where), axes)
    rows = tuple(size for i, size in enumerate(x.shape) if i not in axes)
    losses = targets.shape_of_losses("logits", x.shape, rows)
    classes = math.prod(x.shape[i] for i in axes)
    if classes == 0:
        raise ValueError(f"{_NAME}: logits of shape {x.shape} have no classes")
    labels = targets.classified(classes)
    is_live = None
    if mask is not None:
        [x] = sharding.sharded_elementwise([x], [mask])
        is_live = jnp.broadcast_to(jnp.any(mask, axes), rows)
        mask = None if all(mask.shape[i] == 1 for i in axes) else mask
    if len(axes) != 1:
        flatten = functools.partial(_with_classes_last, order=axis or axes, sizes=x.shape)
        x, mask = jax.tree.map(flatten, (x, mask))
        axes = (len(rows),)
    loss = of_classified if losses == rows else _of_shared_rows
    return loss(Lines(x, mask, axes, implementation), labels, targets.smoothing, is_live)


def _of_shared_rows(
    logits: Lines, labels: Array, smoothing: ArrayLike | None, is_live: Array | None
) -> Array:
    """Computes the same as `of_classified`, where several labels share a row of logits.

    Each row is reduced once, to find the loss of its likeliest class. The loss of another label is
    larger by the gap between the two logits.
    """
    x, [axis] = logits.x, logits.axes
    likeliest = logits.of(lax.stop_gradient(x)).reduce(ARGMAX, labels.dtype)
    least = of_classified(logits, likeliest, smoothing, is_live)
    labels = masked(is_live, lax.broadcast_to_rank(labels, least.ndim), IGNORED)
    # The logits are widened first, so that the gradients of many equal labels add up in f32.
    row_max, own = (_picked(widened(x), each, axis) for each in (likeliest, labels))
    share = jnp.asarray(1 if smoothing is None else 1 - smoothing, least.dtype)
    gap = masked((labels >= 0) & (labels != likeliest), row_max - own)
    return _labelled(least + masked(jnp.isfinite(gap) | (share != 0), share * gap), labels)


def of_classified(
    logits: Lines, labels: Array, smoothing: ArrayLike | None, is_live: Array | None = None
) -> Array:
    """Computes the loss from checked arguments. A row that is not live counts as ignored."""
    mask, [axis] = logits.mask, logits.axes
    x, amount, picks = for_each_row(logits.x, labels, smoothing, axis)
    # The gather goes by the labels as given: JAX cannot always shard it if vmap maps only them.
    is_live = None if is_live is None else sharding.sharded_as(is_live, compat.typeof(picks))
    labels = masked(is_live, picks, IGNORED)
    masks = [] if mask is None else [sharding.sharded_as(mask, compat.typeof(x))]
    x, amount, labels, picks, *masks = compat.varying_alike(x, amount, labels, picks, *masks)
    # The statistics only save work: no derivative goes through them.
    lines = logits.of(lax.stop_gradient(x))
    op = STATISTICS if smoothing is None else STATISTICS_WITH_GAP
    statistics = lines.reduce(op, amount.dtype)
    loss = _loss(axis, lines.x, lax.stop_gradient(amount), labels, picks, statistics)
    operands = x, amount, labels, picks, statistics, shift_for(lines, statistics), *masks
    rule = functools.partial(_tangent, axis, logits.implementation)
    return primitives.with_tangent(loss, rule, *operands)


def _picked(x: Array, labels: Array, axis: int) -> Array:
    """Picks each row's logit at its label."""

    def pick(x: Array, labels: Array) -> list[Array]:
        index = jnp.expand_dims(jnp.maximum(labels, 0), axis)
        return [jnp.take_along_axis(x, index, axis, mode="promise_in_bounds").squeeze(axis)]

    on_any_mesh = sharding.with_auto_sharding(pick, [compat.typeof(x)], [compat.typeof(labels)])
    return on_any_mesh(x, labels)[0]


def _labelled(loss: Array, labels: Array) -> Array:
    return masked(labels != IGNORED, nan_unless(labels != INVALID, loss))


def _smooths(statistics: Array) -> bool:
    return statistics.shape[-1] == STATISTICS_WITH_GAP.values[0]


def _loss(
    axis: int, x: Array, smoothing: Array, labels: Array, picks: Array, statistics: Array
) -> Array:
    row_max, total = statistics[..., 0], statistics[..., 1]
    # Large logits lose no digits, because they are measured from the max.
    gap = 0 - minus_max(_picked(x, picks, axis), row_max)
    if _smooths(statistics):
        gap = masked(smoothing != 1, (1 - smoothing) * gap)
        gap += masked(smoothing != 0, smoothing * statistics[..., 2])
    return _labelled(gap + masked(row_max != np.inf, jnp.log(total)), labels)


def _tangent(
    axis: int, implementation: Choice, primals: Sequence[Array], tangents: Sequence[Array | None]
) -> Array:
    x, smoothing, labels, picks, statistics, row_max, *masks = primals
    (x_dot, smoothing_dot, *_), terms = tangents, []
    if x_dot is not None:
        operands = x_dot, x, smoothing, labels, row_max, statistics[..., 1], *masks
        terms.append(tangent_p.bind(*operands, axis=axis, implementation=implementation))
    if _smooths(statistics) and smoothing_dot is not None:
        # The gaps are measured from the max, and halved so that none overflows.
        mask = masks[0] if masks else None
        gaps = masked(mask, minus_max(widened(x) / 2, jnp.expand_dims(row_max / 2, axis)))
        shares = gaps / live_classes(x, mask, axis, row_max.dtype)
        own = minus_max(widened(_picked(x, picks, axis)) / 2, row_max / 2)
        slope = 2 * (own - fenced_sum(shares, axis))
        terms.append(_labelled(slope, labels) * smoothing_dot)
    zeros, _ = compat.varying_alike(jnp.zeros_like(row_max), row_max)
    return numerics.broadcastable(sum(terms[1:], terms[0])) if terms else zeros
