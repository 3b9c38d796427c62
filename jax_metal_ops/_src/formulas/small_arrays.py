"""Translates the primitives that rearrange or reduce the small arrays within a formula.

Such an array is a NumPy array of scalars, so NumPy does the rearranging.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import elementwise
from .builder import Builder, Scalar, Unsupported
from .graph import Type


class Context(NamedTuple):
    """What a rule knows about its node."""

    builder: Builder
    params: Mapping[str, Any]
    operands: Sequence[Type]
    result: Type

    def rule(self, name: str, dtype: np.dtype | None = None) -> elementwise.Rule:
        """Gives an elementwise rule, by default for the result's dtype."""
        dtype = self.result.dtype if dtype is None else dtype
        if (rule := elementwise.rule_for(self.builder, name, [dtype])) is None:
            raise Unsupported(f"{name} of {dtype}")
        return rule


def each(function: Callable[..., Scalar], *arrays: np.ndarray) -> np.ndarray:
    """Applies a function to every element of some arrays, which broadcast together."""
    together = np.broadcast(*arrays)
    return array_of([function(*scalars) for scalars in together], together.shape)


def array_of(scalars: Sequence[Scalar], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(scalars, object, len(scalars)).reshape(shape)


def constants(builder: Builder, values: np.ndarray) -> np.ndarray:
    return each(lambda x: elementwise.constant(builder, x, values.dtype), values)


def _lines(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    length = math.prod(x.shape[axis] for axis in axes)
    if length == 0:
        raise Unsupported("an empty array inside a formula")
    return np.moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, length)


def _folded(c: Context, name: str, x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    rule = c.rule(name)
    return array_of([functools.reduce(rule, line) for line in _lines(x, axes)], c.result.shape)


def _position(comparison: str, c: Context, x: np.ndarray) -> np.ndarray:
    """The first of the best entries wins, and NaN is better than any number."""
    is_no_better, equals = (c.rule(name, c.operands[0].dtype) for name in (comparison, "eq"))

    def of_line(line: np.ndarray) -> Scalar:
        best, position = line[0], c.builder.integer(0)
        for place, entry in enumerate(line[1:], 1):
            stays = is_no_better(entry, best)
            if entry.is_float:
                stays = equals(best, best).choose(stays, -1)
            best, position = stays.choose(best, entry), stays.choose(position, place)
        return position

    return array_of([of_line(line) for line in _lines(x, c.params["axes"])], c.result.shape)


def _reduction(name: str) -> Callable[..., np.ndarray]:
    return lambda c, x: _folded(c, name, x, c.params["axes"])


def _cumulative(name: str) -> Callable[..., np.ndarray]:
    def rule(c: Context, x: np.ndarray) -> np.ndarray:
        axis, step = c.params["axis"], -1 if c.params["reverse"] else 1
        slices = (np.asarray(x.take(i, axis), object) for i in range(x.shape[axis])[::step])
        totals = itertools.accumulate(slices, functools.partial(each, c.rule(name)))
        return np.stack(list(totals)[::step], axis)

    return rule


def _dot_general(c: Context, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def arranged(side: int, x: np.ndarray) -> np.ndarray:
        summed, batch = (list(axes[side]) for axes in c.params["dimension_numbers"])
        x = each(lambda v: elementwise.converted(v, c.operands[side].dtype, c.result.dtype), x)
        free = [axis for axis in range(x.ndim) if axis not in summed + batch]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return np.expand_dims(x.transpose(batch + free + summed).reshape(sizes), 2 - side)

    return _folded(c, "add", each(c.rule("mul"), arranged(0, a), arranged(1, b)), [3])


def _broadcast_in_dim(c: Context, x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(c.params["broadcast_dimensions"], x.shape, strict=True))
    shape = c.result.shape
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _slice(c: Context, x: np.ndarray) -> np.ndarray:
    starts, limits = c.params["start_indices"], c.params["limit_indices"]
    return np.asarray(x[tuple(map(slice, starts, limits, c.params["strides"] or [1] * x.ndim))])


def _pad(c: Context, x: np.ndarray, padding: np.ndarray) -> np.ndarray:
    padded = np.full(c.result.shape, padding.item(), object)
    for index in np.ndindex(x.shape):
        steps = zip(index, c.params["padding_config"], strict=True)
        place = tuple(low + i * (between + 1) for i, (low, _, between) in steps)
        if all(0 <= i < size for i, size in zip(place, c.result.shape, strict=True)):
            padded[place] = x[index]
    return padded


def _iota(c: Context) -> np.ndarray:
    return constants(
        c.builder, np.indices(c.result.shape)[c.params["dimension"]].astype(c.result.dtype)
    )


def _zeros(c: Context) -> np.ndarray:
    return constants(c.builder, np.zeros(*c.result))


def _reshape(c: Context, x: np.ndarray) -> np.ndarray:
    return x.transpose(c.params["dimensions"] or range(x.ndim)).reshape(c.result.shape)


RULES: dict[str, Callable[..., Any]] = {
    **{f"reduce_{name}": _reduction(name) for name in ("max", "min", "and", "or", "xor")},
    **{f"cum{name}": _cumulative(name) for name in ("max", "min")},
    "reduce_sum": _reduction("add"),
    "reduce_prod": _reduction("mul"),
    "argmax": functools.partial(_position, "le"),
    "argmin": functools.partial(_position, "ge"),
    "cumsum": _cumulative("add"),
    "cumprod": _cumulative("mul"),
    "dot_general": _dot_general,
    "constant": lambda c: constants(c.builder, c.params["value"]),
    "iota": _iota,
    **dict.fromkeys(("empty", "empty2"), _zeros),
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": lambda c, x: x.reshape(c.result.shape),
    "transpose": lambda c, x: x.transpose(c.params["permutation"]),
    "rev": lambda c, x: np.flip(x, c.params["dimensions"]),
    "slice": _slice,
    "pad": _pad,
    "tile": lambda c, x: np.tile(x, c.params["reps"]),
    "concatenate": lambda c, *xs: np.concatenate(xs, c.params["dimension"]),
    "stack": lambda c, *xs: np.stack(xs, c.params["axis"]),
    "unstack": lambda c, x: list(np.moveaxis(x, c.params["axis"], 0)),
    "split": lambda c, x: np.split(x, np.cumsum(c.params["sizes"])[:-1], c.params["axis"]),
}
