"""Facts about dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def inexact(dtype: np.dtype) -> np.dtype:
    """Gives the dtype that JAX promotes to for a mean or a softmax."""
    if is_inexact(dtype):
        return dtype
    return jax.dtypes.canonicalize_dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def arithmetic(dtype: np.dtype) -> np.dtype:
    """Gives the dtype to compute in, which is never a float narrower than f32."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def unsigned(dtype: DTypeLike) -> np.dtype:
    return np.dtype(f"u{np.dtype(dtype).itemsize}")


def bits_of(x: Array) -> Array:
    return x.astype(np.uint8) if x.dtype == np.bool_ else x.view(unsigned(x.dtype))


def extreme(dtype: np.dtype, *, highest: bool) -> np.ndarray:
    """Gives one end of the dtype's range, which is the identity of min or max."""
    if dtype == np.bool_:
        return np.array(highest)
    if not is_inexact(dtype):
        return np.array(jnp.iinfo(dtype).max if highest else jnp.iinfo(dtype).min, dtype)
    infinity = np.array(np.inf if highest else -np.inf).astype(dtype)
    if np.isinf(infinity):
        return infinity
    return np.array(jnp.finfo(dtype).max if highest else jnp.finfo(dtype).min, dtype)
