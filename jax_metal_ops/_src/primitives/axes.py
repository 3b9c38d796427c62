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


class Declaration(NamedTuple):
    """What a family declares about one operand or result."""

    name: str
    pattern: str
    role: str  # It is "input", "setting", "result" or "workspace".
    is_flagged: bool  # The attribute "has_<name>" says whether a call has it.


class Axis(NamedTuple):
    label: str  # For example "heads", or "batch.0" for the first axis of the group `*batch`.
    divides: str  # Its size divides that of the axis with this label, if this is not empty.
    is_in_group: bool
    broadcasts: bool  # It may have size 1 instead.
    is_fixed: bool  # The pattern gives its size.


NamedAxes = tuple[Axis, ...]


@functools.cache
def declarations(target: str) -> tuple[dict[str, Declaration], list[Declaration]]:
    """Gives a family's operands by name, and its results in order."""
    every = [Declaration(x.name, x.axes, x.role, x.flagged) for x in native.operands(target)]
    operands = {x.name: x for x in every if x.role in ("input", "setting")}
    return operands, [x for x in every if x.role == "result"]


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
