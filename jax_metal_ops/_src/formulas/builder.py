"""Builds a list of scalar steps. csrc/formula/steps.h has the table of them.

The builder shares equal steps, works out those on constants, and fuses products with sums. What it
makes of a value depends only on how the value is computed, and never on what else uses it. So a
formula has the same bits in its own program and in those of its derivatives.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import _jax_metal_ops as native
import numpy as np

STEPS = {step.name: (code, step) for code, step in enumerate(native.steps())}
# Many steps turn out to be unused, so the builder allows more of them than a program may have.
_MOST_BUILT = 8 * native.max_formula_steps
_LARGEST_FACTOR = 1024
_MOST_ROOTS = 8

_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "int_add"), operator.add),
    **dict.fromkeys(("subtract", "int_subtract"), operator.sub),
    **dict.fromkeys(("multiply", "int_multiply"), operator.mul),
    **dict.fromkeys(("less", "int_less"), lambda a, b: -int(a < b)),
    **dict.fromkeys(("equal", "int_equal"), lambda a, b: -int(a == b)),
    "divide": operator.truediv,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "to_float": float,
    "round_to_f32": np.float32,
}
# The result of these is never negative, not even -0. That of the next ones is not if no operand is.
_NEVER_NEGATIVE = {"abs", "exp"}
_KEEP_SIGNS = {"add", "multiply", "fma", "maximum", "sqrt"}


class Unsupported(Exception):
    """No kernel takes the formula. The message names what it needs, to follow "no kernel for"."""


def too_large() -> Unsupported:
    return Unsupported(f"a formula of more than {native.max_formula_steps} steps")


class Statement(NamedTuple):
    name: str
    operands: tuple[int, ...]
    detail: Any = None  # It is a constant's bits, or says which input or table is read.


class Scalar:
    """The value of one step, times a factor.

    The factor is a power of two with a sign, by which a product is exact. Derivatives are full of
    those, and carrying them along saves a step for each. Only floats have operators, and factors.
    """

    __slots__ = "builder", "factor", "index"

    def __init__(self, builder: "Builder", index: int, factor: float = 1):
        self.builder, self.index, self.factor = builder, index, factor

    @property
    def statement(self) -> Statement:
        return self.builder.statements[self.index]

    @property
    def is_float(self) -> bool:
        return STEPS[self.statement.name][1].result == "f"

    @property
    def constant(self) -> Any:
        """The value if it is known, and otherwise None. A constant never has a factor."""
        return self.builder.constants.get(self.index)

    @property
    def is_never_negative(self) -> bool:
        return self.factor > 0 and self.index in self.builder.never_negative

    def step(self, name: str, *others: "Number") -> "Scalar":
        return self.builder.step(name, self, *others)

    def unscaled(self) -> "Scalar":
        return Scalar(self.builder, self.index)

    def scaled(self, factor: float) -> "Scalar":
        if self.constant is not None:
            return self.builder.real(float(self.constant) * factor)
        return Scalar(self.builder, self.index, self.factor * factor)

    def __neg__(self) -> "Scalar":
        return self.scaled(-1)

    def __abs__(self) -> "Scalar":
        return self.unscaled().step("abs").scaled(abs(self.factor))

    def __mul__(self, other: "Number") -> "Scalar":
        a, b = sorted(
            (self, self.builder.real(other)), key=lambda x: (x.constant is not None, x.index)
        )
        factor = a.factor * b.factor
        if abs(factor) > _LARGEST_FACTOR:
            return a.step("multiply", b)
        if b.constant is None:
            return a.unscaled().step("multiply", b.unscaled()).scaled(factor)
        if abs(b.constant) in (1, 2):
            return a.scaled(float(b.constant))
        if abs(float(b.constant) * factor) > np.finfo(np.float32).max:
            return a.step("multiply", b)
        return a.unscaled().step("multiply", b.scaled(factor))

    def __add__(self, other: "Number") -> "Scalar":
        a, b = self, self.builder.real(other)
        if 0 in (a.constant, b.constant):
            return a if b.constant == 0 else b
        if (a.index, a.factor) == (b.index, b.factor):
            return a * 2
        common = min(abs(a.factor), abs(b.factor))
        return _sum(a.scaled(1 / common), b.scaled(1 / common)).scaled(common)

    def __sub__(self, other: "Number") -> "Scalar":
        if self.constant == 0:  # Negating would give -0 where the difference is 0.
            return self.step("subtract", other)
        return self + -self.builder.real(other)

    def __rsub__(self, other: float) -> "Scalar":
        return self.builder.real(other) - self

    def __truediv__(self, other: "Number") -> "Scalar":
        divisor = self.builder.real(other)
        sign = -1 if divisor.factor < 0 else 1
        if abs(divisor.factor) == 1 and (inverse := _inverse_of_root(divisor.unscaled(), self)):
            return self * inverse.scaled(sign)
        return self.unscaled().step("divide", divisor.scaled(sign)).scaled(self.factor * sign)

    def __rtruediv__(self, other: float) -> "Scalar":
        return self.builder.real(other) / self

    def __lt__(self, other: "Number") -> "Scalar":
        return self.step("less", other)

    def __gt__(self, other: "Number") -> "Scalar":
        return self.builder.step("less", other, self)

    def choose(self, yes: "Number", no: "Number") -> "Scalar":
        """Selects by this condition. A plain number is a float, unless it is beside an int."""
        are_floats = all(x.is_float for x in (yes, no) if isinstance(x, Scalar))
        if self.constant is not None:
            return self.builder.scalar(yes if self.constant < 0 else no, are_floats)
        return self.step("float_select" if are_floats else "int_select", yes, no)

    __radd__, __rmul__ = __add__, __mul__


Number = Scalar | float


def _sum(a: Scalar, b: Scalar) -> Scalar:
    """Adds two floats, of which at least one has a factor of 1 or -1."""
    for first, second in ((a, b), (b, a)):
        if (first.factor, second.factor) == (1, -1):
            return first.step("subtract", -second)
    for term, rest in ((b, a), (a, b)):
        if term.factor != 1 and abs(rest.factor) == 1:
            return term.unscaled().step("fma", term.factor, rest)
    for term, rest in ((b, a), (a, b)):
        if term.statement.name == "multiply":
            first, second = (Scalar(a.builder, i) for i in term.statement.operands)
            return first.step("fma", second, rest)
    return a.step("add", b)


def whole_power(x: Scalar, n: int, times: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
    """Computes x^n, for n of at least 1, by repeated squaring."""
    if n == 1:
        return x
    rest = whole_power(times(x, x), n // 2, times)
    return times(x, rest) if n % 2 else rest


def _inverse_of_root(x: Scalar, dividend: Scalar) -> Scalar | None:
    """Forces divide by a power of a square root, and `rsqrt` gives its inverse far sooner.

    The derivative of `rsqrt` divides it by its own argument, which is such a power too.
    """
    builder = x.builder
    if dividend.statement[:2] == ("rsqrt", (x.index,)):
        return dividend.unscaled() * dividend.unscaled()
    if x.statement.name == "abs":
        inverse = _inverse_of_root(Scalar(builder, *x.statement.operands), builder.real(1))
        return inverse and abs(inverse)
    factors = [x.index]
    roots: list[tuple[int, bool]] = []
    while factors and len(factors) + len(roots) <= _MOST_ROOTS:
        name, operands, _ = builder.statements[index := factors.pop()]
        if name == "multiply":
            factors += operands
        else:
            roots += [(operands[0], True)] if name == "sqrt" else [(index, False)] * 2
    if factors or len({base for base, _ in roots}) > 1 or not any(is_root for _, is_root in roots):
        return None
    return whole_power(Scalar(builder, roots[0][0]).step("rsqrt"), len(roots), Scalar.__mul__)


class Builder:
    def __init__(self, int_bits: int, float_bits: int):
        self.int_bits, self.float_bits = int_bits, float_bits
        self.statements: list[Statement] = []
        self.constants: dict[int, Any] = {}
        self.never_negative: set[int] = set()
        self._indices: dict[Statement, int] = {}

    def add(self, statement: Statement) -> Scalar:
        index = self._indices.setdefault(statement, len(self.statements))
        if index == len(self.statements):
            if index == _MOST_BUILT:
                raise too_large()
            self.statements.append(statement)
            name, operands, _ = statement
            is_square = name in ("multiply", "fma") and operands[0] == operands[1]
            are_known = self.never_negative.issuperset(operands[2 * is_square :])
            if name in _NEVER_NEGATIVE or (name in _KEEP_SIGNS and are_known):
                self.never_negative.add(index)
        return Scalar(self, index)

    def real(self, x: Number) -> Scalar:
        if isinstance(x, Scalar):
            return x
        with np.errstate(over="ignore"):
            value = np.dtype(f"f{self.float_bits // 8}").type(x)
        made = self.add(Statement("float_constant", (), int(np.float64(value).view(np.int64))))
        self.constants[made.index] = value
        if not np.signbit(value):
            self.never_negative.add(made.index)
        return made

    def integer(self, x: Number) -> Scalar:
        if isinstance(x, Scalar):
            return x
        half = 1 << (self.int_bits - 1)
        value = (int(x) + half) % (2 * half) - half
        made = self.add(Statement("int_constant", (), value))
        self.constants[made.index] = value
        return made

    def scalar(self, x: Number, is_float: bool) -> Scalar:
        return self.real(x) if is_float else self.integer(x)

    def without_factor(self, x: Scalar) -> Scalar:
        if x.factor == 1:
            return x
        if x.factor == -1:
            return x.unscaled().step("negate")
        return x.unscaled().step("multiply", x.factor)

    def step(self, name: str, *operands: Number, detail: object = None) -> Scalar:
        step = STEPS[name][1]
        typed = zip(operands, step.operands, strict=True)
        scalars = [self.without_factor(self.scalar(x, kind == "f")) for x, kind in typed]
        values = [x.constant for x in scalars]
        if name in _FOLDS and all(value is not None for value in values):
            with np.errstate(all="ignore"):
                return self.scalar(_FOLDS[name](*values), step.result == "f")
        return self.add(Statement(name, tuple(x.index for x in scalars), detail))
