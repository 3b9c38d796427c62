"""Draws random formulas, and works out in NumPy what each gives and how far a kernel may be off."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

ROUNDING = 2.0**-19  # This is 16 ulp, which leaves room for a GPU's functions.
FLOAT_TABLE = np.array([0.5, -3, 2, 7.25, -1], np.float32)
INT_TABLE = np.arange(70, dtype=np.int32) * 7 % 23 - 9  # A short one would become constants.


class Op(NamedTuple):
    """Its function takes NumPy or jax.numpy, and then operands of the kinds that are listed."""

    operands: str
    function: Callable
    is_exact: bool = True  # It makes no error if its operands have none, and f32 holds the result.
    is_continuous: bool = True


def _smooth(operands, function):
    return Op(operands, function, is_exact=False)


def _jumping(operands, function):
    return Op(operands, function, is_continuous=False)


def _through(dtype):
    return _jumping("f", lambda xp, x: (x * 37.125).astype(dtype).astype(x.dtype))


def _unsigned(function):
    return Op("ii", lambda xp, x, y: function(x.astype("uint32"), y.astype("uint32")).astype("i4"))


def _real(xp, x):
    return x.astype(np.float64 if xp is np else np.float32)


# The CPU has actions that join several of these, so they are drawn most often.
COMMON = [
    Op("ff", lambda xp, x, y: x + y),
    Op("ff", lambda xp, x, y: x - y),
    Op("ff", lambda xp, x, y: y - x),
    Op("ff", lambda xp, x, y: x * y),
    Op("f", lambda xp, x: x * x),
    Op("bff", lambda xp, c, x, y: xp.where(c, x, y)),
]
RARE = [
    Op("f", lambda xp, x: -x),
    Op("f", lambda xp, x: x * 2),
    Op("f", lambda xp, x: x * -0.75),
    Op("f", lambda xp, x: 3 - x),
    Op("f", lambda xp, x: abs(x)),
    Op("ff", lambda xp, x, y: xp.maximum(x, y)),
    Op("ff", lambda xp, x, y: xp.minimum(x, y)),
    _smooth("ff", lambda xp, x, y: x / y),
    _smooth("ff", lambda xp, x, y: x / (abs(y) + 1)),
    _smooth("ff", lambda xp, x, y: x / xp.sqrt(abs(y) + 1)),
    _smooth("f", lambda xp, x: xp.sqrt(abs(x))),
    _smooth("f", lambda xp, x: xp.exp(xp.minimum(x, 3))),
    _smooth("f", lambda xp, x: xp.log(abs(x) + 2)),
    _smooth("f", lambda xp, x: xp.sin(x) + 2),
    _smooth("f", lambda xp, x: xp.cos(x) + 2),
    _smooth("f", lambda xp, x: xp.tanh(x)),
    _smooth("ff", lambda xp, x, y: (abs(x) + 1) ** xp.clip(y, -2, 1)),
    _jumping("f", lambda xp, x: xp.floor(x)),
    _jumping("f", lambda xp, x: xp.round(x)),
    _jumping("ff", lambda xp, x, y: xp.fmod(x, abs(y) + 1)),
    _through(np.float16),
    _through(jnp.bfloat16),
    _jumping("ff", lambda xp, x, y: x < y),
    _jumping("ff", lambda xp, x, y: x > y),
    _jumping("ff", lambda xp, x, y: x <= y),
    _jumping("ff", lambda xp, x, y: x >= y),
    _jumping("ff", lambda xp, x, y: x == y),
    _jumping("f", lambda xp, x: xp.signbit(x + 2.0**-9)),
    _jumping("f", lambda xp, x: x.astype(np.int32)),
    _jumping("f", lambda xp, x: abs(x).astype(np.uint32).astype(np.int32)),
    Op("i", _real),
    Op("i", lambda xp, x: _real(xp, x.astype(np.uint32) % 1000)),
    Op("b", _real),
    Op("i", lambda xp, x: _real(xp, xp.take(FLOAT_TABLE, x, mode="clip"))),
    Op("i", lambda xp, x: xp.take(INT_TABLE, x, mode="clip")),
    Op("ii", lambda xp, x, y: x + y),
    Op("ii", lambda xp, x, y: x - y),
    Op("ii", lambda xp, x, y: x * y),
    Op("ii", lambda xp, x, y: x // (y | 1)),
    Op("ii", lambda xp, x, y: x & y),
    Op("ii", lambda xp, x, y: x ^ y),
    Op("ii", lambda xp, x, y: x << (y & 3)),
    Op("ii", lambda xp, x, y: x >> (y & 3)),
    _unsigned(lambda x, y: x >> (y | 24) % 32),
    Op("ii", lambda xp, x, y: x < y),
    Op("ii", lambda xp, x, y: x == y),
    Op("bii", lambda xp, c, x, y: xp.where(c, x, y)),
    Op("bb", lambda xp, x, y: x | ~y),
]


class Value(NamedTuple):
    pairs: np.ndarray  # It has size 1 along a side where it does not vary.
    error: np.ndarray | float = 0.0

    @property
    def kind(self):
        return self.pairs.dtype.kind


def _points(rng, count):
    """Draws quarters, so that most sums and products are exact, and many comparisons tie."""
    floats = (rng.integers(-12, 13, (count, 4)) / 4).astype(np.float32)
    return floats, rng.integers(-7, 8, (count, 2), np.int32), rng.random((count, 1)) < 0.5


def _applied(op, operands):
    """Gives the result, or None if it is too large or too uncertain to test anything."""
    are_exact = not any(np.any(x.error) for x in operands)
    if not (are_exact or op.is_continuous):
        return None
    result = op.function(np, *(x.pairs for x in operands))
    if result.dtype.kind != "f":
        return Value(result) if np.abs(result.astype(float)).max() < 1e4 else None
    if not np.abs(result).max() < 1e3:
        return None
    if are_exact and op.is_exact and np.all(result * 256 % 1 == 0):
        return Value(result)
    ends = [
        (x.pairs - x.error, x.pairs + x.error) if np.any(x.error) else [x.pairs] for x in operands
    ]
    moves = [abs(op.function(np, *corner) - result) for corner in itertools.product(*ends)]
    error = np.max(moves, 0) + ROUNDING * abs(result) + 1e-9
    return Value(result, error) if error.max() < 1e-2 else None


class Drawn:
    """A formula of two points and two shared numbers. Its values have many users, near and far."""

    def __init__(self, seed, rows, columns, size):
        rng = np.random.default_rng(seed)
        self.x, self.y = _points(rng, rows), _points(rng, columns)
        self.shared = np.array([1.5, -0.25], np.float32)
        leaves = [field[:, None] for array in self.x for field in array.T]
        leaves += [field[None] for array in self.y for field in array.T]
        leaves += [*self.shared.reshape(-1, 1, 1)]
        values = [Value(x.astype(float) if x.dtype.kind == "f" else x) for x in leaves]
        self.nodes = []
        while len(self.nodes) < size:
            ops = COMMON if rng.random() < 0.55 else RARE
            op = ops[rng.integers(len(ops))]
            operands = [self._pick(rng, values, len(leaves), kind) for kind in op.operands]
            with np.errstate(all="ignore"):
                value = _applied(op, [values[i] for i in operands])
            if value and value.pairs.shape == (rows, columns):
                values.append(value)
                self.nodes.append((op, operands))
        used = {i for _, operands in self.nodes for i in operands}
        unused = [i for i in range(len(leaves), len(values)) if i not in used]
        self.results = rng.permutation([*unused, *rng.integers(len(values), size=3)])
        shape, chosen = (rows, columns), [values[i] for i in self.results]
        self.expected = np.stack([np.broadcast_to(x.pairs, shape) for x in chosen], -1, dtype=float)
        self.error = np.stack([np.broadcast_to(x.error, shape) for x in chosen], -1)

    @staticmethod
    def _pick(rng, values, leaves, kind):
        fitting = [i for i, x in enumerate(values) if x.kind == kind]
        pools = [i for i in fitting if i < leaves], fitting[-2:], fitting
        return rng.choice(pools[rng.integers(3)])

    def __call__(self, a, b, shared):
        values = [x for array in (*a, *b, shared) for x in array]
        for op, operands in self.nodes:
            values.append(op.function(jnp, *(values[i] for i in operands)))
        return jnp.stack([values[i].astype(np.float32) for i in self.results])
