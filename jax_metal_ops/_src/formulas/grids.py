"""Maps a function of entries over a grid, such as that of the pairs or of attention's scores.

Each operand has the grid's axes first, with size 1 along those where it does not vary. The rest of
its shape is that of its *entry*, which is what the function sees.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_metal_ops._src import numerics
from jax_metal_ops._src.typing import Shape

Varies = frozenset[int]  # These are axes of the grid, counted from the end.
Function = Callable[..., Sequence[Array]]


def variation(x: Any, rank: int) -> Varies:
    return frozenset(axis for axis in range(-rank, 0) if x.shape[rank + axis] != 1)


def shape_along(grid: Shape, varies: Varies) -> Shape:
    return tuple(size if axis in varies else 1 for axis, size in enumerate(grid, -len(grid)))


def block_side(size: int, most: int) -> int:
    """Gives the length of the blocks that cut an axis, which is at most `most`. It prefers one that
    divides the axis, since a shorter last block would be compiled apart."""
    fewest = max(-(-size // max(most, 1)), 1)
    counts = range(fewest, fewest + min(fewest, 256))
    return size // next((count for count in counts if size % count == 0), fewest)


def shared(x: Array, rank: int) -> Array:
    return jnp.expand_dims(x, range(rank))


def summed_to(x: Array, shape: Shape) -> Array:
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return numerics.fenced_sum(x, axes, keepdims=True) if axes else x


def mapped(
    function: Function, operands: Sequence[Array], grid: Shape, varies: Sequence[Varies] = ()
) -> list[Array]:
    """Applies a function of entries all over a grid. An axis of size 1 is mapped too, if `varies`
    lists it for an operand."""
    rank = len(grid)
    varies = varies or [variation(x, rank) for x in operands]
    axes = [a for a in range(-rank, 0) if grid[a] != 1 or any(a in own for own in varies)]
    for axis in reversed(axes):
        in_axes = [0 if axis in own else None for own in varies]
        function = jax.vmap(function, in_axes, axis_size=grid[axis])
    squeezed = (
        lax.squeeze(x, [rank + a for a in range(-rank, 0) if a not in own])
        for x, own in zip(operands, varies, strict=True)
    )
    unmapped = [rank + a for a in range(-rank, 0) if a not in axes]
    return [jnp.expand_dims(x, unmapped) for x in function(*squeezed)]
