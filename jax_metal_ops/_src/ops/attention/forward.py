"""The op that gives attention's output, and each query's statistics."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jax_metal_ops._src.core import transfers
from jax_metal_ops._src.core.derivatives import is_zero
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.ops.attention import cudnn, mps, portable
from jax_metal_ops._src.ops.attention.family import AttentionOp, per_query
from jax_metal_ops._src.ops.attention.gradient import GRADIENT
from jax_metal_ops._src.ops.attention.portable import Operands
from jax_metal_ops._src.ops.attention.tangent import tangent


@jax.jit
def _with_zero_total(peak: Array) -> Array:
    return jnp.pad(peak, [(0, 0)] * (peak.ndim - 1) + [(0, 1)])


class Attention(AttentionOp):
    """With `is_differentiated`, the gradient's kernel will read the statistics."""

    target = "jax_metal_ops_attention"

    def result_types(self, query: Any, *_: Any, **__: Any) -> list[Any]:
        return [query.update(weak_type=False), per_query(query)]

    def portable(self, *operands: Any, **params: Any) -> list[Array]:
        return portable.attention(Operands(*operands), **params)

    def cudnn_form(self, platform: str | None, *types: Any, **params: Any) -> Any:
        x = Operands(*types)
        if (
            platform != "cuda"
            or params.get("is_differentiated")
            or not cudnn.is_faster(x, **params)
        ):
            return None
        return cudnn.attention if cudnn.accepts(x, **params) else None

    def mps_form(self, *types: Any, **params: Any) -> Any:
        return mps.attention if mps.can_take(Operands(*types), **params) else None

    def jvp(self, operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        """The statistics stand for `peak + log(total)`, however that is shared between the two.
        So the peak takes the whole tangent of the logsumexp, and the total takes none."""
        params.pop("is_differentiated", None)
        results = bind(self, *operands, **params, is_differentiated=True)
        output_dot, peak_dot = tangent(Operands(*operands), results, Operands(*tangents), **params)
        return results, [output_dot, _with_zero_total(peak_dot)]

    @transfers.of_numbers_allowed
    def transpose(self, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        """The output is linear in the values alone, and their gradient does not depend on them."""
        x = Operands(*operands)
        if any(map(ad.is_undefined_primal, x._replace(value=None))) or not is_zero(cotangents[1]):
            return super().transpose()
        x = x._replace(value=jnp.zeros_like(x.key))
        params.pop("is_differentiated", None)
        results, g = bind(self, *x, **params, is_differentiated=True), cotangents[0]
        params |= {"has_bias_gradient": False, "summed": ()}
        gradients = bind(GRADIENT, *x, *results, ad.instantiate_zeros(g), None, **params)
        return [gradients[2] if name == "value" else None for name in x._fields]


ATTENTION = Attention("attention", costs_like="attention")
