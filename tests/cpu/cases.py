"""Cases of softmax and the reductions that together reach every CPU kernel, tile and edge."""

import itertools
import zlib
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from jax_metal_ops._src.dtypes import is_float
from tests.cpu.driver import INDEXED, REDUCTIONS, SOFTMAXES, STATISTICS, TANGENTS, Call

OPS = (*SOFTMAXES, *TANGENTS, *REDUCTIONS)
FLOATS = [np.dtype(dtype) for dtype in (np.float32, ml_dtypes.bfloat16, np.float16, np.float64)]
INTEGERS = [np.dtype(bool), *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))]

# Each entry is a shape and its reduced axes, listed under the kind of tile that it gets.
GEOMETRIES = {
    "short_rows": [
        *(((70, n), (1,)) for n in (16, 24, 33, 63, 64, 65, 127)),
        ((1, 77), (1,)),
        ((2100, 17), (1,)),
    ],
    "rows": [
        *(((70, n), (1,)) for n in (129, 255, 256)),
        *(((3, n), (1,)) for n in (1023, 4097, 8192, 8193, 33001)),
        ((3, 5, 200), (2,)),
        ((3, 5, 2, 70), (0, 1, 3)),
        ((2, 3, 2, 2, 67), (0, 2, 4)),
    ],
    "columns": [
        *(((n, 70), (0,)) for n in (2, 7, 8, 33)),
        *(((2, 131, n), (1,)) for n in (5, 8, 9, 35)),
        ((9, 5200), (0,)),
        ((17, 4200), (0,)),
        ((8300, 9), (0,)),
        ((3, 2, 11, 17), (0, 2)),
    ],
    "unzipped": [
        *(((21, 131, n), (1,)) for n in (2, 3, 4, 7)),
        ((2, 2, 1025, 2, 2), (2,)),
        ((33001, 3), (0,)),
    ],
    "transposed": [
        *(((301, n), (1,)) for n in (2, 3, 4, 5, 8, 15, 16, 23)),
        ((1,), (0,)),
        ((5,), (0,)),
        ((3, 7), (1,)),
        ((5, 9), ()),
        ((5, 7, 9), (2,)),
    ],
    "gathered": [
        ((150, 4, 3), (1,)),
        ((9, 30, 5), (0, 2)),
        ((300, 3, 5), (0, 2)),
        ((70, 9, 2, 3), (0, 2)),
        ((2, 3, 2, 3, 2, 3), (0, 2, 4)),
        ((2, 3, 2, 3, 2, 3), (1, 3, 5)),
    ],
}

SPLIT_GEOMETRIES = [
    ((270001,), (0,), "split_rows"),
    ((701, 2, 201), (0, 2), "split_rows"),
    ((15001, 3, 3), (0, 2), "split_rows"),
    ((50001, 3), (0,), "split_columns"),
    ((20001, 9), (0,), "split_columns"),
    ((2, 1101, 131), (1,), "split_columns"),
]


def generator(*key) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def garbage(rng, shape) -> np.ndarray:
    """Returns random 32-bit words, half of which are special values as integers or as floats."""
    floats = np.float32([-0.0, np.inf, -np.inf, np.nan, 1e-45, 3e38, 0.5, 1, -1])
    special = rng.choice(np.uint32([0, 0, 0, 3, 2**32 - 1, 0x7F800001, *floats.view("u4")]), shape)
    return np.where(rng.random(shape) < 0.5, special, rng.integers(2**32, size=shape, dtype="u4"))


def limits(dtype) -> tuple:
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def dtype_pairs(op: str) -> Iterator[tuple[np.dtype, np.dtype]]:
    """Yields each pair of input and output dtypes that the op has a kernel for."""
    for dtype in FLOATS + (INTEGERS if op in REDUCTIONS and op not in STATISTICS else []):
        floating = np.dtype("f8" if dtype.itemsize == 8 else "f4")
        if op in ("any", "all"):
            outputs = [bool]
        elif op in STATISTICS:
            outputs = [floating]
        elif op not in ("sum", "prod", "mean", "var", "logsumexp"):
            outputs = [dtype]
        elif is_float(dtype):
            outputs = dict.fromkeys([dtype, floating])
        elif op in ("sum", "prod"):
            kind = "u" if dtype.kind == "u" else "i"
            outputs = [f"{kind}{size}" for size in (4, 8) if size >= dtype.itemsize]
        else:
            outputs = [floating]
        yield from ((dtype, np.dtype(output)) for output in outputs)


def random_call(rng, op, shape, axes, dtype, output, masked: bool) -> Call:
    call = Call(op, _values(rng, op, shape, axes, dtype, output), axes, output)
    call.index = str(rng.choice(["int32", "int64"])) if op in INDEXED else "int32"
    call.correction = float(rng.choice([0, 1, 2.5, -1]))
    if op in TANGENTS:
        call.tangent = rng.normal(size=shape).astype(dtype)
    leading = axes[0] if axes else len(shape)
    if op not in REDUCTIONS and rng.random() < 0.7:
        scales = rng.choice([0.125, 0.3, -1.7, 3, 0], _broadcastable(rng, shape, leading))
        call.scale = scales.astype("f8" if dtype.itemsize == 8 else "f4")
    if op not in REDUCTIONS and leading == len(shape) - 1 and rng.random() < 0.4:
        lengths = rng.integers(-2, shape[-1] + 3, _broadcastable(rng, shape, leading))
        call.lengths = lengths.astype(np.int32)
    if masked:
        keep = rng.random(_broadcastable(rng, shape, len(shape))) < rng.choice([0.1, 0.8])
        call.mask = (keep * rng.integers(1, 256, keep.shape)).astype(np.uint8)
        for array in (call.x, call.tangent):
            if array is not None and is_float(dtype):
                np.copyto(array, np.array(np.nan, dtype), where=~keep)
    return call


def every_dtype(op: str, tiles: str) -> Iterator[Call]:
    """Yields every geometry in float32, and a sample of the geometries in each other dtype."""
    rng = generator(op, tiles)
    for (dtype, output), masked in itertools.product(dtype_pairs(op), (False, True)):
        geometries = GEOMETRIES[tiles]
        count = len(geometries) if dtype == np.float32 else 6 if is_float(dtype) else 2
        for i in rng.permutation(len(geometries))[:count]:
            yield random_call(rng, op, *geometries[i], dtype, output, masked)


def split(op: str) -> Iterator[tuple[Call, str]]:
    """Yields calls that are large enough for several threads, each with its expected strategy."""
    rng = generator(op, "split")
    pairs = list(dtype_pairs(op))
    for shape, axes, strategy in SPLIT_GEOMETRIES:
        yield random_call(rng, op, shape, axes, *pairs[0], masked=False), strategy
        yield random_call(rng, op, shape, axes, *pairs[rng.integers(len(pairs))], True), strategy
    yield random_call(rng, op, (700, 300), (1,), *pairs[0], masked=False), "rows"
    yield random_call(rng, op, (8, 50003), (1,), *pairs[1], masked=False), "rows"
    yield random_call(rng, op, (8, 301, 203), (1,), *pairs[1], masked=False), "columns"
    yield random_call(rng, op, (90, 40, 50), (1,), *pairs[0], masked=False), "columns"


def special_values(op: str) -> Iterator[Call]:
    """Yields rows and columns that repeat one special value, with two others at random places."""
    rng = generator(op, "special")
    for dtype, output in dtype_pairs(op):
        if dtype != output and output != np.bool_ and op not in STATISTICS:
            continue
        values = [0, 1, *limits(dtype)]
        if is_float(dtype):
            values.append(np.nan)
            if op in (*SOFTMAXES, "logsumexp", "max", "min", *INDEXED, STATISTICS[0]):
                values += [ml_dtypes.finfo(dtype).min, ml_dtypes.finfo(dtype).max]
        triples = np.array(list(itertools.product(values, repeat=3)), dtype)
        for length, masked in itertools.product((3, 77, 150), (False, True)):
            x = np.repeat(triples[:, :1], length, 1)
            for column in (1, 2):
                x[np.arange(len(x)), rng.integers(length, size=len(x))] = triples[:, column]
            mask = rng.random(x.shape) < rng.choice([0, 0.5, 0.9], (len(x), 1))
            for flip, axis in ((np.asarray, 1), (np.transpose, 0)):
                yield Call(op, flip(x), (axis,), output, mask=flip(mask) if masked else None)


def _broadcastable(rng, shape, varying: int) -> list[int]:
    return [n if axis < varying and rng.random() < 0.7 else 1 for axis, n in enumerate(shape)]


def _values(rng, op, shape, axes, dtype, output) -> np.ndarray:
    length = np.prod([shape[axis] for axis in axes])
    if op in ("any", "all"):  # About half of the lines hold an element that decides the result.
        rare = rng.random(shape) < 0.7 / length
        number = -0.5 if is_float(dtype) else 1 << (8 * dtype.itemsize - 2)
        return ((rare if op == "any" else ~rare) * number).astype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    if not is_float(dtype):
        if is_float(output):
            return rng.integers(0 if dtype.kind == "u" else -100, 127, shape).astype(dtype)
        x = rng.integers(*limits(dtype), shape, dtype, endpoint=True)
        return x | 1 if op == "prod" else x  # A product of odd factors never wraps to zero.
    x = rng.normal(size=shape)
    if op == "prod":
        x = np.sign(x) * np.exp(rng.normal(size=shape) / np.sqrt(length))
    elif op in INDEXED:
        x = np.round(2 * x)  # Rounding creates ties.
    elif op == "softmax_tangent":
        x = np.exp(-abs(x)) / length
    else:
        x = 3 * x + rng.choice([0, 100, -1000])
    return x.astype(dtype)
