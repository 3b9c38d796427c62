"""Translates the two ways in which JAX's own functions use the bits of a float.

No step reads a float as an integer. But `signbit` only shifts the sign down, and the derivative of
`erf` only clears some low bits, and arithmetic can do both.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src import dtypes

from .builder import Scalar
from .small_arrays import Context, each

BITCAST = "bitcast_convert_type"
_LARGE = 2.0**60


class Bits(NamedTuple):
    """Floats of this dtype, which the formula holds as signed integers of the same size."""

    floats: np.ndarray
    dtype: np.dtype


def _nearest(x: Scalar, digits: int) -> Scalar:
    """Rounds to some binary digits, by Veltkamp's method. None of its steps may be fused."""
    spare = (24 if x.builder.float_bits == 32 else 53) - digits
    scaled = x.step("multiply", 2.0**spare + 1)
    return scaled.step("subtract", scaled.step("subtract", x))


def _truncated(x: Scalar, digits: int) -> Scalar:
    is_large = abs(x) > _LARGE  # Such a value is scaled down, or the rounding could overflow.
    scaled = is_large.choose(x * (1 / _LARGE), x)
    nearest = _nearest(scaled, digits)
    previous = _nearest(nearest * (1 - 1.25 * 2.0**-digits), digits)
    result = (abs(nearest) > abs(scaled)).choose(previous, nearest)
    is_ordinary = (abs(x) > 0).choose(abs(x) < math.inf, 0)
    return is_ordinary.choose(is_large.choose(result * _LARGE, result), x)


def takes(c: Context, name: str, first: object) -> bool:
    return isinstance(first, Bits) or (name == BITCAST and dtypes.is_float(c.operands[0].dtype))


def apply(
    c: Context, name: str, x: np.ndarray | Bits, others: Sequence[np.ndarray]
) -> np.ndarray | Bits | None:
    """Gives the result of a primitive that this module takes, or None if it needs the real bits."""
    if not isinstance(x, Bits):
        dtype = c.operands[0].dtype
        return Bits(x, dtype) if c.result.dtype == f"i{dtype.itemsize}" else None
    if name == BITCAST:
        return x.floats if c.result.dtype == x.dtype else None
    known = {scalar.constant for other in others for scalar in other.flat}
    if x.floats.shape != c.result.shape:
        return None
    if name == "shift_right_arithmetic" and known == {8 * x.dtype.itemsize - 1}:
        return each(lambda value: value.step("sign_bit"), x.floats)
    precision = jnp.finfo(x.dtype).nmant + 1
    for digits in range(2, precision - 1):
        if name == "and" and known == {-(2 ** (precision - digits))} and x.dtype.itemsize >= 4:
            return x._replace(floats=each(lambda v, n=digits: _truncated(v, n), x.floats))
    return None
