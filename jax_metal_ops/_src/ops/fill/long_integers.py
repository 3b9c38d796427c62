"""Divides integers exactly, when they have no dtype in common. They may be traced or known.

Each becomes a list of 16-bit digits, held in int32, with the lowest first. The last digit holds the
sign.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat

from .fields import Words

Scalar = Any  # It is a Python number, a NumPy scalar or a tracer.

_BITS = 16
_MASK = 2**_BITS - 1
_QUOTIENT_DIGITS = 4


def _digits(value: Scalar, count: int) -> list[Scalar]:
    if not arguments.is_traced(value):
        value = int(value)
        own = [value >> _BITS * i & _MASK for i in range(count - 1)]
    else:
        value = value if value.dtype.itemsize >= 4 else value.astype(np.int32)
        shifts = range(0, 8 * value.dtype.itemsize, _BITS)
        own = [(value >> shift & _MASK).astype(np.int32) for shift in shifts]
    sign = jnp.where(value < 0, np.int32(-1), np.int32(0))
    return [*own, *[sign & _MASK] * (count - 1 - len(own)), sign]


def _carried(digits: list[Scalar]) -> list[Scalar]:
    """Gives the same number, with each digit but the last back in its range."""
    result, carry = [], 0
    for digit in digits[:-1]:
        result.append(digit + carry & _MASK)
        carry = digit + carry >> _BITS
    return [*result, digits[-1] + carry]


def steps_between(start: Scalar, stop: Scalar, step: Scalar) -> Words:
    """Computes `(stop - start) // step`, clamped to [0, 2^64)."""
    values = start, stop, step
    bits = max(
        8 * v.dtype.itemsize if arguments.is_traced(v) else int(v).bit_length() for v in values
    )
    count = bits // _BITS + 2
    start, stop, step = (_digits(value, count) for value in values)
    sign = step[-1] | 1
    padding = [0] * _QUOTIENT_DIGITS
    distance = [sign * (b - a) for a, b in zip(start, stop, strict=True)] + padding
    divisor = padding + [sign * digit for digit in step]

    # This is long division. The remainder moves up to meet a divisor that is scaled by 2^64.
    def next_bit(_: Array, state: list[Array]) -> list[Array]:
        low, high, *rest = state
        trial = _carried([2 * a - b for a, b in zip(rest, divisor, strict=True)])
        fits = trial[-1] >= 0
        doubled = _carried([2 * digit for digit in rest])
        rest = [jnp.where(fits, a, b) for a, b in zip(trial, doubled, strict=True)]
        return [low << 1 | fits.astype(np.uint32), high << 1 | low >> 31, *rest]

    state = [jnp.uint32(0), jnp.uint32(0), *map(jnp.int32, _carried(distance))]
    low, high, *_ = lax.fori_loop(0, 64, next_bit, compat.varying_alike(*state))
    return low, high
