"""The op behind `top_k`. It works along the last axis."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.backends import Choice, check_implementation
from jax_metal_ops._src.core import placement, shards, transfers
from jax_metal_ops._src.core.choice import Work
from jax_metal_ops._src.core.derivatives import is_zero
from jax_metal_ops._src.core.op import Op
from jax_metal_ops._src.core.primitive import bind

# As in csrc/families/top_k.h.
_MOST_ON_GPU = 2**15


class TopK(Op):
    target, xla_gathers = "jax_metal_ops_top_k", True

    def run(self, x: Array, k: Any, implementation: Choice) -> list[Array]:
        return bind(self, x, axes=(x.ndim - 1,), k=k, implementation=implementation)

    def result_types(self, x: Any, *, k: Any, **_: Any) -> list[Any]:
        values = compat.retyped(x, (*compat.explicit_spec(x)[:-1], None), shape=(*x.shape[:-1], k))
        return [values, values.update(dtype=np.dtype(np.int32), weak_type=False)]

    def obstacle(self, on_gpu: bool, x: Any, *, k: Any, **_: Any) -> str | None:
        if not on_gpu:
            return None
        if x.dtype.itemsize > 4:
            return f"top_k of {x.dtype}"
        return f"a k over {_MOST_ON_GPU}" if isinstance(k, int) and k > _MOST_ON_GPU else None

    def work(self, *types: Any, **params: Any) -> Work:
        return super().work(*types, **params)._replace(selected=params["k"])

    def portable(self, x: Array, *, k: Any, **_: Any) -> list[Array]:
        return list(lax.top_k(x, k))

    def across_shards(
        self, shard: shards.Shard, x: Array, *, k: int, implementation: Choice, **_: Any
    ) -> list[Array]:
        """The candidates line up in the shards' order, so ties keep theirs."""
        last = x.ndim - 1
        values, positions = self.run(x, min(k, x.shape[last]), implementation)
        positions += shard.number(last).astype(np.int32) * np.int32(x.shape[last])
        # As bits, since XLA may widen halves for a collective, and so change a NaN.
        bits, positions = lax.all_gather(
            (dtypes.bits_of(values), positions), shard.across([last]), axis=last, tiled=True
        )
        values, chosen = self.run(bits.view(x.dtype), k, implementation)
        return [values, _taken(positions, chosen)]

    @transfers.of_numbers_allowed
    def jvp(self, operands: Any, tangents: Any, **params: Any) -> tuple[list[Array], list[Any]]:
        results, [x_dot] = bind(self, *operands, **params), tangents
        types = [compat.typeof(x) for x in results]
        dots: list[Any] = [ad.Zero(aval.to_tangent_aval()) for aval in types]
        if not is_zero(x_dot) and dtypes.is_float(types[0].dtype):
            take = placement.untyped(lambda *a: [_taken(*a)], [compat.typeof(x_dot)], types[:1])
            dots[:1] = take(x_dot, results[1])
        return results, dots


def _taken(x: Array, positions: Array) -> Array:
    return jnp.take_along_axis(x, positions, -1, mode="promise_in_bounds")


TOP_K = TopK("top_k", costs_like="top_k")


def top_k(operand: Any, k: Any, axis: Any, implementation: Choice) -> tuple[Array, Array]:
    check_implementation(implementation)
    k = k if jax.export.is_symbolic_dim(k) else arguments.static_integer("top_k: k", k)
    axis = arguments.static_integer("top_k: axis", axis)
    return _top_k(arguments.array("top_k", operand), k, axis, implementation)


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=compat.INLINE_EARLY)
def _top_k(x: Array, k: Any, axis: int, implementation: Choice) -> tuple[Array, Array]:
    x = jnp.asarray(x)
    if dtypes.is_complex(x.dtype):
        raise ValueError("top_k: the operand must not be complex")
    if not x.shape:
        raise ValueError("top_k: the operand must have an axis; got a scalar")
    [axis] = arguments.resolve_axes((axis,), x.ndim)
    length = x.shape[axis]
    if not 0 <= k <= length:
        bound = "nonnegative" if k < 0 else f"no larger than size along axis, {length}"
        raise ValueError(f"k argument to top_k must be {bound}; got {k}")
    if isinstance(length, int) and length > 2**31:
        raise ValueError(
            f"top_k: int32 indices would overflow along the operand's axis of {length}"
        )
    values, indices = TOP_K.run(jnp.moveaxis(x, axis, -1), k, implementation)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)
