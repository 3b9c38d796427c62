"""The fills in plain JAX. They need x64 for their indices, but use no f64 unless they give it."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import keys
from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.dtypes import arithmetic, is_float
from jax_metal_ops._src.core.rounding import less_peak
from jax_metal_ops._src.fields import Reader, number
from jax_metal_ops._src.sides import keep

SPARSITY_PERIOD = 40
_SPARSITY_PATTERN = 0x12483596AC
_TURNS_PER_RADIAN = 0x28BE60DB_9391054A_7F09D5F4  # 2^96 / (2 pi)
_LIMB_BITS = 12  # half of an f32's digits, so that the product of two limbs is exact


def index(settings: Reader, shape: tuple[Any, ...], axes: Axes) -> Array:
    # XLA could not split one long iota that is reshaped.
    counted = (1,) * axes[0] + shape[axes[0] :]
    positions = lax.broadcasted_iota(np.uint64, counted, axes[0])
    for axis in axes[1:]:
        size = jnp.asarray(shape[axis], np.uint64)
        positions = positions * size + lax.broadcasted_iota(np.uint64, counted, axis)
    return settings.number() + positions


def _full(settings: Reader, i: Array, dtype: np.dtype) -> Array:
    return settings.number(dtype)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def _line_in_f32(start: list[Array], step: list[Array], j: Array, dtype: np.dtype) -> Array:
    """start + j * step to twice the precision of f32, from exact partial products."""
    head = (step[0].view(np.uint32) >> _LIMB_BITS << _LIMB_BITS).view(np.float32)
    tail = jnp.where(jnp.isfinite(head), step[0] - head, 0)
    total, error = start
    for shift in range(0, 4 * _LIMB_BITS, _LIMB_BITS):
        limb = (j & np.uint64((2**_LIMB_BITS - 1) << shift)).astype(np.float32)
        for piece in (head, tail):
            total, lost = _two_sum(limb * piece, total)
            error = error + lost
        error = error + limb * step[1]
    value, rest = _two_sum(total, jnp.where(jnp.isfinite(total), error, 0))
    if dtype != np.float32:
        # An inexact value is made odd, so that it rounds to a narrower dtype as the true one would.
        bits = value.view(np.uint32)
        odd = (bits - ((rest < 0) != (value < 0)).astype(np.uint32)) | 1
        value = jnp.where(abs(rest) > abs(value) * 2.0**-44, odd.view(np.float32), value)
    return jnp.where(abs(value) < abs(start[0]) * 2.0**-44, 0, value)


def _float_line(start: list[Array], step: list[Array], j: Array, dtype: np.dtype) -> Array:
    """`start` and `step` are each one f64, or two f32."""
    # From a large start, the way to a finite term may be longer than the largest float.
    unit = jnp.where(abs(start[0]) > 1e20, 4, 1).astype(start[0].dtype)
    start, step = ([part / unit for part in parts] for parts in (start, step))
    if dtype == np.float64:
        return (j.astype(dtype) * step[0] + start[0]) * unit
    return (_line_in_f32(start, step, j, dtype) * unit).astype(dtype)


def _sequence(settings: Reader, i: Array, dtype: np.dtype) -> Array:
    start, step, period = settings.words(), settings.words(), settings.number() + 1
    j = jnp.where(period == 0, i, i % jnp.maximum(period, 1))
    if dtype == np.float64:
        return _float_line([number(start, dtype)], [number(step, dtype)], j, dtype)
    if is_float(dtype):
        pairs = [[word.view(np.float32) for word in field] for field in (start, step)]
        return _float_line(pairs[0], pairs[1], j, dtype)
    work = dtype if dtype.itemsize == 8 else np.dtype(np.uint32)
    return (j.astype(work) * number(step, work) + number(start, work)).astype(dtype)


def _trig(settings: Reader, i: Array, dtype: np.dtype) -> Array:
    sine, absolute = settings.number(), settings.number(np.bool_)
    if dtype == np.float64:
        value = jnp.where(sine != 0, jnp.sin(i.astype(dtype)), jnp.cos(i.astype(dtype)))
    else:
        # The fraction of a turn, in fixed point, where it is exact however large i is.
        high, low = map(np.uint64, divmod(_TURNS_PER_RADIAN, 2**32))
        phase = i * high + (i >> 32) * low + ((i & 0xFFFFFFFF) * low >> 32) - (sine << 62)
        quarter = (phase + 2**61) >> 62
        angle = (phase - (quarter << 62)).view(np.int64).astype(np.float32) * (math.tau / 2**64)
        value = jnp.where(quarter % 2 == 0, jnp.cos(angle), -jnp.sin(angle))
        value = jnp.where(quarter < 2, value, -value)
    return jnp.where(absolute, abs(value), value).astype(dtype)


def _sparsify(settings: Reader, i: Array, dtype: np.dtype, x: Array) -> Array:
    return keep(np.uint64(_SPARSITY_PATTERN) >> i % SPARSITY_PERIOD & 1 == 1, x)


def _float_draw(transform: Callable[[Array, Array, Array], Array]) -> Callable[..., Array]:
    def draw(settings: Reader, i: Array, dtype: np.dtype) -> Array:
        u = keys.unit(settings.words(), i, dtype)
        shift, scale = (settings.number(arithmetic(dtype)) for _ in range(2))
        value = transform(u, shift, scale).astype(dtype)
        return jnp.where(settings.number(np.bool_), jnp.rint(value), value)

    return draw


@_float_draw
def _uniform(u: Array, shift: Array, scale: Array) -> Array:
    shift, scale = shift.astype(u.dtype), scale.astype(u.dtype)
    return jnp.maximum(shift, u * scale + shift)


@_float_draw
def _normal(u: Array, shift: Array, scale: Array) -> Array:
    # The maximum changes nothing, but keeps XLA from merging the constants here and in `u`.
    centred = jnp.maximum(u * 2, 0) + np.nextafter(*np.array([-1, 0], u.dtype))
    z = np.array(np.sqrt(2), u.dtype) * lax.erf_inv(centred)
    return z.astype(scale.dtype) * scale + shift


def _randint(settings: Reader, i: Array, dtype: np.dtype) -> Array:
    width = 64 if dtype.itemsize == 8 else 32
    high, low = (keys.bits(settings.words(), i, width) for _ in range(2))
    least, span, multiplier, mask = (settings.number(high.dtype) for _ in range(4))

    def reduced(n: Array) -> Array:
        return jnp.where(span == 0, n, n % jnp.maximum(span, 1))

    return (least + reduced(reduced(high & mask) * multiplier + reduced(low & mask))).astype(dtype)


def cross_entropy_gradient(
    x: Array, is_label: Array, peak: Array, scale: Array, miss: Array, hit: Array
) -> Array:
    value = jnp.exp(less_peak(x, peak)) * scale - jnp.where(is_label, hit, miss)
    return keep(scale != 0, value).astype(x.dtype)


def _gradient(settings: Reader, i: Array, dtype: np.dtype, x: Array) -> Array:
    is_label = i == settings.number()
    return cross_entropy_gradient(
        x, is_label, *(settings.number(arithmetic(dtype)) for _ in range(4))
    )


_OPS: dict[str, Callable[..., Array]] = {
    "full": _full,
    "sequence": _sequence,
    "trig": _trig,
    "sparsify": _sparsify,
    "uniform": _uniform,
    "normal": _normal,
    "randint": _randint,
    "randint4": _randint,
    "cross_entropy_gradient": _gradient,
}


def fill(
    *operands: Any, op: str, axes: Axes, shape: tuple[Any, ...], dtype: np.dtype, **_: Any
) -> list[Array]:
    """The operands are the array that the op reads, if any, and the sides."""
    *data, sides = operands
    settings = Reader(sides.settings)
    values = _OPS[op](settings, index(settings, shape, axes), dtype, *data)
    return [jnp.broadcast_to(values, shape)]
