"""Reads the names that a kernel family gives to the axes of its operands and results.

The extension holds each family's declaration, and csrc/core/axes.h explains the notation. A call's
main array is its first operand, unless that is only a setting. Then it is the first result.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import _jax_metal_ops as native

from jax_metal_ops._src.sharding import Labels

from .op import SomeOp


class Axis(NamedTuple):
    label: str  # For example "heads", or "batch.0" for the first axis of the group `*batch`.
    divides: str  # Its size divides that of the axis with this label, if this is not empty.
    is_in_group: bool
    broadcasts: bool  # It may have size 1 instead.
    is_fixed: bool  # The pattern gives its size.


NamedAxes = tuple[Axis, ...]


@functools.cache
def declared_operands(target: str) -> dict[str, native.Operand]:
    """Gives each operand's declaration, which has its pattern in `axes`, and its `role`."""
    return {x.name: x for x in native.operands(target) if x.role in ("input", "setting")}


@functools.lru_cache(maxsize=1024)
def name_axes(
    patterns: tuple[str, ...], ranks: tuple[int, ...], along: tuple[int, ...]
) -> list[NamedAxes]:
    """Names each axis of each array. `along` lists the axes that the call works along."""
    named = native.name_axes(list(zip(patterns, ranks, strict=True)), along)
    return [tuple(map(Axis._make, axes)) for axes in named]


def split_labels(op: SomeOp, named: Sequence[NamedAxes]) -> list[Labels]:
    """Labels the axes that devices may split. Axes that must be split alike get the same label."""
    splittable = {*op.split_axes, *(axis.label for axis in named[0] if axis.is_in_group)}

    def label(axis: Axis) -> str | None:
        shared = axis.divides or axis.label
        return shared if shared in splittable and not axis.is_fixed else None

    return [tuple(map(label, axes)) for axes in named]


def is_summed(axes: NamedAxes) -> bool:
    """A result that may broadcast, or that has fewer heads, is a sum over the axes it lacks."""
    return any(axis.broadcasts or axis.divides for axis in axes)
