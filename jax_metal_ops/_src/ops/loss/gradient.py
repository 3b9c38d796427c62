"""The fill that writes the gradient of the loss with respect to the logits."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.numerics import masked, minus_max
from jax_metal_ops._src.ops.fill import Fill, fields

from . import crossovers


def from_terms(
    x: Array, is_label: Array, row_max: Array, scale: Array, miss: Array, hit: Array
) -> Array:
    """Gives the scaled probabilities, less `hit` at each row's label and `miss` elsewhere."""
    value = jnp.exp(minus_max(x, row_max)) * scale - jnp.where(is_label, hit, miss)
    return masked(scale != 0, value).astype(x.dtype)


class CrossEntropyGradient(Fill):
    is_derivative = True

    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: Array | None) -> Array:
        assert x is not None
        is_label, wide = i == settings.number(), dtypes.arithmetic(dtype)
        return from_terms(x, is_label, *(settings.number(wide) for _ in range(4)))


GRADIENT = CrossEntropyGradient("cross_entropy_gradient", crossovers.CROSS_ENTROPY)
