"""The derivative of a max or a top-k, which involves only the pairs that were selected."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, mlir

from jax_metal_ops._src import arguments, compat, formulas, numerics, primitives, sharding
from jax_metal_ops._src.formulas import mapped, variation
from jax_metal_ops._src.typing import Aval, Context, Dims, Tangent, Value, Values

from .grid import COLUMN, Pairs


def tangent(pairs: Pairs, dots: Sequence[Array | None], positions: Array, result: Aval) -> Array:
    """Evaluates the formula again at the selected pairs, in plain JAX, for JAX to differentiate."""
    rank, (shape, _) = pairs.rank, pairs.entry
    count = math.prod(shape)

    def at_selected(positions: Array, *operands: Array) -> list[Array]:
        # Each entry of the formula's result has columns of its own.
        columns = positions.reshape(*positions.shape[: rank - 1], positions.shape[rank - 1] * count)
        taken = [_taken(x, columns) if COLUMN in variation(x, rank) else x for x in operands]
        [values] = formulas.guarded(lambda *xs: mapped(pairs.formula, xs, columns.shape), *taken)
        values = values.reshape(*positions.shape[:rank], count, count)
        return [jnp.diagonal(values, 0, -2, -1).reshape(positions.shape)]

    operands = [positions, *pairs.operands]
    return primitives.tangents_by_jax(at_selected, operands, [None, *dots], [result])[0]


def _taken(x: Array, columns: Array) -> Array:
    index = jnp.expand_dims(columns, range(columns.ndim, x.ndim))
    taken = jnp.take_along_axis(x, index, columns.ndim - 1, mode="promise_in_bounds")
    apart = tuple(size != 1 for size in x.shape[: columns.ndim - 1])
    taken, columns = compat.varying_alike(taken, columns)
    return _repeats_p.bind(taken, columns, apart=(*apart, False), is_cotangent=False)


def _gathered_at_last(x: Array, columns: Array, apart: Sequence[bool]) -> Array:
    """Moves the sum of the entries that have the same column into one of them, and zeros the rest.

    Entries that differ along an axis that is marked `apart` have different columns.
    """
    order = sorted(range(columns.ndim), key=lambda axis: not apart[axis])
    order += range(columns.ndim, x.ndim)
    groups = math.prod(
        size for size, is_apart in zip(columns.shape, apart, strict=True) if is_apart
    )
    keys = columns.transpose(order[: columns.ndim]).reshape(groups, -1)
    moved = x.transpose(order)
    keys, places = lax.sort_key_val(keys, lax.broadcasted_iota(np.int32, keys.shape, 1))
    group, size = lax.broadcasted_iota(np.int32, keys.shape, 0), keys.shape[1]
    sums = moved.reshape(*keys.shape, -1)[group, places]

    def add_earlier(sums: Array, distance: Array) -> tuple[Array, None]:
        is_same = (jnp.roll(keys, distance, 1) == keys) & (lax.iota(np.int32, size) >= distance)
        return sums + numerics.masked(is_same[..., None], jnp.roll(sums, distance, 1)), None

    distances = jnp.left_shift(1, lax.iota(np.int32, (size - 1).bit_length()))
    sums, _ = lax.scan(add_earlier, sums, distances)
    is_last = (jnp.roll(keys, -1, 1) != keys).at[:, -1].set(True)
    sums = numerics.masked(is_last[..., None], sums)
    placed = jnp.zeros_like(sums).at[group, places].set(sums, unique_indices=True)
    return placed.reshape(moved.shape).transpose(np.argsort(order))


def _lower(
    ctx: Context, x: Value, columns: Value, *, apart: Sequence[bool], is_cotangent: bool
) -> Values:
    aval = compat.operand_types(ctx)[0]
    is_plain = arguments.is_static(aval.shape) and aval.size > 0
    if not (is_cotangent and is_plain and "cuda" in compat.platforms_of(ctx)):
        return [x]
    gather = functools.partial(_gathered_at_last, apart=apart)
    return mlir.lower_fun(gather, False)(ctx, x, columns)


def _batch(
    arrays: Sequence[Array], dims: Dims, *, apart: Sequence[bool], is_cotangent: bool
) -> tuple[Array, int]:
    operands = sharding.all_mapped(arrays, dims)
    return _repeats_p.bind(*operands, apart=(True, *apart), is_cotangent=is_cotangent), 0


def _transpose(
    cotangent: Tangent, _: object, columns: Array, *, apart: Sequence[bool], is_cotangent: bool
) -> list[Tangent | None]:
    if not isinstance(cotangent, ad.Zero):
        cotangent = _repeats_p.bind(cotangent, columns, apart=apart, is_cotangent=not is_cotangent)
    return [cotangent, None]


# This marks entries that were gathered, and that may repeat a column. Their cotangents are then
# scattered, which a GPU does by atomic sums in no fixed order. So on a GPU the mark's transpose
# adds them up first, and leaves the scatter one term for each column. The gradient's bits repeat.
_repeats_p = primitives.define_primitive(
    "repeats", primitives.first_operand, primitives.first_operand, _batch, _transpose, lower=_lower
)
ad.defjvp(
    _repeats_p, lambda dot, _, columns, **params: _repeats_p.bind(dot, columns, **params), None
)
