"""The op behind `top_k`. It works along the last axis."""

import dataclasses
from typing import Generic, NamedTuple

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dispatch, dtypes, sharding
from jax_metal_ops._src.primitives import LineParams, Op, bind
from jax_metal_ops._src.typing import ArrayLike, Aval, Choice, Dots, Jvp, Size, T

from . import crossovers


class Operands(NamedTuple, Generic[T]):
    input: T


Arrays = Operands[Array]
Types = Operands[Aval]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopKParams(LineParams):
    k: Size


class TopK(Op[Arrays, Types, TopKParams]):
    target = "jax_metal_ops_top_k"
    split_axes = ("length",)
    xla_gathers = True

    def run(self, x: Array, k: Size, implementation: Choice) -> list[Array]:
        params = TopKParams(axes=(x.ndim - 1,), k=k, implementation=implementation)
        return bind(self, Operands(x), params)

    def result_types(self, x: Types, params: TopKParams) -> list[Aval]:
        spec = (*compat.explicit_spec(x.input)[:-1], None)
        values = compat.retyped(x.input, spec, shape=(*x.input.shape[:-1], params.k))
        return [values, values.update(dtype=np.dtype(np.int32), weak_type=False)]

    def unsupported(self, x: Types, params: TopKParams, on_gpu: bool) -> str | None:
        if on_gpu and x.input.dtype.itemsize > 4:
            return f"top_k of {x.input.dtype}"
        if on_gpu and isinstance(params.k, int) and params.k > native.most_top_k_on_gpu:
            return f"a k over {native.most_top_k_on_gpu}"
        return None

    def work(self, x: Types, params: TopKParams) -> dispatch.Work:
        return super().work(x, params)._replace(selected=params.k)

    def xla_form(self, x: Arrays, params: TopKParams) -> list[Array]:
        return list(lax.top_k(x.input, params.k))

    def across_shards(self, shard: sharding.Shard, x: Arrays, params: TopKParams) -> list[Array]:
        """Selects from every shard's own top k. Those line up in order, so ties keep theirs."""
        [last], length = params.axes, shard.shape[-1]
        values, positions = self.run(x.input, min(params.k, length), params.implementation)
        positions += shard.position(last).astype(np.int32) * np.int32(length)
        # They travel as bits, since XLA may widen half precision for a collective and change a NaN.
        bits, positions = lax.all_gather(
            (dtypes.bits_of(values), positions), shard.mesh_axes([last]), axis=last, tiled=True
        )
        values, chosen = self.run(bits.view(x.input.dtype), params.k, params.implementation)
        return [values, _taken(positions, chosen)]

    def jvp(self, x: Arrays, dots: Dots, params: TopKParams) -> Jvp:
        values, positions = bind(self, x, params)
        types = [compat.typeof(dots["input"])], [compat.typeof(values)]
        take = sharding.with_auto_sharding(lambda *arrays: [_taken(*arrays)], *types)
        return [values, positions], take(dots["input"], positions)


def _taken(x: Array, positions: Array) -> Array:
    return jnp.take_along_axis(x, positions, -1, mode="promise_in_bounds")


TOP_K = TopK("top_k", crossovers.TOP_K)


def check_k(k: Size, length: Size) -> None:
    if not 0 <= k <= length:
        bound = "nonnegative" if k < 0 else f"no larger than size along axis, {length}"
        raise ValueError(f"k argument to top_k must be {bound}; got {k}")


def top_k(operand: ArrayLike, k: Size, axis: int, implementation: Choice) -> tuple[Array, Array]:
    arguments.check_implementation(implementation)
    k = k if jax.export.is_symbolic_dim(k) else arguments.static_integer("top_k: k", k)
    axis = arguments.static_integer("top_k: axis", axis)
    return _top_k(arguments.array("top_k", operand), k, axis, implementation)


@compat.inlined_jit(static_argnums=(1, 2, 3))
def _top_k(x: Array, k: Size, axis: int, implementation: Choice) -> tuple[Array, Array]:
    x = jnp.asarray(x)
    if dtypes.is_complex(x.dtype):
        raise ValueError("top_k: the operand must not be complex")
    if not x.shape:
        raise ValueError("top_k: the operand must have an axis; got a scalar")
    [axis] = arguments.resolve_axes((axis,), x.ndim)
    length = x.shape[axis]
    check_k(k, length)
    if isinstance(length, int) and length > 2**31:
        raise ValueError(
            f"top_k: int32 indices would overflow along the operand's axis of {length}"
        )
    values, indices = TOP_K.run(jnp.moveaxis(x, axis, -1), k, implementation)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis)
