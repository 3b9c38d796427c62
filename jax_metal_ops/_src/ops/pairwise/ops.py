"""The four ops that all the pairwise reductions are built from. docs/ffi.md defines their kernels.

Like an operand, a result has the grid's axes first. An axis that is reduced keeps size 1, except
that top-k has its k entries there.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import compat, formulas, numerics
from jax_metal_ops._src.formulas import Formula, Function, Type, Varies, mapped, shape_along
from jax_metal_ops._src.ops import reduce, top_k
from jax_metal_ops._src.typing import Choice, Shape, Size

from .grid import BOTH, COLUMN, Pairs

INT32 = np.dtype(np.int32)


class Result(NamedTuple):
    varies: Varies
    entry: Type


@dataclasses.dataclass(frozen=True)
class PairwiseOp(abc.ABC):
    name: ClassVar[str]

    @abc.abstractmethod
    def results(self, pairs: Pairs) -> Sequence[Result]: ...

    @abc.abstractmethod
    def in_xla(self, pairs: Pairs, implementation: Choice) -> Sequence[Array]:
        """Computes the results for a grid that is small enough to store."""

    def shapes(self, pairs: Pairs) -> list[Shape]:
        return [(*shape_along(pairs.grid, v), *entry.shape) for v, entry in self.results(pairs)]

    def variation(self, pairs: Pairs) -> dict[int, Varies]:
        """Gives the axes of the grid along which each value of the formula varies."""
        slots = [slot.varies for slot in self.slots] if isinstance(self, Sum) else []
        return pairs.formula.variation([*pairs.varies, *slots])

    def largest_for_each_pair(self, pairs: Pairs, part: Formula) -> int:
        """Finds the size of the largest value that a part of the formula computes for each pair."""
        varies = self.variation(pairs)
        values = [
            *part.outputs,
            *(i for node in part.nodes for i in node.results if varies[i] >= BOTH),
        ]
        sizes = (part.types[i].size for i in values)
        return max((size for size in sizes if isinstance(size, int) and size), default=1)


@dataclasses.dataclass(frozen=True)
class Sum(PairwiseOp):
    """Sums floats. This one op also gives all the derivatives of a sum, and matrix products.

    The formula gives a scalar, and is linear in some further inputs, its *slots*. A result is the
    gradient, with respect to one slot, of the formula's sum over the whole grid. For example, the
    row sums of f come from the formula `u * f`, with a slot `u` that varies along the rows.

    Transposing the op then only trades some operands for slots. And XLA sees a whole block of pairs
    when it takes the gradient, so it can use a matrix product or a scatter where one fits.
    """

    name = "pairwise_sum"
    slots: tuple[Result, ...]

    def results(self, pairs: Pairs) -> Sequence[Result]:
        return self.slots

    def in_xla(self, pairs: Pairs, implementation: Choice) -> Sequence[Array]:
        def gradients(*operands: Array) -> Sequence[Array]:
            def total(*slots: Array) -> list[Array]:
                return [mapped(pairs.formula, [*operands, *slots], pairs.grid)[0].sum()]

            types = [
                Type(shape, slot.entry.dtype)
                for shape, slot in zip(self.shapes(pairs), self.slots, strict=True)
            ]
            return _gradients(total, types, operands, pairs.entry.dtype)

        return formulas.guarded(gradients, *pairs.operands)

    def terms(self, pairs: Pairs) -> Function:
        """Gives the function whose sums are the results. It takes the entries of the operands."""

        def of_entries(*entries: Array) -> Sequence[Array]:
            linear, types = (
                functools.partial(pairs.formula, *entries),
                [s.entry for s in self.slots],
            )
            return _gradients(linear, types, entries, pairs.entry.dtype)

        return of_entries


def _gradients(
    linear: Function, types: Sequence[Type], operands: Sequence[Array], dtype: np.dtype
) -> Sequence[Array]:
    # Within a shard_map, a slot that seemed the same on all devices would be summed over them.
    arrays = jnp.ones((), dtype), *(jnp.zeros(*each) for each in types)
    one, *slots = compat.varying_as(arrays, operands)
    return jax.linear_transpose(lambda *xs: compat.varying_alike(*linear(*xs), one)[0], *slots)(one)


@dataclasses.dataclass(frozen=True)
class LineOp(PairwiseOp):
    """Reduces each entry of the formula's result along the columns."""

    is_indexed: ClassVar[bool] = False  # Its second result holds the positions of columns.
    result_count: ClassVar[int] = 2

    def slots(self, pairs: Pairs) -> Size:
        """Gives the size of the results' last grid axis."""
        return 1

    def results(self, pairs: Pairs) -> Sequence[Result]:
        varies, entry = frozenset(range(-pairs.rank, COLUMN)), pairs.entry
        second = entry._replace(dtype=INT32) if self.is_indexed else entry
        return [Result(varies, entry), Result(varies, second)][: self.result_count]

    def shapes(self, pairs: Pairs) -> list[Shape]:
        return [(*pairs.grid[:-1], self.slots(pairs), *pairs.entry.shape)] * self.result_count

    def in_xla(self, pairs: Pairs, implementation: Choice) -> Sequence[Array]:
        return self.of_stored(pairs.to_array(), pairs.rank - 1, implementation)

    @abc.abstractmethod
    def of_stored(self, x: Array, axis: int, implementation: Choice) -> Sequence[Array]: ...

    def merged(self, parts: Sequence[Array], axis: int) -> Sequence[Array]:
        """Merges the results for several runs of columns, which lie in order along the axis."""
        values, *rest = self.of_stored(parts[0], axis, "xla")
        return [values, *(jnp.take_along_axis(parts[1], x, axis, mode="clip") for x in rest)]

    def offset(self, results: Sequence[Array], first_column: Array | Size) -> list[Array]:
        """Adjusts the results for a run of columns that does not start at 0."""
        if not self.is_indexed:
            return list(results)
        return [results[0], results[1] + jnp.asarray(first_column, INT32)]


@dataclasses.dataclass(frozen=True)
class IntegerSum(LineOp):
    name, result_count = "pairwise_sum", 1

    def of_stored(self, x: Array, axis: int, implementation: Choice) -> Sequence[Array]:
        return [jnp.sum(x, axis, x.dtype, keepdims=True)]


@dataclasses.dataclass(frozen=True)
class Statistics(LineOp):
    """Gives the max, and the sum of the exponentials of the entries less that max."""

    name = "pairwise_statistics"

    def of_stored(self, x: Array, axis: int, implementation: Choice) -> Sequence[Array]:
        lines = reduce.Lines(x, None, (axis,), implementation, keepdims=True)
        both = lines.reduce(reduce.STATISTICS, x.dtype)
        return [both[..., 0], both[..., 1]]

    def merged(self, parts: Sequence[Array], axis: int) -> Sequence[Array]:
        return merged_statistics(parts[0], parts[1], (axis,))


def merged_statistics(maxima: Array, totals: Array, axes: tuple[int, ...]) -> list[Array]:
    maxima = lax.stop_gradient(maxima)
    line_max = numerics.best(maxima, None, axes)
    rescaled = totals * jnp.exp(maxima - numerics.finite(line_max))
    return [line_max, numerics.fenced_sum(rescaled, axes, keepdims=True)]


@dataclasses.dataclass(frozen=True)
class Max(LineOp):
    name, is_indexed = "pairwise_max", True

    def of_stored(self, x: Array, axis: int, implementation: Choice) -> Sequence[Array]:
        lines = reduce.Lines(x, None, (axis,), implementation, keepdims=True)
        return lines.results(reduce.MAX_WITH_INDEX, x.dtype, INT32)


@dataclasses.dataclass(frozen=True)
class TopK(LineOp):
    name, is_indexed = "pairwise_top_k", True
    k: Size

    def slots(self, pairs: Pairs) -> Size:
        return _at_most(self.k, pairs.grid[COLUMN])

    def of_stored(self, x: Array, axis: int, implementation: Choice) -> Sequence[Array]:
        return top_k.top_k(x, _at_most(self.k, x.shape[axis]), axis, implementation)


def _at_most(k: Size, length: Size) -> Size:
    """A block or a shard may have fewer columns than k."""
    return min(k, length) if isinstance(length, int) else k
