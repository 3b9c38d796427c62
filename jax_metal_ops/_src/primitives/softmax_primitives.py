"""The primitives for softmax and for its tangent map, with their derivatives."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jax_metal_ops._src.core import transfers
from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.primitive import Rules, bind, define
from jax_metal_ops._src.core.rounding import less_peak, widened
from jax_metal_ops._src.lowering import portable, split_softmax
from jax_metal_ops._src.sides import Sides, keep, split

_FORWARD = {"softmax": "softmax_tangent", "log_softmax": "log_softmax_jvp"}
_TRANSPOSE = {
    "softmax_tangent": "softmax_tangent",
    "log_softmax_jvp": "log_softmax_vjp",
    "log_softmax_vjp": "log_softmax_jvp",
}


def _abstract_eval(x: Any, *_: Any, **__: Any) -> list[Any]:
    return [x.update(weak_type=False)]


def _attributes(*, sides: tuple[str, ...], **_: Any) -> dict[str, Any]:
    return {f"has_{name}": name in sides for name in ("mask", "scale", "lengths")}


softmax_p = define(
    "jax_metal_ops_softmax",
    _abstract_eval,
    Rules(portable.softmax, _attributes, split_softmax.softmax, reduces=False),
)
tangent_p = define(
    "jax_metal_ops_softmax_tangent",
    _abstract_eval,
    Rules(portable.softmax_tangent, _attributes, split_softmax.tangent, reduces=False),
)


def _is_zero(tangent: Any) -> bool:
    return tangent is None or isinstance(tangent, ad.Zero)


def _from_likeliest(x: Array, side: Sides, axes: Axes) -> Array:
    """Each entry less the likeliest in its line, since softmax would only cancel that part.

    One that is masked or -inf has no weight, and gives 0 to keep NaN out of the scale's gradient.
    """
    counts = keep(side.live(x.shape), jnp.isfinite(x), False)
    sign = jnp.where(side.scale < 0, -1, 1).astype(x.dtype)
    lowest = jnp.finfo(x.dtype).min
    signed = keep(counts, x * sign, lowest)
    peak = jnp.max(jax.lax.stop_gradient(signed), axes, keepdims=True, initial=lowest)
    return keep(counts, jnp.maximum(less_peak(signed, peak), lowest) * sign)


def _softmax_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    op: str,
    sides: tuple[str, ...],
    **params: Any,
) -> tuple[list[Array], list[Array]]:
    [x], side = split(primals, sides)
    [x_dot], side_dot = split(tangents, sides)
    [y] = bind(softmax_p, [x], side, op=op, **params)

    def push(at: Array, tangent: Array, side: Sides) -> Array:
        return bind(tangent_p, [at, tangent], side, op=_FORWARD[op], **params)[0]

    if _is_zero(side_dot.scale):
        return [y], [push(y if op == "softmax" else x, ad.instantiate_zeros(x_dot), side)]

    # The tangent of x * scale, in f32 at least.
    x = widened(x)
    wide = x.dtype
    scale = side.scale.astype(wide)
    offsets = _from_likeliest(x, side, params["axes"])
    z_dot = offsets * side_dot.scale.astype(wide)
    if not _is_zero(x_dot):
        z_dot += x_dot.astype(wide) * scale
    if op == "log_softmax":
        at = jnp.where(jnp.isfinite(x), offsets * scale, jax.lax.stop_gradient(x * scale))
    else:
        # Weights rounded to a half dtype do not sum to 1, so x's offset would not cancel.
        [at] = [y] if wide == y.dtype else bind(softmax_p, [x], side, op=op, **params)
    return [y], [push(at, z_dot, side._replace(scale=None)).astype(y.dtype)]


@transfers.of_numbers_allowed
def _tangent_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    op: str,
    axes: Axes,
    sides: tuple[str, ...],
    implementation: str | None,
) -> tuple[list[Array], list[Any]]:
    [y, g], side = split(primals, sides)
    [y_dot, g_dot], side_dot = split(tangents, sides)

    def linear(g: Array) -> Array:
        return bind(tangent_p, [y, g], side, op=op, axes=axes, implementation=implementation)[0]

    # The map is linear in g. Its other terms appear only in second derivatives, and XLA has them.
    def of_y(y: Array) -> Array:
        return portable.softmax_tangent(y, g, side, op=op, axes=axes)[0]

    def of_scale(scale: Array) -> Array:
        return portable.softmax_tangent(y, g, side._replace(scale=scale), op=op, axes=axes)[0]

    terms = [] if _is_zero(g_dot) else [linear(g_dot)]
    for function, primal, tangent in ((of_y, y, y_dot), (of_scale, side.scale, side_dot.scale)):
        if not _is_zero(tangent):
            terms.append(jax.jvp(function, (primal,), (tangent,))[1])
    out = linear(g)
    return [out], [sum(terms[1:], terms[0]) if terms else jnp.zeros_like(out)]


def _tangent_transpose(
    cotangents: Sequence[Any], *operands: Any, op: str, sides: tuple[str, ...], **params: Any
) -> list[Any]:
    [y, g], side = split(operands, sides)
    [cotangent] = cotangents
    if _is_zero(cotangent):
        g_bar: Any = ad.Zero(g.aval)
    else:
        [g_bar] = bind(tangent_p, [y, cotangent], side, op=_TRANSPOSE[op], **params)
    return [None, g_bar, *(None for _ in sides)]


ad.primitive_jvps[softmax_p] = _softmax_jvp
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose


def softmax(x: Array, sides: Sides, op: str, axes: Axes, implementation: str | None) -> Array:
    return bind(softmax_p, [x], sides, op=op, axes=axes, implementation=implementation)[0]
