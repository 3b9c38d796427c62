"""Sums and broadcasts over lines that avoid a fault in XLA, as do their derivatives.

On the CPU, some versions of XLA turn a sum of products into a YNNPACK matrix product if one factor
is broadcast, as it is under `vmap`. Whatever then reads the sum in the same fusion gets wrong
numbers. So a fence follows each sum: an operation that changes nothing, and that ends the fusion.

The transpose of a broadcast is a sum too. Use `spread` to broadcast a differentiable value over its
line, and that sum gets its fence.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, mlir

from jax_metal_ops._src import compat, primitives
from jax_metal_ops._src.typing import Context, Tangent, Value, Values


def fenced(sums: Array) -> Array:
    """Puts the fence after a sum that the caller has just computed."""
    return _fence(sums, follows_sum=True)


def fenced_sum(x: Array, axes: int | Sequence[int], keepdims: bool = False) -> Array:
    return fenced(jnp.sum(x, axes, keepdims=keepdims))


def broadcastable(per_line: Array) -> Array:
    """Marks a value that may later be broadcast, such as a reduction's tangent in the user's code.
    The transpose of that broadcast is a sum, and the mark becomes its fence."""
    return _fence(per_line, follows_sum=False)


def spread(per_line: Array, like: Array) -> Array:
    """Broadcasts a value for each line against the array that holds the lines."""
    return jnp.broadcast_arrays(broadcastable(per_line), like)[0]


def _fence(x: Array, follows_sum: bool) -> Array:
    return _fence_p.bind(x, follows_sum=follows_sum) if x.dtype in (np.float32, np.float64) else x


def _to_own_precision(x: Array) -> Array:
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, info.nexp, info.nmant)


def _lower(ctx: Context, operand: Value, *, follows_sum: bool) -> Values:
    """An exported program always gets the fence, since it may run on any version of jax."""
    is_at_risk = follows_sum and "cpu" in compat.platforms_of(ctx)
    is_at_risk &= compat.MISCOMPILES_SUMS.hold or compat.is_exported(ctx)
    if not is_at_risk:
        return [operand]
    return mlir.lower_fun(_to_own_precision, False)(ctx, operand)


def _transpose(cotangent: Tangent, _: object, *, follows_sum: bool) -> list[Tangent]:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    return [_fence(cotangent, follows_sum=not follows_sum)]


_fence_p = primitives.identity_primitive("fence", _transpose, _lower)
