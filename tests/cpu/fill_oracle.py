"""Checks a fill against docs/ffi.md, to the last bit wherever that page says how to round."""

from fractions import Fraction

import ml_dtypes
import numpy as np
from scipy.special import erfcinv, erfinv

from jax_metal_ops._src.cases import oracles
from jax_metal_ops._src.dtypes import is_float
from tests.cpu import oracle
from tests.cpu.driver import Call, Reply
from tests.cpu.settings import arithmetic, number, unpack, words


@np.errstate(all="ignore")
def check(call: Call, reply: Reply) -> None:
    assert reply.strategy == "fill"
    dtype, actual = call.output, reply.values.reshape(call.x.shape)
    i, *fields = unpack(call)
    if call.op == "cross_entropy_gradient":
        oracle.check_close(call, actual, *_gradient(call.x, i, *fields))
    elif call.op in _RANGES and is_float(dtype):
        options = {"fused": call.fused} if call.op == "uniform" else {}
        bounds = _RANGES[call.op](dtype, i, *fields, **options)
        actual = actual.astype(np.float64)
        wrong = ~((np.minimum(*bounds) <= actual) & (actual <= np.maximum(*bounds)))
        assert not wrong.any(), f"{call}: {actual[wrong]} for {bounds[0][wrong]} at {i[wrong]}"
    else:
        unsigned = f"u{dtype.itemsize}"
        expected = _BITS[call.op](call.x.view(unsigned), i, *fields).astype(unsigned)
        expected = np.broadcast_to(expected, actual.shape)
        np.testing.assert_array_equal(actual.view(unsigned), expected, str(call))


def _rounded(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds to `dtype` in one step. A plain cast to bfloat16 would round to float32 first."""
    if dtype == ml_dtypes.bfloat16:
        fraction, exponent = np.frexp(x)
        x = np.ldexp(np.rint(np.ldexp(fraction, 8)), exponent - 8)
    return x.astype(dtype).astype(np.float64)


def _remainder(n: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    return np.where(divisor == 0, n, n % np.maximum(divisor, 1))


def _randint(x, i, high_key, low_key, *fields):
    width = max(8 * x.itemsize, 32)
    least, span, multiplier, mask = (field.astype(f"u{width // 8}") for field in fields)
    high, low = (
        _remainder(oracles.bits(words(key), i, width) & mask, span) for key in (high_key, low_key)
    )
    return least + _remainder(high * multiplier + low, span)


_BITS = {
    "full": lambda x, i, bits: bits,
    "sequence": lambda x, i, start, step, last: start + _remainder(i, last + 1) * step,
    "sparsify": lambda x, i: oracles.sparsify(i, x),
    "randint": _randint,
}


def _sequence(dtype, i, start, step, last):
    start, step = (
        field.view("f8") if dtype.itemsize == 8 else words(field).view("f4").sum(0, "f8")
        for field in (start, step)
    )
    distance = _remainder(i, last + 1).astype(np.float64) * step
    value = start + distance
    error = 2.0**-52 * (abs(distance) + abs(value))
    kept = (abs(value) >= 2.0**-44 * abs(start)) | (dtype.itemsize == 8)
    return [_rounded(value + e, dtype) * kept for e in (-error, error)]


def _trig(dtype, i, sine, absolute):
    # A float64 cannot hold every index past 2^53, so a larger angle is split into two terms.
    rest = np.where(i >> 53 > 0, i & 0xFFFF, 0)
    turn = np.exp(1j * (i - rest).astype(np.float64)) * np.exp(1j * rest.astype(np.float64))
    value = np.where(sine, turn.imag, turn.real)
    value = np.where(absolute, abs(value), value)
    error = abs(value) * (2.0**-51 if dtype.itemsize == 8 else 2.0**-26) + (i >> 53 > 0) * 2.0**-50
    return [_rounded(value + e, dtype) for e in (-error, error)]


@np.vectorize
def _fused(a: float, b: float, c: float) -> float:
    return float(Fraction(a) * Fraction(b) + Fraction(c))


def _uniform(dtype, i, key, shift, scale, whole, fused):
    u = oracles.unit(words(key), i, dtype)
    shift, scale = number(shift, dtype), number(scale, dtype)
    if fused and dtype.itemsize == 8:
        value = _fused(u, scale, shift)
    else:
        value = _rounded((u * scale if fused else _rounded(u * scale, dtype)) + shift, dtype)
    value = np.maximum(value, shift)
    return [np.where(whole, np.rint(value), value)] * 2


def _normal(dtype, i, key, shift, scale, whole, accurate):
    u = 2 * oracles.unit(words(key), i, dtype) - 1 + float(ml_dtypes.finfo(dtype).epsneg)
    # XLA computes erfinv(u) / u from the rounded square of u.
    square = _rounded(u * u, arithmetic(dtype))
    root = np.sqrt(square)
    inverse = u / root * np.where(root < 0.5, erfinv(root), erfcinv((1 - square) / (1 + root)))
    inverse = np.where(accurate, erfinv(u), inverse)

    def finished(inverse):
        z = _rounded(_rounded(inverse, dtype) * _rounded(np.sqrt(2), dtype), dtype)
        value = _rounded(z * number(scale, dtype) + number(shift, dtype), dtype)
        return np.where(whole, np.rint(value), value)

    # This allows for the error of the polynomials that approximate erfinv.
    error = 32 * 2.0**-52 if dtype.itemsize == 8 else 4 * 2.0**-23
    return [finished(inverse * (1 + e)) for e in (-error, error)]


# Each of these functions returns two values, and the result must lie between them.
_RANGES = {"sequence": _sequence, "trig": _trig, "uniform": _uniform, "normal": _normal}


def _gradient(x, i, label, *fields):
    row_max, scale, miss, hit = (number(field, x.dtype) for field in fields)
    shifted, target = x.astype(np.float64) - row_max, np.where(i == label, hit, miss)
    term = np.exp(shifted) * scale
    magnitude = np.nan_to_num(abs(term) * (1 + abs(shifted))) + abs(target)
    return np.where(scale == 0, 0, term - target), np.where(scale == 0, 0, magnitude)
