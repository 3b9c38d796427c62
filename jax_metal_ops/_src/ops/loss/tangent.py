"""The loss's tangent, as a linear primitive whose transpose is the gradient kernel.

Left to itself, JAX would keep the probabilities for the backward pass. This primitive keeps only
the logits, and a few numbers for each row.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src import compat, dtypes, primitives, sharding
from jax_metal_ops._src.numerics import fenced_sum, masked, minus_max, nan_unless, spread
from jax_metal_ops._src.ops.fill import Fill, Output, fields
from jax_metal_ops._src.typing import Aval, Choice, Dims, Size, Tangent

from . import crossovers
from .labels import IGNORED, INVALID


class Rows(NamedTuple):
    """What the forward pass saves. All but `x` and the mask have one entry for each row."""

    x: Array
    smoothing: Array
    labels: Array
    row_max: Array
    total: Array  # The sum of the exponentials.
    mask: Array | None = None

    def kept(self, axis: int) -> "Rows":
        x, *per_row, mask = self
        return Rows._make((x, *(jnp.expand_dims(v, axis) for v in per_row), mask))


def live_classes(x: Array, mask: Array | None, axis: int, dtype: np.dtype) -> Array | Size:
    """Counts each row's live classes, and keeps the axis. A row that has none counts as 1."""
    if mask is None:
        return x.shape[axis]
    return jnp.maximum(jnp.sum(mask, axis, dtype, keepdims=True), 1)


def _is_label(x: Array, labels: Array, axis: int) -> Array:
    others = [i for i in range(x.ndim) if i != axis]
    return jnp.expand_dims(lax.iota(labels.dtype, x.shape[axis]), others) == labels


def _slopes(rows: Rows, axis: int) -> Array:
    """Gives the probabilities less the targets. Its derivatives are right for any constant max."""
    x, smoothing, labels, row_max, _, mask = rows.kept(axis)
    counted = labels != IGNORED
    terms = masked(mask, jnp.exp(masked(counted, masked(mask, minus_max(x, row_max)))))
    smoothed = masked(mask, spread(smoothing / live_classes(x, mask, axis, row_max.dtype), x))
    targets = smoothed + masked(_is_label(x, labels, axis), spread(1 - smoothing, x))
    total = fenced_sum(terms, axis, keepdims=True)
    slopes = terms / spread(total if mask is None else masked(total != 0, total, 1), x) - targets
    return masked(counted, nan_unless(labels != INVALID, slopes))


def _tangent_in_xla(x_dot: Array, *operands: Array, axis: int, **_: object) -> Array:
    rows = Rows(*operands)
    labels = jnp.expand_dims(rows.labels, axis)
    x_dot = masked(labels != IGNORED, x_dot.astype(rows.row_max.dtype))
    if rows.mask is not None:
        x_dot = masked(rows.mask | _is_label(rows.x, labels, axis), x_dot)
    return fenced_sum(_slopes(rows, axis) * x_dot, axis)


def _gradient_in_xla(weight: Array, *operands: Array, axis: int) -> Array:
    rows = Rows(*operands)
    weights = spread(jnp.expand_dims(weight, axis), rows.x)
    return (_slopes(rows, axis) * weights).astype(rows.x.dtype)


def _from_terms(
    x: Array, is_label: Array, row_max: Array, scale: Array, miss: Array, hit: Array
) -> Array:
    """Gives the scaled probabilities, less `hit` at each row's label and `miss` elsewhere."""
    value = jnp.exp(minus_max(x, row_max)) * scale - jnp.where(is_label, hit, miss)
    return masked(scale != 0, value).astype(x.dtype)


class CrossEntropyGradient(Fill):
    """The fill that writes the gradient of the loss with respect to the logits."""

    is_derivative = True

    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: Array | None) -> Array:
        assert x is not None
        is_label, wide = i == settings.number(), dtypes.arithmetic(dtype)
        return _from_terms(x, is_label, *(settings.number(wide) for _ in range(4)))


GRADIENT = CrossEntropyGradient("cross_entropy_gradient", crossovers.CROSS_ENTROPY)


@compat.inlined_jit(static_argnames=("axis", "implementation"))
def _kernel_gradient(weight: Array, *operands: Array, axis: int, implementation: Choice) -> Array:
    x, smoothing, labels, row_max, total, mask = Rows(*operands).kept(axis)
    weight = jnp.expand_dims(weight, axis)
    counts = (labels != IGNORED) & (weight != 0)
    is_valid = ~counts | (labels != INVALID)
    scale = nan_unless(is_valid, masked(counts, weight / masked(counts, total, 1)))
    miss = masked(mask, weight * (smoothing / live_classes(x, mask, axis, row_max.dtype)))
    terms = [row_max, scale, miss, miss + weight * (1 - smoothing)]
    if axis != x.ndim - 1 or mask is not None:
        # The kernel takes its settings a row at a time.
        is_label = _is_label(x, labels, axis)
        is_label = is_label if mask is None else sharding.sharded_as(is_label, compat.typeof(x))
        return _from_terms(masked(mask, x, -np.inf), is_label, *terms)
    return GRADIENT.run(Output(x.shape, x.dtype, implementation), [0, labels, *terms], x, axis)


def _transpose(
    cotangent: Tangent, _: object, *operands: Array, axis: int, implementation: Choice
) -> list[Array | None]:
    gradient = primitives.differentiated_as(
        functools.partial(_gradient_in_xla, axis=axis),
        functools.partial(_kernel_gradient, axis=axis, implementation=implementation),
    )
    return [gradient(ad.instantiate_zeros(cotangent), *operands), *(None for _ in operands)]


def _batch(
    operands: Sequence[Array], dims: Dims, *, axis: int, **params: object
) -> tuple[Array, int]:
    return tangent_p.bind(*sharding.all_mapped(operands, dims), axis=axis + 1, **params), 0


def _abstract_eval(*types: Aval, **_: object) -> Aval:
    return types[1 + Rows._fields.index("row_max")]


# The primitive takes the tangent of `x`, and then the fields of `Rows`.
tangent_p = primitives.define_primitive(
    "cross_entropy_tangent", _tangent_in_xla, _abstract_eval, _batch, _transpose
)
primitives.differentiate_as_written(tangent_p, _tangent_in_xla)
