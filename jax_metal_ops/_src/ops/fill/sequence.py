"""The op behind `sequence`. It rounds each value once, and loses no digit of a plain number."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src import arguments, compat, dtypes, primitives
from jax_metal_ops._src.numerics import difference_over
from jax_metal_ops._src.typing import Array, Choice, DTypeLike, Shape

from . import crossovers, fields, long_integers
from .family import Fill, Output, checked_output
from .fields import Reader, Words, number
from .long_integers import Scalar

_LIMB_BITS = 12  # This is half of an f32's digits, so the product of two limbs is exact.
_NEVER = 2**64 - 1  # With this as its last position, a sequence never begins again.
# A quotient counts as a whole number if it falls short by at most this many roundings. So 0.3 is
# three steps of 0.1.
_SLACK = 2


def _scalar(name: str, value: Scalar) -> Scalar:
    """Checks that a value is one real number."""
    if isinstance(value, int | float):
        return int(value) if isinstance(value, bool) else value
    value = arguments.array("sequence", value)
    if np.ndim(value) or dtypes.is_complex(jnp.result_type(value)):
        raise TypeError(f"sequence: {name} must be a real scalar; got {value!r}")
    return value if arguments.is_traced(value) else np.asarray(value)[()]


def _is_float(value: Scalar) -> bool:
    return not isinstance(value, int) and dtypes.is_float(jnp.result_type(value))


def _coarsest_eps(*values: Scalar) -> float:
    floats = (getattr(value, "dtype", np.float64) for value in values if _is_float(value))
    return max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0.0)


def _last_known(start: Scalar, step: Scalar, stop: Scalar) -> int:
    from fractions import Fraction  # It is slow to import, and seldom needed.

    if not (math.isfinite(start) and math.isfinite(step)) or math.isnan(stop):
        raise ValueError(f"sequence: cannot step from {start} to {stop} by {step}")
    if stop < start if step > 0 else stop > start:
        raise ValueError(f"sequence: steps of {step} from {start} lead away from stop={stop}")
    if math.isinf(stop):
        return _NEVER
    eps = _coarsest_eps(start, step, stop)
    start, step, stop = (
        Fraction(float(v) if _is_float(v) else int(v)) for v in (start, step, stop)
    )
    slack = _SLACK * Fraction(eps) * max(abs(start), abs(stop)) / abs(step)
    whole, fraction = divmod((stop - start) / step, 1)
    return min(whole + (1 - fraction <= min(slack, 0.25)), _NEVER)


def _fits_int(value: Scalar) -> bool:
    info = np.iinfo(jax.dtypes.canonicalize_dtype(int))
    if not arguments.is_traced(value):
        return info.min <= int(value) <= info.max
    return value.dtype.itemsize < info.dtype.itemsize or value.dtype == info.dtype


def _last_traced(*values: Scalar) -> fields.Field:
    if any(map(_is_float, values)):
        start, step, stop = (
            jnp.asarray(v if arguments.is_traced(v) else float(v), float) for v in values
        )
        start, step, stop = jax.lax.stop_gradient((start, step, stop))
        eps = _coarsest_eps(*values, stop)
        slack = _SLACK * eps * jnp.maximum(abs(start), abs(stop)) / abs(step)
        last = jnp.floor(difference_over(stop, start, step) + jnp.minimum(slack, 0.25))
        last = jnp.clip(last, 0, 2.0**62)
        high = jnp.floor(last / 2.0**32)
        return (last - high * 2.0**32).astype(np.uint32), high.astype(np.uint32)
    if not all(map(_fits_int, values)):
        return long_integers.steps_between(values[0], values[2], values[1])
    start, step, stop = (jnp.asarray(value).astype(int) for value in values)
    distance = dtypes.bits_of(jnp.where(step > 0, stop - start, start - stop))
    return jnp.where((stop > start) == (step > 0), distance // dtypes.bits_of(abs(step)), 0)


def _last(start: Scalar, step: Scalar, stop: Scalar) -> Words:
    """Finds the position of the last value that does not pass `stop`."""
    if stop is None:
        return fields.words(_NEVER)
    if not arguments.is_traced(step) and step == 0:
        raise ValueError("sequence: step must not be zero when stop is given")
    if any(map(arguments.is_traced, (start, step, stop))):
        return fields.words(_last_traced(start, step, stop))
    return fields.words(_last_known(start, step, stop))


@np.errstate(all="ignore")
def _f32_pair(value: Scalar) -> Words:
    """Splits a number into two f32 values, whose sum has twice the digits of one."""
    if not arguments.is_traced(value):
        head = np.float32(value)
        return head, np.float32(float(value) - float(head) if np.isfinite(head) else 0)
    head = value.astype(np.float32)
    near = jax.lax.stop_gradient(head)
    if value.dtype.itemsize == 8:
        rest = jax.lax.stop_gradient(value).astype(np.float64) - near.astype(np.float64)
    elif value.dtype.itemsize == 4 and not _is_float(value):
        rest = ((value >> 8 << 8).astype(np.float32) - near) + (value & 255).astype(np.float32)
    else:
        return head, np.float32(0)
    return head, jnp.where(jnp.isfinite(near), rest, 0).astype(np.float32)


def _term(name: str, value: Scalar, dtype: np.dtype) -> fields.Field:
    if dtypes.is_float(dtype):
        return jnp.asarray(value, dtype) if dtype == np.float64 else _f32_pair(value)
    traced = arguments.is_traced(value)
    if _is_float(value) and (traced or not float(value).is_integer()):
        raise TypeError(f"sequence: {name} must be an integer for dtype {dtype}; got {value}")
    return value.astype(int) if traced else fields.words(int(value))


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def _line_in_f32(start: list[Array], step: list[Array], j: Array, dtype: np.dtype) -> Array:
    """Computes `start + j * step` to twice the precision of f32, from exact partial products."""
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
    """Computes `start + j * step`, where `start` and `step` are each one f64 or two f32 values."""
    # If `start` is huge, `j * step` can overflow although the sum is finite. Scaling avoids that.
    unit = jnp.where(abs(start[0]) > 1e20, 4, 1).astype(start[0].dtype)
    start, step = ([part / unit for part in parts] for parts in (start, step))
    if dtype == np.float64:
        return (j.astype(dtype) * step[0] + start[0]) * unit
    return (_line_in_f32(start, step, j, dtype) * unit).astype(dtype)


class Progression(Fill):
    @arguments.allows_scalar_transfers
    def apply(
        self,
        shape: Shape,
        start: Scalar,
        step: Scalar,
        stop: Scalar,
        dtype: DTypeLike | None,
        implementation: Choice,
    ) -> Array:
        start, step = _scalar("start", start), _scalar("step", step)
        stop = None if stop is None else _scalar("stop", stop)
        if dtype is None:
            dtype = jnp.result_type(*(0 if isinstance(v, int) else v for v in (start, step)))
        output = checked_output(shape, dtype, implementation)
        if not (dtypes.is_float(output.dtype) or jnp.issubdtype(output.dtype, jnp.integer)):
            raise TypeError(f"sequence does not accept dtype {output.dtype}")
        terms = _term("start", start, output.dtype), _term("step", step, output.dtype)
        return self._apply(output, *terms, _last(start, step, stop))

    @compat.inlined_jit(static_argnums=(0, 1))
    def _apply(self, output: Output, *own: fields.Field) -> Array:
        dtype = output.dtype

        def kernel(*own: fields.Field) -> Array:
            return self.run(output, [0, *own])

        def plain(start: fields.Field, step: fields.Field, last: Words) -> Array:
            wide = dtypes.arithmetic(dtype)
            j = self.run(Output(output.shape, wide, "xla"), [0, 0, jnp.ones((), wide), last])
            return (jax.tree.leaves(start)[0] + j * jax.tree.leaves(step)[0]).astype(dtype)

        function = primitives.differentiated_as(plain, kernel) if dtypes.is_float(dtype) else kernel
        return function(*own)

    def element(self, settings: Reader, i: Array, dtype: np.dtype, x: Array | None) -> Array:
        start, step, period = settings.words(), settings.words(), settings.number() + 1
        j = jnp.where(period == 0, i, i % jnp.maximum(period, 1))
        if dtype == np.float64:
            return _float_line([number(start, dtype)], [number(step, dtype)], j, dtype)
        if dtypes.is_float(dtype):
            pairs = [[word.view(np.float32) for word in field] for field in (start, step)]
            return _float_line(pairs[0], pairs[1], j, dtype)
        work = dtype if dtype.itemsize == 8 else np.dtype(np.uint32)
        return (j.astype(work) * number(step, work) + number(start, work)).astype(dtype)


SEQUENCE = Progression("sequence", crossovers.TRIG)
