"""Makes XLA use an array's values as they would be stored.

XLA may compute an array again within each op that reads it, and skip its last rounding there. Those
values would not agree with what a kernel found from the stored ones.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def widened(x: Array) -> Array:
    """In f32 at least. A plain cast would cancel the one that narrowed `x`."""
    if x.dtype.itemsize >= 4:
        return x
    return lax.reduce_precision(x.astype(np.float32), 8, jnp.finfo(x.dtype).nmant)


def less_peak(x: Array, peak: Array) -> Array:
    """`x - peak`. The minimum keeps a product that made `x` from fusing into the subtraction."""
    return jnp.minimum(widened(x), peak) - peak
