"""The functions of floats that have no step of their own, written in terms of those that do.

Every device then shares one version of each. Their polynomials are fitted here, for f32 or f64.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from .builder import Scalar, whole_power

_MOST_MULTIPLIED = 16  # A constant power up to this one is computed by products.


def _is_wide(x: Scalar) -> bool:
    return x.builder.float_bits == 64


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """The coefficients start with the constant term."""
    total = x.builder.real(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.step("fma", x, coefficient)
    return total


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> Polynomial:
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return series.convert(domain=(low, high), kind=Polynomial, window=(-1, 1))


def _fitted(
    x: Scalar, function: Callable[[float], float], low: float, high: float, degrees: tuple[int, int]
) -> Scalar:
    """Approximates a smooth function between two bounds. The degrees are for f32 and f64."""
    fit = _fit(function, low, high, degrees[_is_wide(x)])
    offset, scale = map(float, fit.mapparms())
    return _polynomial(x * scale + offset, [*map(float, fit.coef.real)])


def with_sign_of(size: Scalar, x: Scalar) -> Scalar:
    return x.step("sign_bit").choose(-size, size)


def round_half_away(x: Scalar) -> Scalar:
    whole = abs(x).step("floor")
    return with_sign_of((abs(x) - whole < 0.5).choose(whole, whole + 1), x)


def expm1(x: Scalar) -> Scalar:
    terms = [1 / math.factorial(n) for n in range(1, 16 if _is_wide(x) else 9)]
    return (abs(x) < 0.5).choose(x * _polynomial(x, terms), x.step("exp") - 1)


def log1p(x: Scalar) -> Scalar:
    """The second term makes up for the rounding of 1 + x."""
    rounded = x.step("add", 1)
    lost = x.step("subtract", rounded - 1) / rounded
    return rounded.step("log") + (abs(x) < 1).choose(lost, 0)


def tanh(x: Scalar) -> Scalar:
    """Near 0 the quotient would lose digits, so the Taylor series takes over there."""
    series = [1.0]
    for n in range(1, 14 if _is_wide(x) else 6):  # It follows from tanh' = 1 - tanh^2.
        series.append(-sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * n + 1))
    far = 1 - 2 / ((x * 2).step("exp") + 1)
    return (abs(x) < 0.4).choose(x * _polynomial(x * x, series), far)


def logistic(x: Scalar) -> Scalar:
    return 1 / ((-x).step("exp") + 1)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_erfc(inverse: float) -> float:
    return math.erfc(1 / inverse) * math.exp(inverse**-2)


def erf(x: Scalar) -> Scalar:
    size = abs(x).step("minimum", 6)  # From here on, even an f64 result is 1.
    tail = (-(size * size)).step("exp") * _fitted(1 / size, _scaled_erfc, 1 / 6, 1, (7, 24))
    near = x * _fitted(x * x, _erf_over_x, 0, 1, (6, 11))
    return (size < 1).choose(near, with_sign_of(1 - tail, x))


def _atan_over_x(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    small, large = abs(y).step("minimum", abs(x)), abs(y).step("maximum", abs(x))
    # The ratio of two zeros, or of two infinities, would be NaN.
    ratio = small.step("equal", large).choose((large > 0).choose(1, 0), small / large)
    angle = ratio * _fitted(ratio * ratio, _atan_over_x, 0, 1, (9, 19))
    angle = (abs(y) > abs(x)).choose(math.pi / 2 - angle, angle)
    return with_sign_of(x.step("sign_bit").choose(math.pi - angle, angle), y)


def integer_power(x: Scalar, n: int) -> Scalar:
    if n == 0:
        return x.builder.real(1)
    product = whole_power(x, abs(n), Scalar.__mul__)
    return product if n > 0 else 1 / product


def power(x: Scalar, y: Scalar) -> Scalar:
    """Forces are full of constant powers such as -1.5, which need no `pow`."""
    if y.constant is None or not abs(y.constant) <= _MOST_MULTIPLIED or 2 * y.constant % 1:
        return x.step("pow", y)
    halves = int(2 * y.constant)
    if halves % 2 == 0:
        return integer_power(x, halves // 2)
    is_plain = x.is_never_negative
    # Unlike a square root, such a power treats -inf as inf, and -0 as 0.
    x = x if is_plain else x.step("equal", -math.inf).choose(math.inf, x)
    if halves < 0:
        result = integer_power(x.step("rsqrt"), -halves)
    else:
        result = x.step("sqrt") * integer_power(x, halves // 2)
    return result if is_plain else abs(result)
