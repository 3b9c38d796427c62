"""Reads an array's values as they would be stored.

XLA may compute an array again within each op that reads it, and skip its last rounding there. Those
values would not agree with each other, nor with what a kernel found. Preventing that takes time, so
the lowering does it only for an operand that needs it.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_metal_ops._src import compat
from jax_metal_ops._src.backends import cuda
from jax_metal_ops._src.core import late, origins
from jax_metal_ops._src.dtypes import is_float


def widened(x: Array) -> Array:
    """A float in f32 at least. A plain cast would cancel the one that narrowed `x`."""
    return _widen_p.bind(x) if x.dtype.itemsize < 4 and is_float(x.dtype) else x


def _fuses_product(platform: str | None, ctx: mlir.LoweringRuleContext, operand: Any) -> bool:
    return platform != "cuda" and origins.may_be_product(ctx, operand)


def less_peak(x: Array, peak: Array) -> Array:
    """`widened(x) - peak`.

    A product that made `x` could fuse into the subtraction. Adding a zero first rounds it, if XLA
    cannot see that it is one.
    """
    if not is_float(x.dtype) or x.dtype.itemsize < 4:
        return widened(x) - peak
    zero = jnp.sign(lax.stop_gradient(peak)) * 0
    return x + jnp.where(late.ask(_fuses_product, x), zero, 0) - peak


def _cast(x: Array) -> Array:
    return x.astype(np.float32)


def _rounded(x: Array) -> Array:
    return lax.reduce_precision(_cast(x), 8, jnp.finfo(x.dtype).nmant)


def _has_own_arithmetic(platform: str | None, ctx: Any) -> bool:
    """Whether XLA adds and multiplies in the operand's own dtype, and so rounds."""
    if platform != "cuda" or origins.is_saved(ctx) or cuda.why_unavailable():
        return False
    return ctx.avals_in[0].dtype.itemsize == 2 and cuda.architectures()[0] >= 90


def _lower_widening(platform: str | None, ctx: Any, operand: Any) -> Any:
    is_rounded = origins.is_final(ctx, operand) or (
        _has_own_arithmetic(platform, ctx) and origins.arithmetic(ctx, operand)
    )
    return mlir.lower_fun(_cast if is_rounded else _rounded, False)(ctx, operand)


_widen_p = Primitive("jax_metal_ops_widen")
_widen_p.def_impl(_cast)
_widen_p.def_abstract_eval(lambda x: x.update(dtype=np.dtype(np.float32), weak_type=False))
batching.defvectorized(_widen_p)
ad.defjvp(_widen_p, lambda tangent, _: _cast(tangent))
compat.register_for_shard_map(_widen_p)
compat.register_by_platform(_widen_p, _lower_widening)
