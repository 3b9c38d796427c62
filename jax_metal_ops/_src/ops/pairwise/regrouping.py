"""Rewrites a call as one on a grid of another shape, which runs better."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_metal_ops._src import arguments
from jax_metal_ops._src.formulas import Type, Varies, shape_along, summed_to
from jax_metal_ops._src.typing import Shape

from .grid import COLUMN, ROW, Pairs
from .ops import INT32, LineOp, PairwiseOp, Sum

Run = Callable[[PairwiseOp, Pairs], Sequence[Array]]
Groups = list[list[int]]  # For each axis of a new grid, this lists the old axes that it joins.

# An operand with a larger entry is never repeated for each row, since it is probably a table.
_SMALL_ENTRY = 64


def _with_axes(op: PairwiseOp, new_axes: Callable[[Varies], Varies]) -> PairwiseOp:
    if not isinstance(op, Sum):
        return op
    return Sum(tuple(slot._replace(varies=new_axes(slot.varies)) for slot in op.slots))


def groups_of(op: PairwiseOp, pairs: Pairs) -> Groups:
    """Lets a batch axis join the rows if only they vary along it, as under vmap over queries.

    All its entries then share each load of a column, and one gradient for the columns. Likewise, a
    batch axis may join the columns of a sum.
    """
    every = [*pairs.varies, *(result.varies for result in op.results(pairs))]
    sides = {ROW: [ROW], COLUMN: [COLUMN]}

    def may_join(axis: int, side: int) -> bool:
        other_side = sides[ROW if side == COLUMN else COLUMN]
        if any(axis in own and own.intersection(other_side) for own in every):
            return False
        # If a side has one point, its operands look shared.
        shared = zip(pairs.operands, pairs.varies, strict=True)
        sizes = [
            Type.of(x, pairs.rank).size for x, own in shared if axis in own and side not in own
        ]
        are_small = arguments.is_static(sizes) and all(size <= _SMALL_ENTRY for size in sizes)
        return not sizes or (pairs.grid[side] == 1 and are_small)

    batch: Groups = []
    for axis in range(ROW - 1, -pairs.rank - 1, -1):
        allowed = (ROW, COLUMN) if isinstance(op, Sum) else (ROW,)
        if side := next((side for side in allowed if may_join(axis, side)), None):
            sides[side].insert(0, axis)
        else:
            batch.insert(0, [axis])
    return [*batch, sides[ROW], sides[COLUMN]]


def joined(op: PairwiseOp, pairs: Pairs, groups: Groups, run: Run) -> list[Array]:
    """Runs the op on the grid that has one axis for each group."""
    rank, old = pairs.rank, pairs.grid
    grid = tuple(math.prod(old[axis] for axis in group) for group in groups)
    order = [rank + axis for group in groups for axis in group]

    def new_axes(varies: Varies) -> Varies:
        return frozenset(i for i, group in enumerate(groups, -len(groups)) if varies & {*group})

    def spread(varies: Varies) -> Shape:
        return shape_along(old, frozenset(axis for i in new_axes(varies) for axis in groups[i]))

    def fold(x: Array, varies: Varies) -> Array:
        entry = x.shape[rank:]
        x = jnp.moveaxis(jnp.broadcast_to(x, (*spread(varies), *entry)), order, range(rank))
        return x.reshape(*shape_along(grid, new_axes(varies)), *entry)

    def unfold(x: Array, varies: Varies, shape: Shape) -> Array:
        sizes = spread(varies) if isinstance(op, Sum) else shape
        x = x.reshape(*(sizes[axis] for axis in order), *shape[rank:])
        return summed_to(jnp.moveaxis(x, range(rank), order), shape)

    operands = list(map(fold, pairs.operands, pairs.varies))
    results = run(_with_axes(op, new_axes), Pairs(pairs.formula, operands, grid))
    return list(map(unfold, results, (each.varies for each in op.results(pairs)), op.shapes(pairs)))


def in_parts(op: PairwiseOp, pairs: Pairs, parts: tuple[int, int], run: Run) -> Sequence[Array]:
    """Cuts the rows and the columns into these numbers of parts, along two new batch axes.

    XLA can split batch axes over the devices by itself, so this serves where we cannot learn how
    the points are sharded.
    """
    at = pairs.rank - 2

    def cut(shape: Shape) -> Shape:
        counts = [1 if size == 1 else n for size, n in zip(shape[at : at + 2], parts, strict=True)]
        return (
            *shape[:at],
            counts[0],
            shape[at] // counts[0],
            counts[1],
            shape[at + 1] // counts[1],
            *shape[at + 2 :],
        )

    def new_axes(varies: Varies) -> Varies:
        return frozenset(axis - 2 for axis in varies) | (varies & {ROW, COLUMN})

    operands = [jnp.swapaxes(x.reshape(cut(x.shape)), at + 1, at + 2) for x in pairs.operands]
    *batch, row_parts, rows, column_parts, columns = cut(pairs.grid)
    grid = *batch, row_parts, column_parts, rows, columns
    results = run(_with_axes(op, new_axes), Pairs(pairs.formula, operands, grid))
    if isinstance(op, LineOp):
        results = op.offset(
            results, lax.broadcasted_iota(INT32, results[0].shape, at + 1) * columns
        )
    whole = [
        lax.collapse(lax.collapse(jnp.swapaxes(x, at + 1, at + 2), at + 2, at + 4), at, at + 2)
        for x in results
    ]
    return op.merged(whole, at + 1) if isinstance(op, LineOp) and column_parts > 1 else whole
