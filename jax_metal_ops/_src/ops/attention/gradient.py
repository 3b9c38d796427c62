"""The op that gives all of attention's gradients from its operands and its statistics."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.interpreters import ad

from jax_metal_ops._src import compat
from jax_metal_ops._src.core import placement, transfers
from jax_metal_ops._src.core.derivatives import plain_jvp
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.ops.attention import mps, portable
from jax_metal_ops._src.ops.attention.family import PARAMETERS, SHARED, AttentionOp, per_query
from jax_metal_ops._src.ops.attention.portable import Operands


def _bias_gradient(x: Operands, summed: Sequence[int]) -> Any:
    """Its type, which is sharded as the bias is, and as the query is where the bias broadcasts."""
    shape, own = list(x.scores_shape()), compat.explicit_spec(x.bias)
    spec, others = list(own), compat.explicit_spec(per_query(x.query))
    for axis in range(-len(shape), 0):
        if axis in summed:
            shape[axis] = 1
        elif x.bias.shape[axis] != shape[axis] and others[axis] not in own:
            spec[axis] = others[axis]
    changes = {"shape": tuple(shape), "dtype": x.bias.dtype, "weak_type": False}
    return compat.retyped(x.query, tuple(spec), **changes)


@functools.partial(jax.jit, static_argnames=("has_bias_gradient", "summed", *PARAMETERS))
def _differentiable(*operands: Any, **params: Any) -> list[Array]:
    x = portable.cleaned(Operands(*operands[:SHARED]), **params)
    return portable.gradient(x, *operands[-2:], **params)


class Gradient(AttentionOp):
    """With `has_bias_gradient`, that is summed along the scores' axes in `summed`. Those count from
    the end, so that they hold under vmap and on a shard."""

    target = "jax_metal_ops_attention_gradient"
    is_derivative = True
    attributes = (*AttentionOp.attributes, ("has_bias_gradient", np.bool_))

    def result_types(
        self, *types: Any, has_bias_gradient: bool, summed: Sequence[int], **_: Any
    ) -> list[Any]:
        x = Operands(*types[:SHARED])
        like = (compat.on_the_mesh_of(each, [x.query]).update(weak_type=False) for each in x[:3])
        results = [*like, per_query(x.query)]
        return [*results, _bias_gradient(x, summed)] if has_bias_gradient else results

    def portable(self, *operands: Any, **params: Any) -> list[Array]:
        return portable.gradient(Operands(*operands[:SHARED]), *operands[-2:], **params)

    def mps_form(self, *types: Any, **params: Any) -> Any:
        return mps.gradient if mps.can_take(Operands(*types[:SHARED]), **params) else None

    @transfers.of_numbers_allowed
    def jvp(self, operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        results = bind(self, *operands, **params)
        types = [*map(compat.typeof, results)]
        return results, plain_jvp(
            lambda *xs: _differentiable(*xs, **params), operands, tangents, types
        )

    @transfers.of_numbers_allowed
    def transpose(self, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        """The gradients are linear in the last two operands: the output's cotangent, and the
        residual's if there is one."""
        given, linear = list(operands[:-2]), [x for x in operands[-2:] if x is not None]

        def pulled(given: list[Any], cotangents: list[Array]) -> list[Array]:
            output, statistics = given[SHARED:]
            at = output, statistics[..., 1:] if linear[1:] else None
            _, pull_back = jax.vjp(lambda *g: _differentiable(*given, *g, **params), *at)
            return jax.tree.leaves(pull_back(cotangents))

        types = [compat.typeof(x) for x in given if x is not None]
        wanted = [x.aval if ad.is_undefined_primal(x) else compat.typeof(x) for x in linear]
        pull = placement.untyped(pulled, types, wanted)
        results = [*(None for _ in given), *pull(given, [*map(ad.instantiate_zeros, cotangents)])]
        pairs = itertools.zip_longest(operands, results)
        return [result if ad.is_undefined_primal(x) else None for x, result in pairs]


GRADIENT = Gradient("attention_gradient", costs_like="attention")
