"""The XLA form of the pairwise ops, which stores one block of the grid at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_metal_ops._src import compat, dtypes
from jax_metal_ops._src.formulas import Formula, block_side
from jax_metal_ops._src.typing import Choice, Shape, Size

from .grid import COLUMN, ROW, Pairs, scores_in
from .ops import LineOp, PairwiseOp, Statistics, TopK

# A block's values have about this many elements. On a CPU they should stay in the cache, whereas an
# accelerator needs large blocks to repay its launches.
_ELEMENTS_ON_CPU, _ELEMENTS_ELSEWHERE = 2**20, 2**25
# A block has at least this many rows if it can, since a matrix product needs them to be fast.
# On a CPU it has twice as many, except for top-k, which is slower with fewer columns in a block.
_LEAST_ROWS = 256
_FEW_FEATURES = {(count,) for count in range(1, 9)}
_PRODUCTS = {"mul", "div", "square", "integer_pow"}


def _for_xla(op: PairwiseOp, formula: Formula, fuses_products: bool) -> Formula:
    """Writes each sum over a few features term by term. XLA then fuses it with the ops around it,
    where it would otherwise store the terms, and take several times as long.

    It also rounds each product in a softmax's scores. XLA could fuse a product with a sum in one of
    the passes and not in another, and the max would then not cancel.
    """
    scores = formula.outputs if isinstance(op, Statistics) else scores_in(formula)
    repeated = {node.results for node in formula.giving(scores).nodes if fuses_products}

    def apply(node: Any, operands: Sequence[Array]) -> Sequence[Array]:
        is_sum = node.name == "reduce_sum" and tuple(node.params["axes"]) == (0,)
        if is_sum and operands[0].shape in _FEW_FEATURES:
            return [functools.reduce(lax.add, jnp.unstack(operands[0]))]
        results = node.bind(*operands)
        if (
            node.name in _PRODUCTS
            and node.results in repeated
            and dtypes.is_float(results[0].dtype)
        ):
            # XLA cannot tell that this adds a zero.
            return [results[0] + jnp.minimum(abs(results[0]), 1) * 0]
        return results

    rewritten, gained = Formula.of(lambda *xs: formula.evaluate(xs, apply), formula.input_types)
    return formula if gained else rewritten


def _block_shape(grid: Shape, count: int, least_rows: int) -> Shape:
    """Gives a block of at most `count` pairs. Its sides divide the grid's where that costs little.

    Symbolic sizes cannot be divided, so a block then has one row, and all the columns.
    """

    def side(size: Size, most: int) -> Size:
        return block_side(size, most) if isinstance(size, int) else 1

    rows = math.prod(size if isinstance(size, int) else 1 for size in grid[:-1])
    if not isinstance(grid[COLUMN], int):
        return (*(min(size, 1) if isinstance(size, int) else 1 for size in grid[:-1]), grid[COLUMN])
    shape = [side(grid[COLUMN], count // max(min(rows, least_rows), 1))]
    for size in reversed(grid[:-1]):
        shape.insert(0, side(size, count // max(math.prod(shape), 1)))
    return tuple(shape)


def _along(
    op: PairwiseOp, pairs: Pairs, axis: int, step: int, inner: Callable[[Pairs], Sequence[Array]]
) -> Sequence[Array]:
    """Cuts one axis of the grid into blocks, and joins the results that `inner` gives for them."""
    size, place = pairs.grid[axis], pairs.rank + axis
    is_merged = isinstance(op, LineOp) and axis == COLUMN
    are_kept = [is_merged or axis in result.varies for result in op.results(pairs)]

    def block(start: Array | int, length: int) -> Sequence[Array]:
        operands = [
            lax.dynamic_slice_in_dim(x, start, length, place) if axis in varies else x
            for x, varies in zip(pairs.operands, pairs.varies, strict=True)
        ]
        grid = (*pairs.grid[:place], length, *pairs.grid[place + 1 :])
        results = inner(Pairs(pairs.formula, operands, grid))
        return op.offset(results, start) if isinstance(op, LineOp) and is_merged else results

    def take(sums: dict[int, Array], start: Array) -> tuple[dict[int, Array], dict[int, Array]]:
        results = compat.varying_alike(*block(start, step), pairs.operands[0])
        kept = {i: results[i] for i, is_kept in enumerate(are_kept) if is_kept}
        return {i: x + results[i] for i, x in sums.items()}, kept

    types = zip(op.shapes(pairs), op.results(pairs), are_kept, strict=True)
    zeros = {
        i: compat.varying_alike(jnp.zeros(shape, result.entry.dtype), pairs.operands[0])[0]
        for i, (shape, result, is_kept) in enumerate(types)
        if not is_kept
    }
    sums, stacks = lax.scan(take, zeros, jnp.arange(size // step) * step)
    joined = sums | {
        i: lax.collapse(jnp.moveaxis(x, 0, place), place, place + 2) for i, x in stacks.items()
    }
    results = [joined[i] for i in range(len(are_kept))]
    if rest := size % step:
        triples = zip(results, block(size - rest, rest), are_kept, strict=True)
        results = [
            jnp.concatenate([x, last], place) if is_kept else x + last
            for x, last, is_kept in triples
        ]
    return op.merged(results, place) if isinstance(op, LineOp) and is_merged else results


def in_blocks(
    op: PairwiseOp, pairs: Pairs, implementation: Choice, platforms: Sequence[str], is_split: bool
) -> Sequence[Array]:
    """`implementation` is that of the whole call. Unless it is "xla", the ordinary reductions may
    use their kernels on each block. If `is_split`, devices may split the batch axes, which a loop
    would then have to gather."""
    is_on_cpu = tuple(platforms) == ("cpu",)
    elements = _ELEMENTS_ON_CPU if is_on_cpu else _ELEMENTS_ELSEWHERE
    rows = _LEAST_ROWS * (2 if is_on_cpu and not isinstance(op, TopK) else 1)
    whole = pairs.grid[:ROW] if is_split else ()
    count = elements // max(op.largest_for_each_pair(pairs, pairs.formula) * math.prod(whole), 1)
    shape = *whole, *_block_shape(pairs.grid[len(whole) :], count, rows)

    formula = _for_xla(op, pairs.formula, tuple(platforms) != ("cuda",))

    def reduced(part: Pairs) -> Sequence[Array]:
        for axis, size in enumerate(part.grid, -part.rank):
            is_cut = size > shape[axis] if isinstance(size, int) else size != shape[axis]
            if is_cut and 0 not in part.grid:
                return _along(op, part, axis, shape[axis], reduced)
        return op.in_xla(part._replace(formula=formula), "xla" if implementation else None)

    return reduced(pairs)
