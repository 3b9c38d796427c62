"""The op that gives all of attention's gradients, from its operands and its statistics."""

import functools
from typing import Any

import jax
from jax.interpreters import ad

from jax_metal_ops._src import compat, dispatch, primitives, sharding
from jax_metal_ops._src.primitives import Candidates, bind
from jax_metal_ops._src.typing import Array, Aval, Axes, Dots, Jvp, Linear, Tangents

from . import crossovers, family, mps, xla_form
from .family import GradientOperands, GradientParams, Operands, per_query
from .xla_form import cleaned

Arrays = GradientOperands[Array]
Types = GradientOperands[Aval]


def _bias_gradient_type(x: Operands[Aval], bias: Aval, summed: Axes) -> Aval:
    """The bias's gradient is sharded as the bias is, and as the query is where the bias
    broadcasts."""
    shape, own = list(x.scores_shape()), compat.explicit_spec(bias)
    spec, others = list(own), compat.explicit_spec(per_query(x.query))
    for axis in range(-len(shape), 0):
        if axis in summed:
            shape[axis] = 1
        elif bias.shape[axis] != shape[axis] and others[axis] not in own:
            spec[axis] = others[axis]
    return compat.retyped(x.query, spec, shape=tuple(shape), dtype=bias.dtype, weak_type=False)


@functools.partial(jax.jit, static_argnums=1)
def _differentiable(x: Arrays, params: GradientParams) -> list[Array]:
    return xla_form.gradient(x._replace(forward=cleaned(x.forward, params)), params)


class Gradient(family.AttentionOp[Arrays, Types, GradientParams]):
    """Gives the gradients of the query, the key and the value, some sums for each query, and
    perhaps the gradient of the bias."""

    target = "jax_metal_ops_attention_gradient"
    is_derivative = True

    def result_types(self, x: Types, params: GradientParams) -> list[Aval]:
        query, bias, summed = x.forward.query, x.forward.bias, params.bias_summed_along
        like = (compat.on_the_mesh_of(each, [query]) for each in x.forward[:3])
        results = [
            *(each.update(weak_type=False) for each in like),
            per_query(query, params.query_sums),
        ]
        if bias is not None and summed is not None:
            results.append(_bias_gradient_type(x.forward, bias, summed))
        return results

    def candidates(self, x: Types, params: GradientParams) -> Candidates[Arrays, GradientParams]:
        usual = super().candidates(x, params)
        return [dispatch.mps(mps.gradient), *usual] if mps.can_take(x.forward, params) else usual

    def xla_form(self, x: Arrays, params: GradientParams) -> list[Array]:
        return xla_form.gradient(x, params)

    def jvp(self, x: Arrays, dots: Dots, params: GradientParams) -> Jvp:
        results, (arrays, structure) = bind(self, x, params), jax.tree.flatten(x)
        return results, primitives.tangents_by_jax(
            lambda *arrays: _differentiable(jax.tree.unflatten(structure, arrays), params),
            arrays,
            [dots.get(name) for name in primitives.operand_names(x)],
            [*map(compat.typeof, results)],
        )

    def transpose(
        self, cotangents: Tangents, x: Arrays, linear: Linear, params: GradientParams
    ) -> Dots:
        """The gradients are linear in the output's cotangent and in the residual's."""

        def pulled(
            forward: Operands[Array], output: Array, statistics: Array, *gs: Array
        ) -> list[Array]:
            def gradients(*values: Array) -> list[Array]:
                given: dict[str, Any] = dict(zip(linear, values, strict=True))
                return _differentiable(at._replace(**given), params)

            # A linear function has the same transpose at any point, so any arrays will do.
            residual = None if x.residual_cotangent is None else statistics[..., 1:]
            at = GradientOperands(forward, output, statistics, output, residual)
            _, pull_back = jax.vjp(gradients, *(getattr(at, name) for name in linear))
            return list(pull_back(list(gs)))

        types = [compat.typeof(each) for each in jax.tree.leaves(x[:3])]
        pull = sharding.with_auto_sharding(pulled, types, list(linear.values()))
        results = pull(*x[:3], *map(ad.instantiate_zeros, cotangents))
        return dict(zip(linear, results, strict=True))


GRADIENT = Gradient("attention_gradient", crossovers.ATTENTION)
