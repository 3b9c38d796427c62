"""The functions of floats that have no step of their own, written in terms of those that do.

Every device then shares one version of each. Their polynomials are fitted here, for f32 or f64.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from .builder import Number, Scalar, whole_power

_MOST_MULTIPLIED = 16  # A constant power up to this one is computed by products.


def _is_wide(x: Scalar) -> bool:
    return x.builder.float_bits == 64


def polynomial(x: Scalar, coefficients: Sequence[Number]) -> Scalar:
    """The coefficients start with the constant term."""
    total = x.builder.real(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.step("fma", x, coefficient)
    return total


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> Polynomial:
    def interpolated(values: Callable[[np.ndarray], np.ndarray]) -> Polynomial:
        series = Chebyshev.interpolate(values, degree, (low, high))
        return series.convert(domain=(low, high), kind=Polynomial, window=(-1, 1))

    exact = np.vectorize(function)
    rough = interpolated(exact)  # Its own rounding leaves it tens of ulps off in f64.
    return rough + interpolated(lambda x: exact(x) - rough(x))


def _fitted(
    x: Scalar, function: Callable[[float], float], low: float, high: float, degrees: tuple[int, int]
) -> Scalar:
    """Approximates a smooth function between two bounds. The degrees are for f32 and f64."""
    fit = _fit(function, low, high, degrees[_is_wide(x)])
    offset, scale = map(float, fit.mapparms())
    return polynomial(x * scale + offset, [*map(float, fit.coef.real)])


def with_sign_of(size: Scalar, x: Scalar) -> Scalar:
    return x.step("sign_bit").choose(-size, size)


def round_half_away(x: Scalar) -> Scalar:
    whole = abs(x).step("floor")
    return with_sign_of((abs(x) - whole < 0.5).choose(whole, whole + 1), x)


def expm1(x: Scalar) -> Scalar:
    terms = [1 / math.factorial(n) for n in range(1, 16 if _is_wide(x) else 9)]
    return (abs(x) < 0.5).choose(x * polynomial(x, terms), x.step("exp") - 1)


def log1p(x: Scalar) -> Scalar:
    """The second term makes up for the rounding of 1 + x. A sum would lose the sign of -0."""
    rounded = x.step("add", 1)
    lost = x.step("subtract", rounded - 1) / rounded
    return x.step("equal", 0).choose(x, rounded.step("log") + (abs(x) < 1).choose(lost, 0))


def tanh(x: Scalar) -> Scalar:
    """The step is fast only in 32-bit programs. In others, the Taylor series takes over near 0,
    where the quotient would lose digits."""
    if x.builder.int_bits == 32:
        return x.step("tanh")
    series = [1.0]
    for n in range(1, 14 if _is_wide(x) else 6):  # It follows from tanh' = 1 - tanh^2.
        series.append(-sum(a * b for a, b in zip(series, series[::-1], strict=True)) / (2 * n + 1))
    far = 1 - 2 / ((x * 2).step("exp") + 1)
    return (abs(x) < 0.4).choose(x * polynomial(x * x, series), far)


def _half_exponentials(x: Scalar) -> tuple[Scalar, Scalar]:
    """Gives half of exp(|x|), which is finite for longer than the whole is, and of exp(-|x|)."""
    root = (abs(x) * 0.5).step("exp")
    rising = (root * 0.5) * root
    return rising, 0.25 / rising


def sinh(x: Scalar) -> Scalar:
    rising, falling = _half_exponentials(x)
    terms = [1 / math.factorial(n) for n in range(1, 19 if _is_wide(x) else 11, 2)]
    return (abs(x) < 1).choose(x * polynomial(x * x, terms), with_sign_of(rising - falling, x))


def cosh(x: Scalar) -> Scalar:
    rising, falling = _half_exponentials(x)
    return rising + falling


def _log1p_unless_huge(x: Scalar, ordinary: Scalar) -> Scalar:
    """For a huge x, `ordinary` may have overflowed, and asinh and acosh are both log(2 x)."""
    is_huge = x > 1e18
    return log1p(is_huge.choose(x, ordinary)) + is_huge.choose(math.log(2), 0)


def asinh(x: Scalar) -> Scalar:
    excess = x * x / ((x * x + 1).step("sqrt") + 1)
    return with_sign_of(_log1p_unless_huge(abs(x), abs(x) + excess), x)


def acosh(x: Scalar) -> Scalar:
    above = x.step("subtract", 1)
    return _log1p_unless_huge(x, above.step("sqrt") * (above + 2).step("sqrt") + above)


def atanh(x: Scalar) -> Scalar:
    return with_sign_of(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x)


def logistic(x: Scalar) -> Scalar:
    return 1 / ((-x).step("exp") + 1)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_erfc(t: float) -> float:
    """Gives erfc(x) exp(x^2) / t, where t is 1 / (x + 2). That is smooth for all x from 0 up."""
    x = 1 / t - 2
    if x < 1:
        return math.erfc(x) * math.exp(x * x) / t
    fraction = x  # This continued fraction loses no digits to the exponential.
    for n in range(400, 0, -1):
        fraction = x + n / 2 / fraction
    return 1 / (math.sqrt(math.pi) * fraction * t)


def _erfc_of_size(x: Scalar) -> Scalar:
    t = 1 / (abs(x) + 2)
    return (-(x * x)).step("exp") * (t * _fitted(t, _scaled_erfc, 0, 0.5, (10, 24)))


def erf(x: Scalar) -> Scalar:
    near = x * _fitted(x * x, _erf_over_x, 0, 1, (6, 11))
    return (abs(x) < 1).choose(near, with_sign_of(1 - _erfc_of_size(x), x))


def erfc(x: Scalar) -> Scalar:
    tail = _erfc_of_size(x)
    return (x < 0).choose(2 - tail, tail)


def _atan_over_x(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    small, large = abs(y).step("minimum", abs(x)), abs(y).step("maximum", abs(x))
    # The ratio of two zeros, or of two infinities, would be NaN.
    ratio = small.step("equal", large).choose((large > 0).choose(1, 0), small / large)
    angle = ratio * _fitted(ratio * ratio, _atan_over_x, 0, 1, (9, 20))
    angle = (abs(y) > abs(x)).choose(math.pi / 2 - angle, angle)
    return with_sign_of(x.step("sign_bit").choose(math.pi - angle, angle), y)


def other_leg(x: Scalar) -> Scalar:
    """Gives sqrt(1 - x^2). Neither factor is fused with a product in x, which could pass 1."""
    return ((1 - abs(x)) * (abs(x) + 1)).step("sqrt")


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
