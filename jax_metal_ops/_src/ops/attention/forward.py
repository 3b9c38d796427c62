"""The op that gives attention's output, and each query's max score and sum of exponentials."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_metal_ops._src import dispatch
from jax_metal_ops._src.primitives import Candidates, bind
from jax_metal_ops._src.typing import Array, Aval, Dots, Jvp, Linear, Tangents

from . import crossovers, cudnn, family, mps, xla_form
from .family import AttentionParams, GradientOperands, GradientParams, Operands, per_query
from .gradient import GRADIENT
from .tangent import tangent

Arrays = Operands[Array]
Types = Operands[Aval]


@jax.jit
def _with_zero_total(row_max: Array) -> Array:
    return jnp.pad(row_max, [(0, 0)] * (row_max.ndim - 1) + [(0, 1)])


class Attention(family.AttentionOp[Arrays, Types, AttentionParams]):
    target = "jax_metal_ops_attention"

    def result_types(self, x: Types, params: AttentionParams) -> list[Aval]:
        return [family.output_type(x), per_query(x.query)]

    def candidates(self, x: Types, params: AttentionParams) -> Candidates[Arrays, AttentionParams]:
        usual = super().candidates(x, params)
        if mps.can_take(x, params):
            usual = [dispatch.mps(mps.attention), *usual]
        by_cudnn = functools.partial(cudnn.judge, x, params)
        return [dispatch.Candidate("cudnn", by_cudnn, cudnn.attention), *usual]

    def xla_form(self, x: Arrays, params: AttentionParams) -> list[Array]:
        return xla_form.attention(x, params)

    def jvp(self, x: Arrays, dots: Dots, params: AttentionParams) -> Jvp:
        """Only `max + log(total)` matters in the statistics, however it is shared between the two.
        So the max takes the whole tangent of that logsumexp, and the total takes none."""
        params = dataclasses.replace(params, is_differentiated=True)
        results = bind(self, x, params)
        output_dot, max_dot = tangent(x, results, dots, params)
        return results, [output_dot, _with_zero_total(max_dot)]

    def transpose(
        self, cotangents: Tangents, x: Arrays, linear: Linear, params: AttentionParams
    ) -> Dots:
        """The output is linear only in the values, and their gradient does not depend on them."""
        if linear.keys() != {"value"} or not isinstance(cotangents[1], ad.Zero):
            return super().transpose(cotangents, x, linear, params)
        x = x._replace(
            value=jnp.broadcast_to(jnp.zeros_like(x.key)[..., :1], linear["value"].shape)
        )
        output, statistics = bind(self, x, dataclasses.replace(params, is_differentiated=True))
        cotangent = ad.instantiate_zeros(cotangents[0])
        operands = GradientOperands(x, output, statistics, cotangent, None)
        return {"value": bind(GRADIENT, operands, GradientParams.of(params))[2]}


ATTENTION = Attention("attention", crossovers.ATTENTION)
