"""The primitive for all reductions, with its derivatives."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import DTypeLike

from jax_metal_ops._src.core import compat, placement, transfers
from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.dtypes import arithmetic, extreme, is_inexact
from jax_metal_ops._src.core.primitive import Rules, bind, define
from jax_metal_ops._src.core.rounding import widened
from jax_metal_ops._src.lowering import portable, split_reduce
from jax_metal_ops._src.sides import Sides, keep, nan_unless, split


def _abstract_eval(
    x: Any, *_: Any, op: str, axes: Axes, dtypes: Sequence[np.dtype], **__: Any
) -> list[Any]:
    values = (portable.STATISTICS[op],) if op in portable.STATISTICS else ()
    return [placement.reduced(x, axes, values, dtype=dtype) for dtype in dtypes]


def _attributes(*, sides: tuple[str, ...], correction: float, **_: Any) -> dict[str, Any]:
    return {"has_mask": "mask" in sides, "correction": np.float64(correction)}


reduce_p = define(
    "jax_metal_ops_reduce",
    _abstract_eval,
    Rules(portable.reduce, _attributes, split_reduce.reduce, reduces=True),
)


def reduce(
    x: Array,
    mask: Array | None,
    op: str,
    axes: Axes,
    dtypes: Sequence[DTypeLike],
    implementation: str | None,
    correction: float = 0.0,
) -> list[Array]:
    """One result for each of `dtypes`, without the reduced axes. docs/ffi.md lists the ops."""
    return bind(
        reduce_p,
        [x],
        Sides(mask),
        op=op,
        axes=axes,
        dtypes=tuple(map(np.dtype, dtypes)),
        implementation=implementation,
        correction=float(correction),
    )


def _share_among_ties(
    x: Array, x_dot: Array, mask: Array | None, axes: Axes, best: Array, least: bool
) -> Array:
    wide = arithmetic(x.dtype)
    x = keep(mask, x, extreme(x.dtype, highest=least))
    ties = widened(x) == jnp.expand_dims(widened(best), axes)
    count = jnp.sum(ties, axes, wide, keepdims=True)
    # A NaN ties with nothing, and spreads over its line.
    weights = nan_unless(count > 0, ties.astype(wide) / count)
    return jnp.sum(keep(mask, x_dot).astype(wide) * weights, axes)


def _logsumexp_tangent(
    x: Array, x_dot: Array, mask: Array | None, axes: Axes, wide: Array
) -> Array:
    """`wide` is the unrounded result. It serves as the shift, which saves a pass for the peak."""

    def shifted(x: Array) -> Array:
        near = jnp.expand_dims(wide, axes)
        return lax.squeeze(portable.logsumexp(x, mask, axes, near), axes)

    return jax.jvp(shifted, (x,), (x_dot,))[1]


def _zero_tangents(results: Sequence[Array]) -> list[Any]:
    return [ad.Zero(compat.typeof(result).to_tangent_aval()) for result in results]


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    op: str,
    axes: Axes,
    sides: tuple[str, ...],
    dtypes: tuple[np.dtype, ...],
    implementation: str | None,
    correction: float,
) -> tuple[list[Array], list[Any]]:
    [x], side = split(primals, sides)
    x_dot, dtype = tangents[0], dtypes[0]

    def run(x: Array, dtypes: Sequence[np.dtype] = dtypes) -> list[Array]:
        return reduce(x, side.mask, op, axes, dtypes, implementation, correction)

    def plain(x: Array, side: Sides) -> list[Array]:
        return portable.reduce(x, side, op=op, axes=axes, dtypes=dtypes, correction=correction)

    if isinstance(x_dot, ad.Zero) or not (is_inexact(x.dtype) and is_inexact(dtype)):
        results = run(x)
        return results, _zero_tangents(results)
    if op == "logsumexp":
        [wide] = run(x, [arithmetic(dtype)])
        dot = _logsumexp_tangent(x, x_dot, side.mask, axes, wide)
        return [wide.astype(dtype)], [dot.astype(dtype)]

    results = run(x)
    if op in ("sum", "mean"):
        [dot] = run(x_dot)
    elif op.startswith(("max", "min")):
        dot = _share_among_ties(x, x_dot, side.mask, axes, results[0], op.startswith("min"))
    else:
        # JAX cannot follow the shardings through the slices that prod's derivative takes.
        types = [compat.typeof(x)], [compat.typeof(results[0])]
        function = placement.untyped(plain, *types) if op == "prod" else plain
        [dot] = jax.jvp(lambda x: function(x, side), (x,), (x_dot,))[1]
    return results, [dot.astype(dtype), *_zero_tangents(results[1:])]


@transfers.of_numbers_allowed
def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    sides: tuple[str, ...],
    implementation: str | None,
    **params: Any,
) -> list[Any]:
    """For sum and mean. A broadcast is best left to XLA, which fuses it into its consumer."""
    del implementation
    [x], side = split(operands, sides)
    cotangent = ad.instantiate_zeros(cotangents[0])
    transposed = jax.linear_transpose(
        lambda x: portable.reduce(x, side, **params)[0], compat.type_to_transpose(x, cotangent)
    )
    return [*transposed(cotangent), *(None for _ in sides)]


ad.primitive_jvps[reduce_p] = _jvp
ad.primitive_transposes[reduce_p] = _transpose
