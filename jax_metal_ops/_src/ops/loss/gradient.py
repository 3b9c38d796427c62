"""The fill that writes the loss's gradient."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.core.rounding import less_peak
from jax_metal_ops._src.ops.fill import fields
from jax_metal_ops._src.ops.fill.family import Fill


def from_terms(
    x: Array, is_label: Array, peak: Array, scale: Array, miss: Array, hit: Array
) -> Array:
    value = jnp.exp(less_peak(x, peak)) * scale - jnp.where(is_label, hit, miss)
    return keep(scale != 0, value).astype(x.dtype)


def _element(settings: fields.Reader, i: Array, dtype: np.dtype, x: Array) -> Array:
    is_label, wide = i == settings.number(), dtypes.arithmetic(dtype)
    return from_terms(x, is_label, *(settings.number(wide) for _ in range(4)))


GRADIENT = Fill(
    "cross_entropy_gradient", element=_element, is_derivative=True, costs_like="cross_entropy"
)
