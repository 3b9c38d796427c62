"""Packs and reads the settings operand of the fills and of sampling.

The operand holds 64-bit fields, which docs/ffi.md lists for each op. Each field is stored as two
32-bit words, so that it can be built with x64 off, and read on a GPU.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.typing import DTypeLike, Shape

Words = tuple[Any, Any]  # The low word comes first.
Field = int | Array | Words


def words(field: Field) -> Words:
    """Splits a field into words. An integer wraps, and an array gives its zero-padded bits."""
    if isinstance(field, int):
        return np.uint32(field % 2**32), np.uint32((field >> 32) % 2**32)
    if isinstance(field, tuple):
        return words(field[0])[0], words(field[1])[0]
    bits = dtypes.bits_of(jnp.asarray(field))
    high = (bits >> 32).astype(np.uint32) if bits.dtype.itemsize == 8 else np.uint32(0)
    return bits.astype(np.uint32), high


ELEMENTWISE = "XLA wins where an argument varies along the last axis"


def is_elementwise(*operands: Array) -> bool:
    """Tells whether an operand varies along the last axis, so that a kernel cannot vectorise."""
    return any(x.shape[-1:] not in ((), (1,)) for x in operands)


def pack(fields: Sequence[Field], rank: int) -> Array:
    """Broadcasts the fields together at that rank, and lays their words along the last axis.

    If a field itself varies along the last axis, the result gets one more axis for the words.
    """
    every_word = [jnp.asarray(word) for field in fields for word in words(field)]
    varies = rank == 0 or is_elementwise(*every_word)
    every_word = [
        lax.broadcast_to_rank(word[..., None] if varies else word, rank + varies)
        for word in every_word
    ]
    # Under vmap over an explicit mesh axis, JAX cannot always join mapped and unmapped arrays.
    # Adding this zero maps them all. XLA folds it away, so the XLA form reads each word directly.
    zero = functools.reduce(operator.or_, every_word) * np.uint32(0)
    return jnp.concatenate([word + zero for word in every_word], -1)


def _high_product(a: Array, b: Any) -> Array:
    a0, a1, b0, b1 = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16)


def add(a: Words, b: Words) -> Words:
    low = a[0] + b[0]
    return low, a[1] + b[1] + (low < a[0]).astype(np.uint32)


def _scaled(a: Array, b: Words) -> Words:
    return a * b[0], a * b[1] + _high_product(a, b[0])


def times(a: Array | np.int32, b: Field) -> Words:
    """Multiplies a number that fits one word by a field."""
    return _scaled(jnp.asarray(a).astype(np.uint32), words(b))


def row_starts(shape: Shape) -> Words:
    """Gives the C-order index at which each row of the last axis starts."""

    def next_axis(index: Words, axis: int) -> Words:
        index = add(index, (lax.broadcasted_iota(np.uint32, shape[:-1], axis), np.uint32(0)))
        return _scaled(jnp.asarray(shape[axis + 1], np.uint32), index)

    return functools.reduce(next_axis, range(len(shape) - 1), words(0))


def number(field: Words, dtype: DTypeLike = np.uint64) -> Array:
    """Joins a field's words into a number. This is the inverse of `words`."""
    low, high = field
    if np.dtype(dtype).itemsize == 8:
        return (high.astype(np.uint64) << 32 | low.astype(np.uint64)).view(dtype)
    return low != 0 if dtype == np.bool_ else low.astype(dtypes.unsigned(dtype)).view(dtype)


class Reader:
    """Reads the fields in order, each with a last axis of size 1. It needs x64."""

    def __init__(self, settings: Array):
        self._words = iter(jnp.split(settings, settings.shape[-1], -1))

    def words(self) -> Words:
        return next(self._words), next(self._words)

    def number(self, dtype: DTypeLike = np.uint64) -> Array:
        return number(self.words(), dtype)

    def index(self, shape: Shape, axes: Sequence[int]) -> Array:
        """Reads the field `first`, and gives the index of each element."""
        # One long iota with a reshape would be simpler, but XLA could not split it over devices.
        counted = (1,) * axes[0] + tuple(shape[axes[0] :])
        positions = lax.broadcasted_iota(np.uint64, counted, axes[0])
        for axis in axes[1:]:
            size = jnp.asarray(shape[axis], np.uint64)
            positions = positions * size + lax.broadcasted_iota(np.uint64, counted, axis)
        return self.number() + positions
