"""Turns the arguments of softmax and log_softmax into the primitive's operands."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.core import arguments, compat, dtypes, transfers
from jax_metal_ops._src.core.arguments import Axes, Axis, resolve_axes, with_mask
from jax_metal_ops._src.core.implementations import check_implementation
from jax_metal_ops._src.primitives import softmax_primitives
from jax_metal_ops._src.sides import Sides


def _causal_lengths(op: str, shape: tuple[int, ...], axes: Axes) -> Array:
    if len(shape) < 2:
        raise ValueError(f"{op}: is_causal needs at least two dimensions; got shape {shape}")
    if axes != (len(shape) - 1,):
        raise ValueError(f"{op}: is_causal needs the last axis; got axes {axes} of shape {shape}")
    rows = (1,) * (len(shape) - 2) + (shape[-2], 1)
    return lax.broadcasted_iota(np.int32, rows, len(shape) - 2) + 1


def _scale_operand(op: str, scale: Array, ndim: int, dtype: np.dtype) -> Array:
    if scale.shape != ():
        raise ValueError(f"{op}: scale must be a scalar; got shape {scale.shape}")
    if dtypes.is_complex(scale.dtype):
        raise TypeError(f"{op}: scale must be real; got dtype {scale.dtype}")
    return lax.broadcast_to_rank(scale.astype(jnp.finfo(dtypes.arithmetic(dtype)).dtype), ndim)


def _below_peak(x: Array, live: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """Subtracts the peak in integers, whose differences a float might not hold."""
    peak = jnp.max(x, axes, keepdims=True, initial=np.iinfo(x.dtype).min, where=live)
    return -lax.bitcast_convert_type(peak - x, np.dtype(f"u{x.dtype.itemsize}")).astype(dtype)


@transfers.of_numbers_allowed
def apply(
    op: str, x: Any, axis: Axis, where: Any, scale: Any, is_causal: bool, implementation: str | None
) -> Array:
    check_implementation(implementation)
    return _apply(
        arguments.array(op, x),
        arguments.optional_array(op, where),
        arguments.optional_array(op, arguments.real(scale)),
        op=op,
        axis=arguments.static_axis(axis),
        is_causal=bool(is_causal),
        implementation=implementation,
    )


# in_place.py must see what made the input.
@functools.partial(
    jax.jit,
    static_argnames=("op", "axis", "is_causal", "implementation"),
    inline=compat.INLINE_EARLY,
)
def _apply(
    x: Array,
    where: Array | None,
    scale: Array | None,
    *,
    op: str,
    axis: Axes | None,
    is_causal: bool,
    implementation: str | None,
) -> Array:
    x, where, scale = jax.tree.map(jnp.asarray, (x, where, scale))
    if x.dtype == np.bool_:
        raise TypeError(f"{op} does not accept dtype bool")
    x, mask = with_mask(op, x, where)
    axes = resolve_axes(axis, x.ndim)
    dtype = dtypes.inexact(x.dtype)
    sides = Sides(
        mask,
        None if scale is None else _scale_operand(op, scale, x.ndim, dtype),
        _causal_lengths(op, x.shape, axes) if is_causal else None,
    )
    if x.dtype != dtype and x.dtype.itemsize >= 4 and scale is None:
        x = _below_peak(x, sides.live(x.shape), axes, dtype)
    return softmax_primitives.softmax(x.astype(dtype), sides, op, axes, implementation)
