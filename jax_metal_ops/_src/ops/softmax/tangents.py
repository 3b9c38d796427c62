"""The tangent maps of softmax and log_softmax. Each is linear in `g`, at a point `at`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src.arguments import Axes
from jax_metal_ops._src.core import shards, sums, transfers
from jax_metal_ops._src.core.derivatives import is_zero
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.core.op import Op, missing
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.dtypes import arithmetic
from jax_metal_ops._src.ops.softmax import family
from jax_metal_ops._src.ops.softmax.family import Modifiers

# Sums over each line, giving an array that broadcasts against the lines.
Total = Callable[[Any], Any]


def _total_along(axes: Axes) -> Total:
    return lambda x: sums.spread(sums.total(x, axes, keepdims=True), x)


class TangentMap(Op):
    target, costs_like = "jax_metal_ops_softmax_tangent", "log_backward"
    is_derivative = True
    at_logits: bool  # or else `at` is the softmax's result
    transposed: "TangentMap"
    # (p, g, total), without the scale. `p` is the softmax's result.
    formula = missing("formula")

    def result_types(self, at: Any, *_: Any, **__: Any) -> list[Any]:
        return [at.update(weak_type=False)]

    def _finish(self, p: Array, g: Array, modifiers: Modifiers, total: Total) -> list[Array]:
        live, dtype = modifiers.live(p.shape), g.dtype
        p, g = (keep(live, v).astype(arithmetic(dtype)) for v in (p, g))
        out = self.formula(p, g, total)
        if modifiers.scale is not None:
            out = out * modifiers.scale.astype(out.dtype)
        return [keep(live, out).astype(dtype)]

    def portable(self, at: Array, g: Array, *rest: Any, axes: Axes, **_: Any) -> list[Array]:
        p = at
        if self.at_logits:
            p = family.plain(at, Modifiers(*rest), axes, for_derivative=True)
        return self._finish(p, g, Modifiers(*rest), _total_along(axes))

    def cuda_form(self, at: Any, g: Any, *rest: Any, axes: Axes, **_: Any) -> Any:
        """It repeats the forward pass's steps, so that XLA takes them once."""

        def form(at: Array, g: Array, *rest: Any, **_: Any) -> list[Array]:
            p = family.in_two_passes(at, Modifiers(*rest), axes)
            return self._finish(p, g, Modifiers(*rest), _total_along(axes))

        suits = self.at_logits and family.suits_two_passes(at, Modifiers(*rest), axes)
        return form if suits else None

    def across_shards(
        self, shard: shards.Shard, at: Array, g: Array, *rest: Any, **params: Any
    ) -> Any:
        own, axes = Modifiers(*rest).within(shard), params["axes"]
        p = family.merged(shard, at, own, **params) if self.at_logits else at
        names = shard.across(axes)
        return self._finish(p, g, own, lambda x: lax.psum(jnp.sum(x, axes, keepdims=True), names))

    @transfers.of_numbers_allowed
    def jvp(self, operands: Any, tangents: Any, **params: Any) -> tuple[list[Array], list[Any]]:
        at, g, mask, scale, lengths = operands
        at_dot, g_dot, _, scale_dot, _ = tangents

        def linear(g: Array) -> Array:
            return bind(self, at, g, mask, scale, lengths, **params)[0]

        # The other terms appear only in second derivatives, and XLA has them.
        def plain(at: Array, scale: Array) -> Array:
            return self.portable(at, g, mask, scale, lengths, **params)[0]

        terms = [] if is_zero(g_dot) else [linear(g_dot)]
        if not is_zero(at_dot):
            terms.append(jax.jvp(lambda at: plain(at, scale), (at,), (at_dot,))[1])
        if not is_zero(scale_dot):
            terms.append(jax.jvp(lambda scale: plain(at, scale), (scale,), (scale_dot,))[1])
        out = linear(g)
        return [out], [sum(terms[1:], terms[0]) if terms else jnp.zeros_like(out)]

    def transpose(self, cotangents: Any, at: Array, g: Any, *rest: Any, **params: Any) -> list[Any]:
        if is_zero(cotangents[0]):
            g_bar: Any = ad.Zero(g.aval)
        else:
            [g_bar] = bind(self.transposed, at, *cotangents, *rest, **params)
        return [None, g_bar, *(None for _ in rest)]


SOFTMAX_TANGENT = TangentMap(
    "softmax_tangent",
    at_logits=False,
    costs_like="backward",
    formula=lambda p, g, total: p * (g - total(p * g)),
)
LOG_SOFTMAX_JVP = TangentMap(
    "log_softmax_jvp", at_logits=True, formula=lambda p, g, total: g - total(p * g)
)
LOG_SOFTMAX_VJP = TangentMap(
    "log_softmax_vjp", at_logits=True, formula=lambda p, g, total: g - p * total(g)
)
SOFTMAX_TANGENT.transposed = SOFTMAX_TANGENT
LOG_SOFTMAX_JVP.transposed, LOG_SOFTMAX_VJP.transposed = LOG_SOFTMAX_VJP, LOG_SOFTMAX_JVP
