"""Lines up a call's operands under `vmap` and on an explicit mesh, by the names of their axes."""

from collections.abc import Sequence

import jax.numpy as jnp

from jax_metal_ops._src import compat, sharding
from jax_metal_ops._src.typing import Array, Dims

from . import axes
from .equation import Equation
from .op import SomeOp


def sharded_together(eqn: Equation, arrays: Sequence[Array]) -> Sequence[Array]:
    """Makes the operands' explicit shardings agree."""
    is_sharded = [any(compat.explicit_spec(compat.typeof(x))) for x in arrays]
    if not any(is_sharded):
        return arrays
    named = eqn.named_axes([x.ndim for x in arrays])
    if eqn.axes is None:
        return sharding.sharded_by_label(arrays, axes.split_labels(eqn.op, named))
    # An op on lines follows JAX's rule for elementwise ops. The result is sharded as the arrays of
    # the full shape are, so only those change. An axis that is a setting's own takes no part.
    are_full = [eqn.has_input and own == named[0] for own in named]
    others = [
        x[tuple(slice(None if axis.broadcasts else 1) for axis in own)]
        for x, own, is_full, is_split in zip(arrays, named, are_full, is_sharded, strict=True)
        if is_split and not is_full
    ]
    full = [x for x, is_full in zip(arrays, are_full, strict=True) if is_full]
    resharded = iter(sharding.sharded_elementwise(full, others))
    return [next(resharded) if is_full else x for x, is_full in zip(arrays, are_full, strict=True)]


def with_batch_axis(
    patterns: Sequence[str], along: Sequence[int], arrays: Sequence[Array], dims: Dims
) -> tuple[list[Array], int, list[axes.NamedAxes]]:
    """Gives all the operands vmap's axis in one place, as a new axis of their first group.

    It returns the operands, that place, and the names that their axes have if that place is 0.
    """
    ranks = tuple(x.ndim + (d is None) for x, d in zip(arrays, dims, strict=True))
    named = axes.name_axes(tuple(patterns), ranks, tuple(axis + 1 for axis in along))
    mapped = list(zip(arrays, dims, named, strict=True))
    size, dim = next((x.shape[d], d) for x, d, _ in mapped if d is not None)
    # If the kernels take any axes, the batch axis stays where it is, which saves a transpose.
    for _, d, own in mapped:
        if any(not axis.is_in_group or (axis.is_fixed and d is not None) for axis in own):
            dim = 0

    def batched(x: Array, d: int | None, own: axes.NamedAxes) -> Array:
        if d is not None:
            return jnp.moveaxis(x, d, dim)
        shape, x = (*x.shape[:dim], size, *x.shape[dim:]), jnp.expand_dims(x, dim)
        return x if own[0].broadcasts else jnp.broadcast_to(x, shape)

    return [batched(*each) for each in mapped], dim, named


def batched_like_operands(
    op: SomeOp, names: Sequence[str], arrays: Sequence[Array], dims: Dims
) -> list[Array]:
    """Serves the batching rule of another primitive, whose operands have the axes of the op's
    operands with these names. The op must have named axes, so that vmap's axis comes first."""
    patterns = [axes.declared_operands(op.target)[name].axes for name in names]
    batched, _, named = with_batch_axis(patterns, (), arrays, dims)
    return sharding.sharded_by_label(batched, axes.split_labels(op, named))
