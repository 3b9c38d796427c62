"""Writes, checks and evaluates formulas as docs/ffi.md defines them, with none of the package."""

import struct

import numpy as np

ROW, COLUMN, SHARED = range(3)

# Each step's name, the types of its operands, and the type of its value. A step's number is its
# place here. Exported programs hold those numbers, so this list may only grow at its end.
_LISTED = """
    float_constant::f int_constant::i float_input::f int_input::i float_read:i:f int_read:i:i
    negate:f:f abs:f:f add:ff:f subtract:ff:f multiply:ff:f divide:ff:f fma:fff:f remainder:ff:f
    maximum:ff:f minimum:ff:f floor:f:f round_even:f:f sqrt:f:f rsqrt:f:f exp:f:f log:f:f sin:f:f
    cos:f:f pow:ff:f round_to_f16:f:f round_to_bf16:f:f round_to_f32:f:f less:ff:i less_equal:ff:i
    equal:ff:i sign_bit:f:i float_select:iff:f int_select:iii:i int_add:ii:i int_subtract:ii:i
    int_multiply:ii:i int_divide:ii:i unsigned_divide:ii:i int_less:ii:i int_equal:ii:i bit_and:ii:i
    bit_or:ii:i bit_xor:ii:i shift_left:ii:i shift_right:ii:i unsigned_shift_right:ii:i to_float:i:f
    unsigned_to_float:i:f to_int:f:i to_unsigned:f:i tanh:f:f
"""
STEPS = [tuple(step.split(":")) for step in _LISTED.split()]
NUMBERS = {name: number for number, (name, _, _) in enumerate(STEPS)}
# The steps after the constants, the inputs and the reads take nothing but earlier steps.
ARITHMETIC = STEPS[6:]
# The bits of an int and of a float.
WIDTHS = NARROW, WIDE, MIXED = (32, 32), (64, 64), (64, 32)


class Formula:
    """Calling it with a step's name and arguments adds that step, and gives its place."""

    def __init__(self, widths=NARROW):
        self.widths, self.steps, self.results = widths, [], []
        self.integer, self.real = np.dtype(f"i{widths[0] // 8}"), np.dtype(f"f{widths[1] // 8}")
        self.word = np.dtype(f"u{widths[0] // 8}")

    def __call__(self, name, *arguments):
        if name == "float_constant":
            arguments = struct.unpack("q", struct.pack("d", *arguments))
        self.steps.append((NUMBERS[name], *map(int, arguments), 0, 0, 0)[:4])
        return len(self.steps) - 1

    def giving(self, *results):
        self.results = list(results)
        return self

    def type_of(self, place):
        return STEPS[self.steps[place][0]][2]

    @property
    def dtype(self):
        return self.real if self.type_of(self.results[0]) == "f" else self.integer

    @property
    def encoded(self):
        numbers = (number for step in self.steps for number in step)
        return [*self.widths, len(self.results), *self.results, *numbers]

    def words(self, *parts):
        """Joins arrays of floats or ints along their last axis, as an operand holds them."""
        return np.concatenate([self._words(np.asarray(part)) for part in parts], -1)

    def _words(self, x):
        if x.dtype.kind != "f":
            return x.astype(self.word)
        return x.astype(self.real).view(f"u{self.real.itemsize}").astype(self.word)

    def evaluate(self, rows, columns, tables):
        """Gives the results, along the last of the axes for entries, rows and columns."""
        values = []
        for step in self.steps:
            values.append(self.value_of(step, values, rows, columns, tables))
        shape = max(map(len, (rows, columns, tables))), rows.shape[1], columns.shape[1]
        return np.stack([np.broadcast_to(values[i], shape) for i in self.results], -1)

    @np.errstate(all="ignore")
    def value_of(self, step, earlier, rows, columns, tables):
        """Floats are computed in float64."""
        (name, operands, result), (a, b, c) = STEPS[step[0]], step[1:]
        if name.endswith("_constant"):
            bits = np.full((1, 1, 1), a, np.int64)
            return bits.view(np.float64) if result == "f" else bits.astype(self.integer)
        if name.endswith("_input"):
            words = [rows[:, :, None], columns[:, None], tables[:, None, None]][a][..., b]
        elif name.endswith("_read"):
            words = tables[np.arange(len(tables))[:, None, None], b + earlier[a].clip(0, c - 1)]
        else:
            value = _FUNCTIONS[name](*(earlier[i] for i in step[1 : 1 + len(operands)]), self)
            if result == "f":
                return value.astype(np.float64)
            return (
                -value.astype(self.integer) if value.dtype == bool else value.astype(self.integer)
            )
        if result == "i":
            return words.astype(self.integer)
        return words.astype(f"u{self.real.itemsize}").view(self.real).astype(np.float64)


def _quotient(a, b):
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _saturated(x, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    inside = np.where((x > least) & (x < float(most + 1)), x, 0).astype(dtype)
    return np.where(x >= float(most + 1), dtype.type(most), np.where(x <= least, least, inside))


def _shifted(shift, a, b, f):
    return np.where(b.view(f.word) < f.widths[0], shift(a.view(f.word), b.view(f.word)), 0)


def _rounded_to_bf16(x):
    fraction, exponent = np.frexp(np.float32(x))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


_PLAIN = dict(negate=np.negative, abs=np.abs, add=np.add, subtract=np.subtract, divide=np.divide)
_PLAIN |= dict(multiply=np.multiply, fma=lambda a, b, c: a * b + c, remainder=np.fmod, pow=np.power)
_PLAIN |= dict(maximum=np.maximum, minimum=np.minimum, floor=np.floor, round_even=np.rint)
_PLAIN |= dict(sqrt=np.sqrt, rsqrt=lambda a: 1 / np.sqrt(a), exp=np.exp, log=np.log, sin=np.sin)
_PLAIN |= dict(cos=np.cos, tanh=np.tanh, round_to_f16=np.float16, round_to_bf16=_rounded_to_bf16)
_PLAIN |= dict(round_to_f32=np.float32, less=np.less, less_equal=np.less_equal, equal=np.equal)
_PLAIN |= dict.fromkeys(["float_select", "int_select"], lambda c, a, b: np.where(c < 0, a, b))
_PLAIN |= dict(sign_bit=np.signbit, int_add=np.add, int_subtract=np.subtract, int_less=np.less)
_PLAIN |= dict(int_multiply=np.multiply, int_divide=_quotient, int_equal=np.equal)
_PLAIN |= dict(bit_and=np.bitwise_and, bit_or=np.bitwise_or, bit_xor=np.bitwise_xor)
# Each of these takes a step's operands, and then the formula.
_FUNCTIONS = {name: lambda *xs, plain=plain: plain(*xs[:-1]) for name, plain in _PLAIN.items()}
_FUNCTIONS |= dict(
    unsigned_divide=lambda a, b, f: _quotient(a.view(f.word), b.view(f.word)),
    shift_left=lambda a, b, f: _shifted(np.left_shift, a, b, f),
    unsigned_shift_right=lambda a, b, f: _shifted(np.right_shift, a, b, f),
    shift_right=lambda a, b, f: a >> np.minimum(b.view(f.word), f.widths[0] - 1).astype(b.dtype),
    to_float=lambda a, f: a,
    unsigned_to_float=lambda a, f: a.view(f.word),
    to_int=lambda a, f: _saturated(a, f.integer),
    to_unsigned=lambda a, f: _saturated(a, f.word),
)


def decoded(encoded, sizes):
    """Gives the formula that these numbers encode, or None if they break a rule of the format.

    `sizes` has the number of words in each group of the operands.
    """
    if len(encoded) < 3 or tuple(encoded[:2]) not in WIDTHS or not 1 <= encoded[2] <= 256:
        return None
    formula, rest = Formula(tuple(encoded[:2])), encoded[3 + encoded[2] :]
    if len(rest) % 4 or not 1 <= len(rest) // 4 <= 4096:
        return None
    read = {"f": set(), "i": set()}
    for number, *arguments in zip(*[iter(rest)] * 4, strict=True):
        if number not in range(len(STEPS)):
            return None
        (name, operands, result), (a, b, c) = STEPS[number], arguments
        for place, wanted in zip(arguments, operands, strict=False):
            if place not in range(len(formula.steps)) or formula.type_of(place) != wanted:
                return None
        if name.endswith("_constant"):
            is_valid = b == c == 0 and (
                result == "f" or formula.widths[0] == 64 or -(2**31) <= a < 2**31
            )
        elif name.endswith("_input"):
            is_valid = a in range(3) and b in range(min(sizes[a], 256)) and c == 0
            read[result].add((a, b))
        elif name.endswith("_read"):
            is_valid = b >= 0 and c >= 1 and b + c <= sizes[SHARED]
            read[result].update((SHARED, b + i) for i in range(c * is_valid))
        else:
            is_valid = not any(arguments[len(operands) :])
        if not is_valid:
            return None
        formula.steps.append((number, *arguments))
    results = encoded[3 : 3 + encoded[2]]
    if any(place not in range(len(formula.steps)) for place in results):
        return None
    if len(set(map(formula.type_of, results))) > 1:
        return None
    return None if formula.widths == MIXED and read["f"] & read["i"] else formula.giving(*results)
