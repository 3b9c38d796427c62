"""Two operations within a formula whose rounding no compiler may change."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jax_metal_ops._src import compat, numerics, primitives, sharding
from jax_metal_ops._src.typing import Dims


def below_max(x: Array, line_max: Array) -> Array:
    """Computes `x - line_max`, which is exactly 0 for the largest entry, and is never positive.

    `x` is rounded first, as it was when the max was found. Derivatives take the max for a constant.
    """
    return below_max_p.bind(*compat.varying_alike(x, line_max))


def _batch(arrays: Sequence[Array], dims: Dims) -> tuple[Array, int]:
    return below_max(*sharding.all_mapped(arrays, dims)), 0


# The bound matters only if two devices, or two of XLA's loops, have rounded a huge x differently.
below_max_p = primitives.define_primitive(
    "below_max",
    lambda x, line_max: jnp.minimum(numerics.minus_max(x, line_max), 0),
    lambda x, _: x.update(weak_type=False),
    _batch,
)
ad.defjvp(below_max_p, lambda tangent, *_: tangent, None)


def rounded_to(x: Array, dtype: np.dtype) -> Array:
    """Rounds an f32 to the values of a narrower dtype. Its tangent is not rounded."""
    return rounded_p.bind(x, dtype=dtype)


rounded_p = primitives.define_primitive(
    "rounded", lambda x, dtype: numerics.widened(x.astype(dtype)), primitives.first_operand
)
ad.defjvp(rounded_p, lambda tangent, _, dtype: tangent)
