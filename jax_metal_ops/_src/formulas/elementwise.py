"""Translates JAX's elementwise primitives to steps, for one element.

A program has one type of float, and one of int. A narrower integer is kept sign-extended, or
zero-extended if it is unsigned. A boolean is an int that is 0 or -1.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_metal_ops._src import dtypes

from . import functions
from .builder import Builder, Scalar, Unsupported, whole_power
from .exact import below_max_p, rounded_p

Rule = Callable[..., Scalar]
_ROUNDINGS = {"float16": "round_to_f16", "bfloat16": "round_to_bf16", "float32": "round_to_f32"}


def _step(name: str) -> Rule:
    return lambda x, *others: x.step(name, *others)


def _not(x: Scalar) -> Scalar:
    return x.step("bit_xor", -1)


def _same(x: Scalar) -> Scalar:
    return x


def _precedes(x: Scalar, y: Scalar) -> Scalar:
    """Compares in the total order of `searchsorted`, where zeros and NaNs have signs."""
    x_sign, y_sign = x.step("sign_bit"), y.step("sign_bit")
    x_is_real, y_is_real = x.step("equal", x), y.step("equal", y)
    by_nan = x_sign.choose(x_is_real.choose(0, y_is_real), y_is_real.choose(0, x_is_real))
    return x_sign.step("int_equal", y_sign).choose((x < y).step("bit_or", by_nan), x_sign)


_UNCHANGED = dict.fromkeys(("copy", "copy_p", "stop_gradient", "real"), _same)

_FLOATS: dict[str, Rule] = {
    **_UNCHANGED,
    **{name: _step(name) for name in ("floor", "sqrt", "rsqrt", "exp", "log", "sin", "cos")},
    **{name: getattr(functions, name) for name in ("expm1", "log1p", "logistic", "erf", "erfc")},
    **{name: getattr(functions, name) for name in ("sinh", "cosh", "tanh")},
    **{name: getattr(functions, name) for name in ("asinh", "acosh", "atanh", "atan2")},
    **dict.fromkeys(("add", "add_any"), Scalar.__add__),
    "fmuladd": lambda x, y, z: x * y + z,
    "polynomial": lambda x, *coefficients: functions.polynomial(x, coefficients),
    "sub": Scalar.__sub__,
    "mul": Scalar.__mul__,
    "div": Scalar.__truediv__,
    "neg": Scalar.__neg__,
    "abs": Scalar.__abs__,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (x + 1),
    "rem": _step("remainder"),
    "max": _step("maximum"),
    "min": _step("minimum"),
    "sign": lambda x: (x > 0).choose(1, (x < 0).choose(-1, x)),
    "ceil": lambda x: -(-x).step("floor"),
    "is_finite": lambda x: abs(x) < math.inf,
    "exp2": lambda x: (x * math.log(2)).step("exp"),
    "tan": lambda x: x.step("sin") / x.step("cos"),
    "atan": lambda x: functions.atan2(x, x.builder.real(1)),
    "asin": lambda x: functions.atan2(x, functions.other_leg(x)),
    "acos": lambda x: functions.atan2(functions.other_leg(x), x),
    "log2": lambda x: x.step("log") / math.log(2),
    "cbrt": lambda x: functions.with_sign_of(abs(x).step("pow", 1 / 3), x),
    "eq": _step("equal"),
    "ne": lambda x, y: _not(x.step("equal", y)),
    "lt": Scalar.__lt__,
    "gt": Scalar.__gt__,
    "le": _step("less_equal"),
    "ge": lambda x, y: y.step("less_equal", x),
    "lt_to": _precedes,
    "le_to": lambda x, y: _not(_precedes(y, x)),
    below_max_p.name: lambda x, top: x.step("subtract", top).step("minimum", 0),
}


class Integers:
    """The arithmetic of one integer dtype, or of booleans."""

    def __init__(self, builder: Builder, dtype: np.dtype):
        self.builder, self.dtype = builder, dtype
        self.is_bool, self.is_unsigned = dtype.kind == "b", dtype.kind == "u"
        self.spare_bits = 0 if self.is_bool else builder.int_bits - 8 * dtype.itemsize
        # Only then do an unsigned integer's values not fit the program's signed int.
        self.fills_word = self.is_unsigned and not self.spare_bits

    def zero_extended(self, x: Scalar) -> Scalar:
        return x.step("bit_and", 256**self.dtype.itemsize - 1) if self.spare_bits else x

    def sign_extended(self, x: Scalar) -> Scalar:
        if not self.spare_bits:
            return x
        half = 256**self.dtype.itemsize // 2
        return self.zero_extended(x).step("bit_xor", half).step("int_subtract", half)

    def wrapped(self, x: Scalar) -> Scalar:
        return self.zero_extended(x) if self.is_unsigned else self.sign_extended(x)

    def wrapping(self, name: str) -> Rule:
        return lambda x, y: self.wrapped(x.step(name, y))

    def less(self, x: Scalar, y: Scalar) -> Scalar:
        if self.is_bool:
            return y.step("int_less", x)
        if self.fills_word:
            x, y = (each.step("bit_xor", 1 << (self.builder.int_bits - 1)) for each in (x, y))
        return x.step("int_less", y)

    def larger(self, x: Scalar, y: Scalar) -> Scalar:
        return self.less(x, y).choose(y, x)

    def smaller(self, x: Scalar, y: Scalar) -> Scalar:
        return self.less(y, x).choose(y, x)

    def negated(self, x: Scalar) -> Scalar:
        return self.wrapped(self.builder.step("int_subtract", 0, x))

    def quotient(self, x: Scalar, y: Scalar) -> Scalar:
        return x.step("unsigned_divide" if self.is_unsigned else "int_divide", y)

    def sign(self, x: Scalar) -> Scalar:
        zero = self.builder.integer(0)
        return self.less(x, zero).step("int_subtract", self.less(zero, x))

    def power(self, x: Scalar, n: int) -> Scalar:
        times = self.wrapping("int_multiply")
        return whole_power(x, n, times) if n else self.builder.integer(1)

    def population_count(self, x: Scalar) -> Scalar:
        """Adds neighbouring fields of 1, 2 and 4 bits. A product then adds up the bytes."""
        x, bits = self.zero_extended(x), self.builder.int_bits
        for width in (1, 2, 4):
            mask = (2**bits - 1) // (2**width + 1)
            high = x.step("unsigned_shift_right", width).step("bit_and", mask)
            x = x.step("bit_and", mask).step("int_add", high)
        return x.step("int_multiply", (2**bits - 1) // 255).step("unsigned_shift_right", bits - 8)

    def from_float(self, x: Scalar) -> Scalar:
        """XLA saturates, and turns NaN into 0."""
        whole = x.step("to_unsigned" if self.fills_word else "to_int")
        if not self.spare_bits:
            return whole
        low, high = (
            self.builder.integer(n) for n in (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        )
        return self.smaller(self.larger(whole, low), high)

    def rules(self) -> dict[str, Rule]:
        add, multiply = self.wrapping("int_add"), self.wrapping("int_multiply")
        return {
            **_UNCHANGED,
            **{name: _step(f"bit_{name}") for name in ("and", "or", "xor")},
            "add": _step("bit_or") if self.is_bool else add,
            "sub": self.wrapping("int_subtract"),
            "mul": _step("bit_and") if self.is_bool else multiply,
            "div": lambda x, y: self.wrapped(self.quotient(x, y)),
            "rem": lambda x, y: x.step("int_subtract", self.quotient(x, y).step("int_multiply", y)),
            "neg": self.negated,
            "abs": lambda x: x if self.is_unsigned else x.choose(self.negated(x), x),
            "square": lambda x: multiply(x, x),
            "sign": self.sign,
            "population_count": self.population_count,
            "not": lambda x: self.wrapped(_not(x)),
            "max": self.larger,
            "min": self.smaller,
            "eq": _step("int_equal"),
            "ne": lambda x, y: _not(x.step("int_equal", y)),
            **dict.fromkeys(("lt", "lt_to"), self.less),
            "gt": lambda x, y: self.less(y, x),
            **dict.fromkeys(("le", "le_to"), lambda x, y: _not(self.less(y, x))),
            "ge": lambda x, y: _not(self.less(x, y)),
            "shift_left": self.wrapping("shift_left"),
            "shift_right_logical": lambda x, y: self.wrapping("unsigned_shift_right")(
                self.zero_extended(x), y
            ),
            "shift_right_arithmetic": lambda x, y: self.wrapping("shift_right")(
                self.sign_extended(x), y
            ),
        }


def check_dtype(dtype: np.dtype) -> None:
    is_plain = isinstance(dtype, np.dtype) and (
        dtype.kind in "biu" or dtype in (np.float16, jnp.bfloat16, np.float32, np.float64)
    )
    if not is_plain:
        raise Unsupported(f"{dtype} inside a formula")


def constant(builder: Builder, value: Any, dtype: np.dtype) -> Scalar:
    if dtypes.is_float(dtype):
        return builder.real(float(value))
    return builder.integer(-int(value) if dtype.kind == "b" else int(value))


def converted(x: Scalar, old: np.dtype, new: np.dtype) -> Scalar:
    builder = x.builder
    if old == new:
        return x
    if x.constant is not None and dtypes.is_float(new):
        value = np.array(x.constant).astype(old)  # This restores a boolean, or an unsigned int.
        with np.errstate(over="ignore"):
            return constant(builder, value.astype(new), new)
    if new.kind == "b":
        return _not(x.step("equal" if x.is_float else "int_equal", 0))
    if old.kind == "b":
        return x.choose(constant(builder, 1, new), constant(builder, 0, new))
    if not dtypes.is_float(new):
        integers = Integers(builder, new)
        if x.is_float:
            return integers.from_float(x)
        return x if np.can_cast(old, new) else integers.wrapped(x)
    if not x.is_float:
        x = x.step("unsigned_to_float" if Integers(builder, old).fills_word else "to_float")
    elif old.itemsize < new.itemsize:
        return x
    is_widest = 8 * new.itemsize == builder.int_bits
    return x if is_widest else x.step(_ROUNDINGS[new.name])


def selected(which: Scalar, *cases: Scalar) -> Scalar:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = which.step("int_equal", number).choose(case, result)
    return result


def rule_for(
    builder: Builder, name: str, given: Sequence[np.dtype], params: Mapping[str, Any] | None = None
) -> Rule | None:
    """Gives the rule of a primitive whose operands have these dtypes, if it has one."""
    dtype, params = given[0], params or {}
    is_float = dtypes.is_float(dtype)
    rules = _FLOATS if is_float else Integers(builder, dtype).rules()
    if name == "convert_element_type":
        return lambda x: converted(x, dtype, np.dtype(params["new_dtype"]))
    if name == "bitcast_convert_type":
        new = np.dtype(params["new_dtype"])
        is_plain = {dtype.kind, new.kind} <= {"i", "u"} and dtype.itemsize == new.itemsize
        return Integers(builder, new).wrapped if is_plain else None
    if name == "pow" and is_float:
        return lambda x, y: functions.power(x, converted(y, given[1], dtype))
    if name == rounded_p.name and params["dtype"].name in _ROUNDINGS:
        return _step(_ROUNDINGS[params["dtype"].name])
    if name == "select_n":
        return (lambda which, no, yes: which.choose(yes, no)) if dtype.kind == "b" else selected
    if name == "clamp":
        return lambda low, x, high: rules["min"](rules["max"](x, low), high)
    if name == "integer_pow":
        power = functions.integer_power if is_float else Integers(builder, dtype).power
        return lambda x: power(x, int(params["y"]))
    if name == "round":
        is_even = params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        return _step("round_even") if is_even else functions.round_half_away
    return None if params.get("out_dtype") not in (None, dtype) else rules.get(name)
