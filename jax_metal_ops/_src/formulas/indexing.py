"""Translates the primitives that index an array with values that the formula computes.

A shared input is read from memory, as a table. Any other array lies in registers, so its entry is
found by comparing the index with every place. Indices out of range follow JAX's rules.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from . import elementwise
from .builder import Builder, Scalar, Unsupported
from .elementwise import Integers
from .small_arrays import Context, array_of


class Table(NamedTuple):
    """A shared input, whose entries have not been turned into scalars."""

    number: int
    shape: tuple[int, ...]
    is_float: bool
    has_fields: bool = True  # An entry at a known index can be taken as a field.

    def entry(self, builder: Builder, index: int | Scalar) -> Scalar:
        kind = "float" if self.is_float else "int"
        known = index if isinstance(index, int) else index.constant
        if known is not None and self.has_fields:
            return builder.step(f"{kind}_input", detail=(self.number, known))
        return builder.step(f"{kind}_read", index, detail=self.number)


class _Window(NamedTuple):
    """Says how the axes of a gather's result, or of a scatter's updates, index the operand."""

    window_axes: Sequence[int]  # These axes run within a slice. The rest choose an index vector.
    dropped: Sequence[int]  # No window axis stands for these axes of the operand.
    indexed: Sequence[int]  # The index vector gives starts along these.
    batch: Sequence[int] = ()  # These follow the axes of the indices that are listed next.
    indices_batch: Sequence[int] = ()


def _places(
    c: Context,
    window: _Window,
    shape: Sequence[int],
    indices: np.ndarray,
    index_dtype: np.dtype,
    is_table: bool = False,
) -> Iterator[tuple[Scalar, Scalar]]:
    """For each entry of an array of this shape, gives its flat index in the operand, with the slice
    moved into range, and a condition that is true if it did not have to move. A table's reads clamp
    their index themselves, which is all that one entry of a vector needs."""
    builder, sizes = c.builder, c.operands[0].shape
    if not 0 < c.operands[0].size < 2**31:
        raise Unsupported(f"indexing an array of {c.operands[0].size} elements")
    integers = Integers(builder, index_dtype)
    sliced = [axis for axis in range(len(sizes)) if axis not in (*window.dropped, *window.batch)]
    lengths = {axis: shape[own] for axis, own in zip(sliced, window.window_axes, strict=True)}
    strides = [int(np.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
    for index in np.ndindex(*shape):
        which = tuple(i for axis, i in enumerate(index) if axis not in window.window_axes)
        offsets = [
            *zip(sliced, (index[axis] for axis in window.window_axes), strict=True),
            *zip(window.batch, (which[axis] for axis in window.indices_batch), strict=True),
        ]
        flat = builder.integer(sum(strides[axis] * i for axis, i in offsets))
        is_inside = builder.integer(-1)
        for axis, start in zip(window.indexed, indices[which], strict=True):
            last = builder.integer(sizes[axis] - lengths.get(axis, 1))
            moved = integers.smaller(integers.larger(start, builder.integer(0)), last)
            is_inside = is_inside.choose(moved.step("int_equal", start), 0)
            if is_table and last.constant == c.operands[0].size - 1 and not integers.fills_word:
                moved = moved if start.constant is not None else start
            term = moved if strides[axis] == 1 else moved.step("int_multiply", strides[axis])
            flat = term if flat.constant == 0 else term.step("int_add", flat)
        yield flat, is_inside


def _entry(x: np.ndarray | Table, flat: Scalar) -> Scalar:
    if isinstance(x, Table):
        return x.entry(flat.builder, flat)
    if flat.constant is not None:
        return x.flat[flat.constant]
    found = x.flat[0]
    for place in range(1, x.size):
        found = flat.step("int_equal", place).choose(x.flat[place], found)
    return found


def _whole_slice(
    c: Context, starts: Sequence[np.ndarray], shape: Sequence[int], is_table: bool = False
) -> list[Scalar]:
    axes = range(len(shape))
    vector = array_of([start.item() for start in starts], [len(starts)])
    index_dtype = c.operands[-1].dtype if starts else np.dtype(np.int32)
    return [
        flat
        for flat, _ in _places(c, _Window(axes, (), axes), shape, vector, index_dtype, is_table)
    ]


def _dynamic_slice(c: Context, x: np.ndarray | Table, *starts: np.ndarray) -> np.ndarray:
    shape = c.result.shape
    return array_of(
        [_entry(x, flat) for flat in _whole_slice(c, starts, shape, isinstance(x, Table))], shape
    )


def _gather(c: Context, x: np.ndarray | Table, indices: np.ndarray) -> np.ndarray:
    window, shape = _Window(*c.params["dimension_numbers"]), c.result.shape
    entries = []
    for flat, is_inside in _places(
        c, window, shape, indices, c.operands[1].dtype, isinstance(x, Table)
    ):
        entries.append(_entry(x, flat))
        if c.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            fill = elementwise.constant(c.builder, c.params["fill_value"], c.result.dtype)
            entries[-1] = is_inside.choose(entries[-1], fill)
    return array_of(entries, shape)


def _updated(
    x: np.ndarray, updates: np.ndarray, places: Sequence[Scalar], combine: elementwise.Rule
) -> np.ndarray:
    entries = list(x.flat)
    for update, flat in zip(updates.flat, places, strict=True):
        for place, old in enumerate(entries):
            if flat.constant in (None, place):
                entries[place] = flat.step("int_equal", place).choose(combine(old, update), old)
    return array_of(entries, x.shape)


def _replace(_: Scalar, new: Scalar) -> Scalar:
    return new


def _dynamic_update_slice(
    c: Context, x: np.ndarray, update: np.ndarray, *starts: np.ndarray
) -> np.ndarray:
    return _updated(x, update, _whole_slice(c, starts, update.shape), _replace)


def _scatter(
    combine: str | None, c: Context, x: np.ndarray, indices: np.ndarray, updates: np.ndarray
) -> np.ndarray:
    window = _Window(*c.params["dimension_numbers"])
    drops = c.params["mode"] != lax.GatherScatterMode.CLIP
    found = _places(c, window, updates.shape, indices, c.operands[1].dtype)
    places = [is_inside.choose(flat, -1) if drops else flat for flat, is_inside in found]
    return _updated(x, updates, places, c.rule(combine) if combine else _replace)


# The first operand of these may be a table.
READS: dict[str, Callable[..., Any]] = {"dynamic_slice": _dynamic_slice, "gather": _gather}
RULES: dict[str, Callable[..., Any]] = {
    **READS,
    "dynamic_update_slice": _dynamic_update_slice,
    **{
        f"scatter{dash}{name}": functools.partial(_scatter, name)
        for name in ("add", "sub", "mul", "min", "max")
        for dash in "-_"  # The spelling depends on the version of JAX.
    },
    "scatter": functools.partial(_scatter, None),
}
