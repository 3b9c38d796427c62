"""The fills in NumPy and float64: the oracle for the tests and for `check`.

Each takes the indices of the elements that it gives. A key is its two words.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

_KEPT = [{2, 3}, {1, 3}, {1, 2}, {0, 3}, {0, 2}, {0, 1}, {3}, {2}, {1}, {0}]
_ROTATIONS = [(13, 15, 26, 6), (17, 29, 16, 24)]


def indices(shape: tuple[int, ...], first: int = 0) -> np.ndarray:
    return (np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(first)).reshape(shape)


def sequence(i: np.ndarray, start: Any, step: Any, period: int | None = None) -> np.ndarray:
    """Integers wrap at 64 bits."""
    j = i if period is None else i % np.uint64(period)
    if isinstance(start, int) and isinstance(step, int):
        return j * np.uint64(step % 2**64) + np.uint64(start % 2**64)
    return float(start) + j.astype(np.float64) * float(step)


def trig(i: np.ndarray, fn: str, absolute: bool = False) -> np.ndarray:
    values = getattr(np, fn)(i.astype(np.float64))
    return abs(values) if absolute else values


def sparsify(i: np.ndarray, x: np.ndarray) -> np.ndarray:
    kept = np.array([place in group for group in _KEPT for place in range(4)])
    return np.where(kept[i % np.uint64(kept.size)], x, np.zeros_like(x))


@np.errstate(over="ignore")
def bits(key: Any, i: np.ndarray, width: int) -> np.ndarray:
    """Threefry-2x32, as JAX cuts it to a draw of that many bits."""
    k0, k1 = np.asarray(key, np.uint32)
    schedule = [k0, k1, k0 ^ k1 ^ np.uint32(0x1BD11BDA)]
    a, b = (i >> np.uint64(32)).astype(np.uint32) + k0, i.astype(np.uint32) + k1
    for n in range(1, 6):
        for rotation in map(np.uint32, _ROTATIONS[(n - 1) % 2]):
            a = a + b
            b = (b << rotation | b >> (np.uint32(32) - rotation)) ^ a
        a, b = a + schedule[n % 3], b + schedule[(n + 1) % 3] + np.uint32(n)
    if width == 64:
        return a.astype(np.uint64) << np.uint64(32) | b
    return (a ^ b).astype(f"u{width // 8}")


def unit(key: Any, i: np.ndarray, dtype: Any) -> np.ndarray:
    """The uniform draw from [0, 1), which has as many bits as the dtype's fraction."""
    digits, width = int(jnp.finfo(dtype).nmant), int(jnp.finfo(dtype).bits)
    width = 8 if digits < 8 else width
    drawn = bits(key, i, width)
    return (drawn >> drawn.dtype.type(width - digits)).astype(np.float64) / 2.0**digits
