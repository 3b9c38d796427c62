"""The loss's tangent, as a linear primitive whose transpose is the gradient kernel.

Left to itself, JAX would keep the probabilities for the backward pass. This keeps only the logits
and a few numbers for each row.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src import compat
from jax_metal_ops._src.backends import Choice
from jax_metal_ops._src.core import placement, sums, transfers
from jax_metal_ops._src.core.derivatives import (
    differentiate_as_written,
    differentiated_as,
    primitive_for,
)
from jax_metal_ops._src.core.numerics import keep, nan_unless
from jax_metal_ops._src.core.rounding import less_peak
from jax_metal_ops._src.ops.loss.gradient import GRADIENT, from_terms
from jax_metal_ops._src.ops.loss.labels import IGNORED, INVALID


class Rows(NamedTuple):
    """What the forward pass leaves. All but `x` and the mask have one entry for each row."""

    x: Array
    smoothing: Array
    labels: Array
    peak: Array
    total: Array  # of the exponentials
    mask: Array | None = None

    def kept(self, axis: int) -> "Rows":
        x, *per_row, mask = self
        return Rows._make((x, *(jnp.expand_dims(v, axis) for v in per_row), mask))


def live_classes(x: Array, mask: Array | None, axis: int, dtype: np.dtype) -> Any:
    """For each row, with the axis kept. One that has none counts one."""
    if mask is None:
        return x.shape[axis]
    return jnp.maximum(jnp.sum(mask, axis, dtype, keepdims=True), 1)


def _is_label(x: Array, labels: Array, axis: int) -> Array:
    classes = jnp.expand_dims(
        lax.iota(labels.dtype, x.shape[axis]), [i for i in range(x.ndim) if i != axis]
    )
    return classes == labels


def _slopes(rows: Rows, axis: int) -> Array:
    """The probabilities less the targets. It has the right derivatives with any constant peak."""
    x, smoothing, labels, peak, _, mask = rows.kept(axis)
    counted = labels != IGNORED
    terms = keep(mask, jnp.exp(keep(counted, keep(mask, less_peak(x, peak)))))
    spread = keep(mask, sums.spread(smoothing / live_classes(x, mask, axis, peak.dtype), x))
    targets = spread + keep(_is_label(x, labels, axis), sums.spread(1 - smoothing, x))
    total = sums.total(terms, axis, keepdims=True)
    slopes = terms / sums.spread(total if mask is None else keep(total != 0, total, 1), x) - targets
    return keep(counted, nan_unless(labels != INVALID, slopes))


def _plain_tangent(x_dot: Array, *operands: Array, axis: int, **_: Any) -> Array:
    rows = Rows(*operands)
    labels = jnp.expand_dims(rows.labels, axis)
    x_dot = keep(labels != IGNORED, x_dot.astype(rows.peak.dtype))
    if rows.mask is not None:
        x_dot = keep(rows.mask | _is_label(rows.x, labels, axis), x_dot)
    return sums.total(_slopes(rows, axis) * x_dot, axis)


def _plain_gradient(weight: Array, *operands: Array, axis: int) -> Array:
    rows = Rows(*operands)
    weights = sums.spread(jnp.expand_dims(weight, axis), rows.x)
    return (_slopes(rows, axis) * weights).astype(rows.x.dtype)


@functools.partial(jax.jit, static_argnames=("axis", "implementation"), inline=compat.INLINE_EARLY)
def _kernel_gradient(weight: Array, *operands: Array, axis: int, implementation: Choice) -> Array:
    x, smoothing, labels, peak, total, mask = Rows(*operands).kept(axis)
    weight = jnp.expand_dims(weight, axis)
    counts = (labels != IGNORED) & (weight != 0)
    scale = nan_unless(~counts | (labels != INVALID), keep(counts, weight / keep(counts, total, 1)))
    miss = keep(mask, weight * (smoothing / live_classes(x, mask, axis, peak.dtype)))
    terms = [peak, scale, miss, miss + weight * (1 - smoothing)]
    if axis != x.ndim - 1 or mask is not None:
        # The kernel takes its settings a row at a time.
        is_label = _is_label(x, labels, axis)
        is_label = is_label if mask is None else placement.sharded_as(is_label, compat.typeof(x))
        return from_terms(keep(mask, x, -np.inf), is_label, *terms)
    settings: list[Any] = [0, labels, *terms]
    return GRADIENT.run(x.shape, x.dtype, settings, implementation, x=x, counted_from=axis)


@transfers.of_numbers_allowed
def _transpose(
    cotangent: Any, _: Any, *operands: Array, axis: int, implementation: Choice
) -> list[Any]:
    gradient = differentiated_as(
        functools.partial(_plain_gradient, axis=axis),
        functools.partial(_kernel_gradient, axis=axis, implementation=implementation),
    )
    return [gradient(ad.instantiate_zeros(cotangent), *operands), *(None for _ in operands)]


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, axis: int, **params: Any
) -> tuple[Array, int]:
    return tangent_p.bind(*placement.all_mapped(operands, dims), axis=axis + 1, **params), 0


def _abstract_eval(_: Any, *operands: Any, **__: Any) -> Any:
    return Rows(*operands).peak


# It takes the tangent of `x`, and then the fields of `Rows`.
tangent_p = primitive_for(
    "jax_metal_ops_cross_entropy_tangent", _plain_tangent, _abstract_eval, _batch, _transpose
)
differentiate_as_written(tangent_p, _plain_tangent)
