"""Runs the XLA form on one block of queries at a time, so that its memory stays linear."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat
from jax_metal_ops._src.formulas import block_side
from jax_metal_ops._src.typing import Shape

# A block has about this many scores. On a CPU they should stay in the cache, whereas an accelerator
# needs large blocks to repay its launches.
_SCORES_ON_CPU, _SCORES_ELSEWHERE = 2**21, 2**26
# With fewer queries than this, reading the keys and values would take longer than the products.
_LEAST_QUERIES = 64
# These operands have an axis for the queries, unless they broadcast along it.
_QUERY_AXES = {
    **dict.fromkeys(("query", "output", "cotangent"), -3),
    **dict.fromkeys(("scale", "bias", "mask", "dropout", "query_floats", "query_ints"), -2),
    **dict.fromkeys(("statistics", "residual_cotangent"), -2),
}


def _block_size(scores: Shape) -> int:
    queries, per_query = scores[-2], math.prod((*scores[:-2], scores[-1]))
    room = _SCORES_ON_CPU if jax.default_backend() == "cpu" else _SCORES_ELSEWHERE
    return block_side(queries, max(room // max(per_query, 1), _LEAST_QUERIES))


def over_queries(
    function: Callable[[Any, Any], Sequence[Array]],
    operands: Any,
    scores: Shape,
    axes: Sequence[int | None],
) -> list[Array]:
    """Calls `function(first, operands)` for each block, whose first query has the number `first`.

    Each result is joined along its axis in `axes`, or is summed if that is None.
    """
    queries = scores[-2]
    if not arguments.is_static(scores) or queries == 0 or (size := _block_size(scores)) == queries:
        return list(function(0, operands))
    leaves = jax.tree.leaves(operands)

    def block(first: Any, count: int) -> list[Array]:
        def part(path: Sequence[Any], x: Array) -> Array:
            axis = _QUERY_AXES.get(path[-1].name)
            return (
                x
                if axis is None or x.shape[axis] == 1
                else lax.dynamic_slice_in_dim(x, first, count, x.ndim + axis)
            )

        results = function(first, jax.tree_util.tree_map_with_path(part, operands))
        return compat.varying_as(results, leaves)

    def joined(results: Sequence[Array], first: Any, count: int = size) -> list[Array]:
        parts = jax.checkpoint(block, static_argnums=1)(first, count)
        return [
            x + part
            if axis is None
            else lax.dynamic_update_slice_in_dim(x, part, first, x.ndim + axis)
            for x, part, axis in zip(results, parts, axes, strict=True)
        ]

    def zeros(part: Any, axis: int | None) -> Array:
        shape = [queries if i == axis else n for i, n in enumerate(part.shape, -part.ndim)]
        return compat.varying_alike(jnp.zeros(shape, part.dtype), *leaves)[0]

    results = list(map(zeros, jax.eval_shape(lambda: block(np.int32(0), size)), axes))
    firsts = jnp.arange(queries // size, dtype=np.int32) * size
    results, _ = lax.scan(lambda results, first: (joined(results, first), None), results, firsts)
    rest = queries % size
    return joined(results, np.int32(queries - rest), rest) if rest else results
