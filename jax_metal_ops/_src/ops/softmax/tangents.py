"""The derivatives of softmax and log_softmax, as ops that are linear in a tangent `g`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_metal_ops._src import arguments, dispatch, dtypes, primitives, sharding
from jax_metal_ops._src.numerics import fenced_sum, masked, spread
from jax_metal_ops._src.primitives import Candidates, LineParams, Op, Tangent, bind
from jax_metal_ops._src.typing import Aval, Axes

from . import crossovers, xla_form
from .operands import Modifiers, TangentOperands, modifiers_of

# It sums over each line, and gives an array that broadcasts against the lines.
Total = Callable[[Array], Array]


def _total_along(axes: Axes) -> Total:
    return lambda x: spread(fenced_sum(x, axes, keepdims=True), x)


@dataclasses.dataclass(eq=False, repr=False)
class TangentMap(Op[TangentOperands[Array], TangentOperands[Aval], LineParams]):
    target = "jax_metal_ops_softmax_tangent"
    is_derivative = True

    at_logits: bool  # The input is the logits if so. Otherwise it is the softmax's result.
    # It takes the softmax's result `p`, the tangent `g` and a `Total`, and leaves out the scale.
    formula: Callable[[Array, Array, Total], Array]

    def result_types(self, x: TangentOperands[Aval], params: LineParams) -> list[Aval]:
        return [x.input.update(weak_type=False)]

    def work(self, x: TangentOperands[Aval], params: LineParams) -> dispatch.Work:
        return dispatch.Work.on_lines(self.crossovers, x.input.dtype, x.input.shape, params.axes)

    def candidates(
        self, x: TangentOperands[Aval], params: LineParams
    ) -> Candidates[TangentOperands[Array], LineParams]:
        found = [*dispatch.KERNELS]
        if self.at_logits and xla_form.suits_two_passes(x.input, x.scale, params.axes):
            found.append(dispatch.xla(self.in_two_passes, "cuda"))
        return [*found, dispatch.xla(self.xla_form)]

    def _finish(self, p: Array, g: Array, modifiers: Modifiers, total: Total) -> list[Array]:
        live, dtype = modifiers.live(p.shape), g.dtype
        p, g = (masked(live, v).astype(dtypes.arithmetic(dtype)) for v in (p, g))
        out = self.formula(p, g, total)
        if modifiers.scale is not None:
            out = out * modifiers.scale.astype(out.dtype)
        return [masked(live, out).astype(dtype)]

    def xla_form(self, x: TangentOperands[Array], params: LineParams) -> list[Array]:
        p, modifiers = x.input, modifiers_of(x)
        if self.at_logits:
            p = xla_form.softmax(x.input, modifiers, params.axes, for_derivative=True)
        return self._finish(p, x.tangent, modifiers, _total_along(params.axes))

    def in_two_passes(self, x: TangentOperands[Array], params: LineParams) -> list[Array]:
        """Repeats the steps of the forward pass, so that XLA can take them once for both."""
        p = xla_form.in_two_passes(x.input, modifiers_of(x), params.axes)
        return self._finish(p, x.tangent, modifiers_of(x), _total_along(params.axes))

    def across_shards(
        self, shard: sharding.Shard, x: TangentOperands[Array], params: LineParams
    ) -> list[Array]:
        def total(terms: Array) -> Array:
            own = jnp.sum(terms, params.axes, keepdims=True)
            return lax.psum(own, shard.mesh_axes(params.axes))

        modifiers = modifiers_of(x).within(shard)
        p = xla_form.merged(shard, x.input, modifiers, params) if self.at_logits else x.input
        return self._finish(p, x.tangent, modifiers, total)

    @arguments.allows_scalar_transfers
    def jvp(
        self, x: TangentOperands[Array], dots: Mapping[str, Array], params: LineParams
    ) -> tuple[list[Array], list[Array]]:
        def by_jax(name: str) -> Array:
            def of_one(value: Array) -> Array:
                return self.xla_form(x._replace(**{name: value}), params)[0]

            return jax.jvp(of_one, (getattr(x, name),), (dots[name],))[1]

        terms = bind(self, x._replace(tangent=dots["tangent"]), params) if "tangent" in dots else []
        # The other terms appear only in second derivatives, so they are left to XLA.
        terms += (by_jax(name) for name in dots if name != "tangent")
        return bind(self, x, params), [sum(terms[1:], terms[0])]

    def transpose(
        self,
        cotangents: Sequence[Tangent],
        x: TangentOperands[Array],
        linear: Mapping[str, Aval],
        params: LineParams,
    ) -> dict[str, Array]:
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
