"""What all the fills share. A fill computes each element from its index and a few settings."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dispatch, sharding
from jax_metal_ops._src.primitives import LineParams, Op, bind
from jax_metal_ops._src.typing import Aval, Axes, Choice, DTypeLike, Shape, Size, T

from . import fields


class Output(NamedTuple):
    """The array that a caller asks for, and the implementation that is to write it."""

    shape: Shape
    dtype: np.dtype
    implementation: Choice
    weak_type: bool = False
    byte: int = -1  # Every byte of the array has this value, unless it is -1.


@arguments.allows_scalar_transfers
def checked_output(
    shape: Shape | Size, dtype: DTypeLike | None, implementation: Choice, default: type = float
) -> Output:
    """Checks these arguments of a public function, and gives them in a form that jit takes as
    static. `default` stands in for a dtype of None."""
    arguments.check_implementation(implementation)
    dtype = arguments.static_dtype(dtype, default)
    return Output(arguments.static_shape(shape), dtype, implementation)


class Operands(NamedTuple, Generic[T]):
    input: T | None  # Only a fill that maps an array has one.
    settings: T  # docs/ffi.md lists each op's fields.


@dataclasses.dataclass(frozen=True, kw_only=True)
class FillParams(LineParams):
    """Holds the fields of an `Output`. An element's index counts through `axes`, and starts from
    the field `first`."""

    shape: Shape
    dtype: np.dtype
    weak_type: bool
    byte: int

    def attributes(self) -> dict[str, object]:
        return super().attributes() | {"byte": np.int64(self.byte)}

    def batched(self, dim: int, size: Size) -> Self:
        return super().batched(dim, size).for_shard((*self.shape[:dim], size, *self.shape[dim:]))

    def for_shard(self, shape: Shape) -> Self:
        return dataclasses.replace(self, shape=shape)


class Fill(Op[Operands[Array], Operands[Aval], FillParams]):
    """A fill gives `element`, and the rules of an `Op` follow from that."""

    target = "jax_metal_ops_fill"
    split_axes = ("columns",)
    counts_elements = True

    @abc.abstractmethod
    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: Array | None) -> Array:
        """Computes the elements at the indices `i` in plain JAX, from the fields after `first`.

        x64 is on, for the sake of the indices. But it must use no f64 unless the result is f64.
        """

    def run(
        self, output: Output, own: Sequence[fields.Field], x: Array | None = None, start: int = 0
    ) -> Array:
        """Applies the op. `own` lists its fields, beginning with `first`, and each must broadcast
        to the output. An element's index counts through the axes from the axis `start` on."""
        rank = len(output.shape)
        settings = fields.pack(own, rank)
        padded = output._replace(shape=(*output.shape, 1)) if settings.ndim > rank else output
        params = FillParams(axes=tuple(range(start, len(padded.shape))), **padded._asdict())
        operands = Operands(None if x is None else x.reshape(padded.shape), settings)
        [result] = bind(self, operands, params)
        return lax.squeeze(result, range(rank, result.ndim))

    def result_types(self, x: Operands[Aval], params: FillParams) -> list[Aval]:
        """The result is sharded as the input is, or as the settings are if there is no input."""
        like = x.settings if x.input is None else x.input
        changes = {"shape": params.shape, "dtype": params.dtype, "weak_type": params.weak_type}
        return [compat.retyped(like, compat.explicit_spec(like), **changes)]

    def work(self, x: Operands[Aval], params: FillParams) -> dispatch.Work:
        axes = range(first_line_axis(x.settings, params.axes), len(params.shape))
        return dispatch.Work.on_lines(self.crossovers, params.dtype, params.shape, axes)

    def xla_form(self, x: Operands[Array], params: FillParams) -> list[Array]:
        reader = fields.Reader(x.settings)
        index = reader.index(params.shape, params.axes)
        return [jnp.broadcast_to(self.element(reader, index, params.dtype, x.input), params.shape)]

    def across_shards(
        self, shard: sharding.Shard, x: Operands[Array], params: FillParams
    ) -> list[Array]:
        """From the last split axis on, a shard's indices form runs without gaps. This gives each
        run its own `first`, and fills the shard as a batch of such runs."""
        settings, axes = x.settings, params.axes
        last = max(axis for axis in axes if shard.mesh_axes([axis]))
        first = settings[..., :1], settings[..., 1:2]
        for axis in range(axes[0], last + 1):
            stride = math.prod(shard.whole[axis + 1 :])
            before = fields.times(shard.position(axis), shard.shape[axis] * stride)
            first = fields.add(first, before)
            if axis < last:
                sizes = [size if i == axis else 1 for i, size in enumerate(shard.shape)]
                places = lax.broadcasted_iota(np.uint32, sizes, axis)
                first = fields.add(first, fields.times(places, stride))
        parts, runs = (*first, settings[..., 2:]), first[0].shape[:-1]
        settings = jnp.concatenate([jnp.broadcast_to(v, (*runs, v.shape[-1])) for v in parts], -1)
        params = dataclasses.replace(params, axes=tuple(range(last, len(shard.shape))))
        return bind(self, Operands(x.input, settings), params)


def first_line_axis(settings: Aval, axes: Axes) -> int:
    """A fill's line spans the last axes, along which the settings do not vary."""
    return max((axis + 1 for axis in axes[:-1] if settings.shape[axis] != 1), default=axes[0])
