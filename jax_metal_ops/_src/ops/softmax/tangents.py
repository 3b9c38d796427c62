"""The derivatives of softmax and log_softmax, as ops that are linear in a tangent `g`."""

from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_metal_ops._src import dtypes, primitives, sharding
from jax_metal_ops._src.numerics import fenced_sum, masked, spread
from jax_metal_ops._src.primitives import LineParams, Op, bind
from jax_metal_ops._src.typing import Aval, Axes, Dots, Jvp, Linear, T, Tangents

from . import crossovers, xla_form
from .operands import Operands, live_entries, within


class TangentOperands(NamedTuple, Generic[T]):
    input: T  # The point at which the map is taken: the logits, or the softmax's result.
    tangent: T
    mask: T | None
    scale: T | None
    lengths: T | None

    def point(self) -> Operands[T]:
        return Operands(self.input, self.mask, self.scale, self.lengths)


Arrays = TangentOperands[Array]
# It sums over each line, and gives an array that broadcasts against the lines.
Total = Callable[[Array], Array]


def _total_along(axes: Axes) -> Total:
    return lambda x: spread(fenced_sum(x, axes, keepdims=True), x)


class TangentMap(Op[Arrays, TangentOperands[Aval], LineParams]):
    target = "jax_metal_ops_softmax_tangent"
    is_derivative = True

    at_logits: bool  # The input is the logits if so. Otherwise it is the softmax's result.
    # It takes the softmax's result `p`, the tangent `g` and a `Total`, and leaves out the scale.
    formula: Callable[[Array, Array, Total], Array]

    def _finish(self, p: Array, g: Array, point: Operands[Array], total: Total) -> list[Array]:
        live, dtype = live_entries(point), g.dtype
        p, g = (masked(live, v).astype(dtypes.arithmetic(dtype)) for v in (p, g))
        out = self.formula(p, g, total)
        if point.scale is not None:
            out = out * point.scale.astype(out.dtype)
        return [masked(live, out).astype(dtype)]

    def xla_form(self, x: Arrays, params: LineParams) -> list[Array]:
        point, axes = x.point(), params.axes
        p = xla_form.softmax(point, axes, for_derivative=True) if self.at_logits else x.input
        return self._finish(p, x.tangent, point, _total_along(axes))

    def xla_form_on_cuda(self, x: Arrays, params: LineParams) -> list[Array]:
        """Repeats the steps of the forward pass, so that XLA can take them once for both."""
        point, axes = x.point(), params.axes
        if not (self.at_logits and xla_form.suits_two_passes(point, axes)):
            return self.xla_form(x, params)
        p = xla_form.in_two_passes(point, axes)
        return self._finish(p, x.tangent, point, _total_along(axes))

    def across_shards(self, shard: sharding.Shard, x: Arrays, params: LineParams) -> list[Array]:
        def total(terms: Array) -> Array:
            own = jnp.sum(terms, params.axes, keepdims=True)
            return lax.psum(own, shard.mesh_axes(params.axes))

        point = within(shard, x.point())
        p = xla_form.merged(shard, point, params) if self.at_logits else x.input
        return self._finish(p, x.tangent, point, total)

    def jvp(self, x: Arrays, dots: Dots, params: LineParams) -> Jvp:
        def by_jax(name: str) -> Array:
            def of_one(value: Array) -> Array:
                return self.xla_form(x._replace(**{name: value}), params)[0]

            return jax.jvp(of_one, (getattr(x, name),), (dots[name],))[1]

        terms = bind(self, x._replace(tangent=dots["tangent"]), params) if "tangent" in dots else []
        # The other terms appear only in second derivatives, so they are left to XLA.
        terms += (by_jax(name) for name in dots if name != "tangent")
        return bind(self, x, params), [sum(terms[1:], terms[0])]

    def transpose(
        self, cotangents: Tangents, x: Arrays, linear: Linear, params: LineParams
    ) -> Dots:
        if (cotangent := primitives.nonzero(cotangents[0])) is None:
            return {}
        return {"tangent": bind(_TRANSPOSES[self], x._replace(tangent=cotangent), params)[0]}


SOFTMAX_TANGENT = TangentMap(
    "softmax_tangent", crossovers.BACKWARD, False, lambda p, g, total: p * (g - total(p * g))
)
LOG_SOFTMAX_JVP = TangentMap(
    "log_softmax_jvp", crossovers.LOG_BACKWARD, True, lambda p, g, total: g - total(p * g)
)
LOG_SOFTMAX_VJP = TangentMap(
    "log_softmax_vjp", crossovers.LOG_BACKWARD, True, lambda p, g, total: g - p * total(g)
)
_TRANSPOSES = {
    SOFTMAX_TANGENT: SOFTMAX_TANGENT,
    LOG_SOFTMAX_JVP: LOG_SOFTMAX_VJP,
    LOG_SOFTMAX_VJP: LOG_SOFTMAX_JVP,
}
