"""Seeded inputs."""

import jax.numpy as jnp
import numpy as np

FLOATS = ["float32", "bfloat16", "float16"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def values(shape, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    dtype = jnp.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(3 * rng.standard_normal(shape)).astype(dtype)


def mask(shape, seed=1):
    return np.asarray(np.random.default_rng(seed).random(shape) < 0.7)


def special_lines(length):
    """Lines and their masks: each special value at the start, middle and end of ordinary ones."""
    ordinary, everything = values(length), np.ones(length, bool)
    lines = [(np.full(length, v, np.float32), everything) for v in (-np.inf, np.inf, np.nan, 0)]
    lines.append((np.full(length, np.nan, np.float32), ~everything))
    for place in sorted({0, length // 2, length - 1}):
        only = np.arange(length) == place
        for value in (np.nan, np.inf, -np.inf):
            line = np.where(only, np.float32(value), ordinary)
            lines += [(line, everything), (line, ~only), (line, only)]
        lines.append((np.where(only, ordinary, np.float32(-np.inf)), everything))
        lines.append((np.where(only, np.float32(np.nan), np.float32(np.inf)), everything))
        lines.append(
            (np.where(np.arange(length) >= place, np.float32(np.nan), ordinary), everything)
        )
    return tuple(np.stack(column) for column in zip(*lines, strict=True))


# An array, and an op on it whose last rounding XLA skips if the op fuses into the next one.
UNROUNDED = {
    "bf16 sum": (values((4, 8, 16), "bfloat16"), lambda x: x + 100),
    "f32 product": (values((4, 8, 16)) + np.float32(1e6), lambda x: x * 1.1),
}
