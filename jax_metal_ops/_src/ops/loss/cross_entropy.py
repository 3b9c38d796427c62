"""The loss over a vocabulary: one pass for each row's statistics, and one for the gradient."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_metal_ops._src.core import arguments, compat, placement, transfers
from jax_metal_ops._src.core.arguments import Axes, Axis
from jax_metal_ops._src.core.implementations import Choice, check_implementation
from jax_metal_ops._src.core.numerics import keep, nan_unless
from jax_metal_ops._src.core.rounding import less_peak, widened
from jax_metal_ops._src.ops.loss import labels as labelling
from jax_metal_ops._src.ops.loss.labels import IGNORED, INVALID
from jax_metal_ops._src.ops.loss.tangent import live_classes, tangent_p
from jax_metal_ops._src.ops.reduce.family import Lines
from jax_metal_ops._src.ops.reduce.normalizers import STATISTICS, STATISTICS_WITH_GAP, shift_for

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


def _mask(x: Array, where: Array, axes: Axes) -> Array | None:
    """At the rank of `x`. As in optax, one of a lower rank is for whole rows."""
    shape = where.shape
    if where.ndim <= x.ndim - len(axes):
        where = jnp.expand_dims(lax.broadcast_to_rank(where, x.ndim - len(axes)), axes)
    if where.ndim != x.ndim or not arguments.broadcasts_to(where.shape, x.shape):
        raise ValueError(
            f"{_NAME}: where of shape {shape} suits neither the logits, {x.shape}, nor their rows"
        )
    return arguments.with_mask(_NAME, x, where)[1]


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
    rows = tuple(size for i, size in enumerate(x.shape) if i not in axes)
    if not arguments.broadcasts_to(labels.shape, rows):
        raise ValueError(
            f"{_NAME}: labels of shape {labels.shape} do not suit logits of shape "
            f"{x.shape}, which need {rows}"
        )
    classes = math.prod(x.shape[i] for i in axes)
    if classes == 0:
        raise ValueError(f"{_NAME}: logits of shape {x.shape} have no classes")
    labels = labelling.classified(_NAME, labels, classes, ignore_index)
    mask = None if where is None else _mask(x, jnp.asarray(where), axes)
    is_live = None
    if mask is not None:
        [x] = placement.sharded_alike([x], [mask])
        is_live = jnp.broadcast_to(jnp.any(mask, axes), rows)
        mask = None if all(mask.shape[i] == 1 for i in axes) else mask
    if len(axes) != 1:
        flatten = functools.partial(_with_classes_last, order=axis or axes, sizes=x.shape)
        x, mask = jax.tree.map(flatten, (x, mask))
        axes = (len(rows),)
    return of_classified(x, mask, labels, smoothing, axes[0], implementation, is_live)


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
    # Outside the custom function, the lowering can see what made the logits. The statistics only
    # save work: no derivative goes through them.
    lines = Lines(lax.stop_gradient(x), mask, (axis,), implementation)
    statistics = lines.reduce(
        STATISTICS if smoothing is None else STATISTICS_WITH_GAP, amount.dtype
    )
    known = statistics, shift_for(lines, statistics)
    return _loss(axis, implementation, x, amount, labels, picks, *known, *masks)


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _loss(axis: int, _: Choice, *operands: Array) -> Array:
    x, smoothing, labels, picks, statistics, *_rest = operands
    peak, total = statistics[..., 0], statistics[..., 1]
    # Measured from the peak, large logits lose no digits.
    gap = 0 - less_peak(_picked(x, picks, axis), peak)
    if _smooths(statistics):
        gap = keep(smoothing != 1, (1 - smoothing) * gap)
        gap += keep(smoothing != 0, smoothing * statistics[..., 2])
    return _labelled(gap + keep(peak != np.inf, jnp.log(total)), labels)


def _loss_jvp(axis: int, implementation: Choice, primals: Any, tangents: Any) -> tuple[Any, Any]:
    x, smoothing, labels, picks, statistics, peak, *masks = primals
    (x_dot, smoothing_dot, *_), terms = tangents, []
    if not isinstance(x_dot, SymbolicZero):
        operands = x_dot, x, smoothing, labels, peak, statistics[..., 1], *masks
        terms.append(tangent_p.bind(*operands, axis=axis, implementation=implementation))
    if _smooths(statistics) and not isinstance(smoothing_dot, SymbolicZero):
        # Measured from the peak, and halved so that no gap overflows.
        mask = masks[0] if masks else None
        gaps = keep(mask, less_peak(widened(x) / 2, jnp.expand_dims(peak / 2, axis)))
        shares = gaps / live_classes(x, mask, axis, peak.dtype)
        own = less_peak(widened(_picked(x, picks, axis)) / 2, peak / 2)
        slope = 2 * (own - jnp.sum(shares, axis))
        terms.append(_labelled(slope, labels) * smoothing_dot)
    zeros, _ = compat.varying_alike(jnp.zeros_like(peak), peak)
    return _loss(axis, implementation, *primals), sum(terms[1:], terms[0]) if terms else zeros


_loss.defjvp(_loss_jvp, symbolic_zeros=compat.TYPES_HOLD_VARYING_AXES)
