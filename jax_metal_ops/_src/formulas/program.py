"""Encodes a program as docs/ffi.md defines it, and packs its inputs into words."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import _jax_metal_ops as native
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.typing import Shape

from .builder import STEPS, Builder, Unsupported, too_large
from .graph import Type

# The inputs of this group are the same for every evaluation, and may be read as tables.
SHARED = 2


class Program(NamedTuple):
    encoded: np.ndarray
    word: np.dtype  # Each field takes one unsigned integer of this dtype.
    real: np.dtype  # Its floats have this dtype.
    result: np.dtype
    factors: Sequence[float]  # Each result is still to be multiplied by its factor.
    # For each group, this lists the inputs that fill its words, in order. Each is given by its
    # number, and the places of the entries that are needed.
    layouts: Mapping[int, Sequence[tuple[int, Sequence[int]]]]

    def width(self, group: int) -> int:
        """Counts the words of a group. An operand has at least one, even if none is read."""
        return max(sum(len(places) for _, places in self.layouts[group]), 1)

    def pack(self, group: int, inputs: Sequence[Array], leading: Shape) -> Array:
        """Packs a group's words along a last axis. Each input broadcasts to `leading`."""
        parts = []
        for number, places in self.layouts[group]:
            x = inputs[number]
            x = x.reshape(*x.shape[: len(leading)], Type.of(x, len(leading)).size)
            x = x if len(places) == x.shape[-1] else x[..., np.array(places)]
            parts.append(jnp.broadcast_to(self._widened(x), (*leading, len(places))))
        if not parts:
            return jnp.zeros((*leading, 1), self.word)
        if len({x.dtype for x in parts}) > 1:
            parts = [self._as_words(x) for x in parts]
        return jnp.concatenate(parts, -1)

    def _widened(self, x: Array) -> Array:
        if x.dtype == np.bool_:
            return -x.astype(f"i{self.word.itemsize}")
        if not dtypes.is_float(x.dtype):
            return x.astype(f"{x.dtype.kind}{self.word.itemsize}")
        x = x.astype(self.real)
        return x if self.real.itemsize == self.word.itemsize else self._as_words(x)

    def _as_words(self, x: Array) -> Array:
        # XLA scrambles the entries when it folds a bitcast of a constant that has been gathered.
        return (
            dtypes.bits_of(lax.optimization_barrier(x)) if dtypes.is_float(x.dtype) else x
        ).astype(self.word)


def in_order(builder: Builder, results: Sequence[int]) -> list[int]:
    """Lists the steps that the results need, each soon after its operands.

    The operand with the longest history goes first, so few values are ever waiting to be used.
    """
    depths: list[int] = []
    for statement in builder.statements:
        depths.append(1 + max((depths[i] for i in statement.operands), default=0))
    order: dict[int, None] = {}
    stack = list(reversed(results))
    while stack:
        waiting = [i for i in builder.statements[stack[-1]].operands if i not in order]
        if waiting:
            stack.append(max(waiting, key=depths.__getitem__))
        else:
            order[stack.pop()] = None
    return list(order)


def encode(
    builder: Builder,
    order: Sequence[int],
    results: Sequence[int],
    fields: Mapping[Any, tuple[int, int]],
    tables: Mapping[Any, tuple[int, int]],
) -> np.ndarray:
    """`fields` gives the group and the word of each input's entries, and `tables` the start and the
    size of each input that is read at an index."""
    place_of = {index: place for place, index in enumerate(order)}
    encoded = [builder.int_bits, builder.float_bits, len(results), *(place_of[i] for i in results)]
    for name, operands, detail in (builder.statements[i] for i in order):
        kind = name.partition("_")[2]
        known = (
            [detail]
            if kind == "constant"
            else {"input": fields, "read": tables}.get(kind, {}).get(detail, ())
        )
        encoded += [STEPS[name][0], *(place_of[i] for i in operands), *known, 0, 0, 0][:4]
    return np.array(encoded, np.int64)


def assemble(
    builder: Builder,
    results: Sequence[int],
    factors: Sequence[float],
    types: Sequence[Type],
    groups: Sequence[int],
) -> Program:
    order = in_order(builder, results)
    statements = [builder.statements[i] for i in order]
    if len(results) > native.max_formula_results:
        raise Unsupported(f"a formula with more than {native.max_formula_results} results")

    used = sorted({s.detail for s in statements if s.name.endswith("_input")})
    layouts: dict[int, list[tuple[int, Sequence[int]]]] = {group: [] for group in range(SHARED + 1)}
    fields: dict[Any, tuple[int, int]] = {}
    ends = dict.fromkeys(layouts, 0)
    for number, entries in itertools.groupby(used, lambda entry: entry[0]):
        group, places = groups[number], [place for _, place in entries]
        layouts[group].append((number, places))
        fields |= {(number, place): (group, ends[group] + i) for i, place in enumerate(places)}
        ends[group] += len(places)
    if max(ends.values()) > native.max_formula_fields:
        raise Unsupported(f"a formula that reads more than {native.max_formula_fields} features")
    if len(order) > native.max_formula_steps:
        raise too_large()

    tables: dict[Any, tuple[int, int]] = {}
    for number in sorted({s.detail for s in statements if s.name.endswith("_read")}):
        tables[number] = ends[SHARED], types[number].size
        layouts[SHARED].append((number, range(types[number].size)))
        ends[SHARED] += types[number].size

    word, real = np.dtype(f"u{builder.int_bits // 8}"), np.dtype(f"f{builder.float_bits // 8}")
    is_float = STEPS[builder.statements[results[0]].name][1].result == "f"
    result = real if is_float else np.dtype(f"i{word.itemsize}")
    return Program(
        encode(builder, order, results, fields, tables), word, real, result, factors, layouts
    )
