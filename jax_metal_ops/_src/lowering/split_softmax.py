"""Softmax and its tangent map, for lines that are split over devices.

A kernel finds each part's statistics, the devices merge them, and XLA has the elementwise rest.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.dtypes import arithmetic
from jax_metal_ops._src.core.rounding import less_peak, widened
from jax_metal_ops._src.core.shards import Shard
from jax_metal_ops._src.lowering import portable
from jax_metal_ops._src.lowering.split_reduce import merge_statistics
from jax_metal_ops._src.primitives import reduce_primitive
from jax_metal_ops._src.sides import Sides, keep


def _own_sides(shard: Shard, sides: Sides) -> Sides:
    """The lengths count from the start of the whole row, so they become part of the mask."""
    if sides.lengths is not None:
        sides = sides._replace(lengths=sides.lengths - shard.number(-1) * shard.shape[-1])
    return Sides(sides.live(shard.shape), sides.scale)


def _normalized(
    shard: Shard, x: Array, sides: Sides, op: str, axes: Axes, implementation: str | None
) -> Array:
    wide = arithmetic(x.dtype)
    z = x if sides.scale is None else widened(x) * sides.scale
    [statistics] = reduce_primitive.reduce(
        z, sides.mask, "softmax_statistics", axes, [wide], implementation
    )
    merged = merge_statistics(statistics, shard.across(axes))
    peak, total = (jnp.expand_dims(v, axes) for v in merged)
    z = less_peak(z, peak)
    if op == "softmax":
        return keep(sides.mask, jnp.exp(z) / total)
    return keep(sides.mask, z - jnp.log(total), -np.inf)


def softmax(
    kernel: Callable[..., list[Array]], shard: Shard, x: Array, sides: Sides, **params: Any
) -> list[Array]:
    if not shard.across(params["axes"]):
        return kernel([x], sides)
    return [_normalized(shard, x, _own_sides(shard, sides), **params).astype(x.dtype)]


def tangent(
    kernel: Callable[..., list[Array]],
    shard: Shard,
    x: Array,
    g: Array,
    sides: Sides,
    *,
    op: str,
    axes: Axes,
    implementation: str | None,
) -> list[Array]:
    if not (names := shard.across(axes)):
        return kernel([x, g], sides)
    sides = _own_sides(shard, sides)
    if op != "softmax_tangent":
        x = _normalized(shard, x, sides, "softmax", axes, implementation)
    merge = functools.partial(lax.psum, axis_name=names)
    return [portable.tangent_at(x, g, sides, op, axes, merge)]
