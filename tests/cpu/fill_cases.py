"""Cases of the fills in every dtype, with settings that change from line to line."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from jax_metal_ops._src.dtypes import is_float
from tests.cpu import settings
from tests.cpu.cases import FLOATS, INTEGERS, generator
from tests.cpu.driver import Call

# Each entry has the array's shape, the first axis that the index counts, and the settings' shape.
GEOMETRIES = [
    *(((12, n), 1, (12, 1)) for n in (1, 3, 8, 17, 33, 65, 259)),
    ((5, 1100), 1, (5, 1)),
    ((3, 4, 7), 0, (1, 1, 1)),
    ((3, 4, 7), 0, (1, 4, 1)),
    ((3, 4, 7), 1, (3, 4, 1)),
    ((3, 4, 7), 2, (3, 1, 1)),
    ((2, 3, 2, 5), 1, (2, 1, 2, 1)),
]

# These are shared between threads, in chunks that end partway through a line.
LARGE_GEOMETRIES = [((3, 50021), 1, (3, 1)), ((7, 1301, 3), 1, (1, 1301, 1))]

# From most of these first indices, the index carries into its high word, or wraps to zero, partway
# through a vector.
FIRSTS = [0, 5, 2**32 - 2, 2**32 - 13, 2**40 - 2000, 2**63 + 3, 2**64 - 6]


def dtypes(op: str) -> list[np.dtype]:
    if op in ("full", "sparsify"):
        return FLOATS + INTEGERS
    return {"sequence": FLOATS + INTEGERS[1:], "randint": INTEGERS[3:] + INTEGERS[1:3]}.get(
        op, FLOATS
    )


def make(op: str, dtype, shape: tuple[int, ...], *fields) -> Call:
    """Returns a fill whose index counts along the last axis, with one set of fields per row."""
    packed = settings.pack((*shape[:-1], 1), *fields)
    return Call(op, np.zeros(shape, dtype), (len(shape) - 1,), np.dtype(dtype), settings=packed)


def random_call(rng, op: str, dtype: np.dtype, shape, counted: int, sides) -> Call:
    def pick(*choices, dtype="u8"):
        return rng.choice(np.array(choices, dtype), sides)

    def number(*choices):
        return pick(*choices, dtype=settings.arithmetic(dtype))

    def anything():
        return rng.integers(2**64, size=sides, dtype=np.uint64)

    x, first = np.zeros(shape, dtype), pick(*FIRSTS)
    if op == "full":
        fields = [pick(0, 1) if dtype == np.bool_ else anything()]
    elif op == "sequence":
        fields = [anything(), anything()]
        if is_float(dtype):
            fields = [pick(0, 0.3, -7, 1e4, dtype="f8"), pick(1, -0.1, 1e-9, 0, dtype="f8")]
            fields = [two_floats(field) if dtype.itemsize < 8 else field for field in fields]
        fields.append(pick(0, 2, 6, 40, 999, 2**33, 2**64 - 2, 2**64 - 1, 2**64 - 1))
    elif op == "trig":
        fields = [pick(0, 1), pick(0, 1)]
    elif op == "sparsify":
        fields = []
        x = rng.integers(2 if dtype == np.bool_ else 256, size=x.nbytes, dtype=np.uint8)
        x = x.view(dtype).reshape(shape)
    elif op == "randint":
        spans = pick(0, 1, 16, 1000, 2**31 + 5, 2**32 - 1, 2**63 + 2**20 + 1, 2**64 - 1)
        masks = pick(2**8 - 1, 2**64 - 1, 2**64 - 1)
        fields = [anything(), anything(), anything(), spans, anything() * pick(0, 1, 1), masks]
    elif op == "cross_entropy_gradient":
        x = (3 * rng.normal(size=shape)).astype(dtype)
        special = rng.random(shape) < 0.02
        x[special] = rng.choice([-np.inf, np.inf, np.nan, -3e4, 3e4], special.sum())
        label = first + rng.integers(-1, np.prod(shape[counted:]) + 1, sides).astype("u8")
        fields = [label, number(8, 11.3), number(0, 1, -0.3, 0.7), number(0, 0.01), number(1, 0.4)]
    else:
        shift, scale = number(0, 0, -1.3, 100), number(1, 1, 2.9, 37.7, -3)
        if op == "uniform":
            shift, scale = (v.astype(dtype).astype(v.dtype) for v in (shift, scale))
        fields = [anything(), shift, scale, pick(0, 0, 1)] + [pick(0, 1)] * (op == "normal")
    axes = tuple(range(counted, len(shape)))
    fused = op == "uniform" and dtype != ml_dtypes.bfloat16 and bool(rng.integers(2))
    return Call(op, x, axes, dtype, settings=settings.pack(sides, first, *fields), fused=fused)


def two_floats(value) -> np.ndarray:
    """Returns the field that holds a float64 as the sum of two float32 values."""
    larger = np.float32(value)
    return np.stack([larger, np.float32(value - larger.astype("f8"))], -1).view(np.uint64)[..., 0]


def every_dtype(op: str) -> Iterator[Call]:
    rng = generator(op)
    for dtype in dtypes(op):
        for geometry in GEOMETRIES:
            yield random_call(rng, op, dtype, *geometry)


def large(op: str) -> Iterator[Call]:
    rng = generator(op, "large")
    for geometry in LARGE_GEOMETRIES:
        yield random_call(rng, op, dtypes(op)[0], *geometry)
