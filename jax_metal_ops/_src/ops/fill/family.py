"""What all fills share. docs/ffi.md lists each one's fields."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import compat
from jax_metal_ops._src.arguments import Axes, Shape
from jax_metal_ops._src.backends import Choice
from jax_metal_ops._src.core import choice, shards
from jax_metal_ops._src.core.op import Op, missing
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.ops.fill import fields


class Fill(Op):
    """A fill defines `element`. Its operands are the array that it reads, if any, and settings."""

    target, attributes, uses_workspace = "jax_metal_ops_fill", [("byte", np.int64)], False
    # (settings, i, dtype, x), giving the elements at the indices `i` in plain JAX, from the fields
    # after `first`. x64 is on, for the indices, but it must use no f64 unless it gives that.
    element = missing("portable form")

    def run(
        self,
        shape: Shape,
        dtype: np.dtype,
        own_fields: Sequence[fields.Field],
        implementation: Choice,
        *,
        x: Array | None = None,
        counted_from: int = 0,
        weak_type: bool = False,
        byte: int = -1,
    ) -> Array:
        """The fields broadcast to `shape`. The index counts the axes from `counted_from` on."""
        settings = fields.pack(own_fields, len(shape))
        padded = settings.ndim > len(shape)
        full_shape = (*shape, 1) if padded else shape
        [result] = bind(
            self,
            None if x is None else x.reshape(full_shape),
            settings,
            axes=tuple(range(counted_from, len(full_shape))),
            shape=full_shape,
            dtype=np.dtype(dtype),
            weak_type=weak_type,
            byte=byte,
            implementation=implementation,
        )
        return lax.squeeze(result, [len(shape)]) if padded else result

    def result_types(self, x: Any, settings: Any, **params: Any) -> list[Any]:
        """It is sharded as the array that it reads, or else as its settings are."""
        like = settings if x is None else x
        changes = {name: params[name] for name in ("shape", "dtype", "weak_type")}
        return [compat.retyped(like, compat.explicit_spec(like), **changes)]

    def work(self, *types: Any, **params: Any) -> choice.Work:
        shape = params["shape"]
        first = first_line_axis(types[1], params["axes"])
        return choice.along(self.costs_like, params["dtype"], shape, range(first, len(shape)))

    def portable(self, x: Any, settings: Array, *, shape: Shape, **params: Any) -> list[Array]:
        reader = fields.Reader(settings)
        values = self.element(reader, reader.index(shape, params["axes"]), params["dtype"], x)
        return [jnp.broadcast_to(values, shape)]

    def across_shards(
        self, shard: shards.Shard, x: Any, settings: Array, axes: Axes, **params: Any
    ) -> Any:
        """From the last split axis on, a shard's indices run on without a gap. Each such run gets
        its own `first`."""
        last = max(axis for axis in axes if shard.names[axis])
        first = settings[..., :1], settings[..., 1:2]
        for axis in range(axes[0], last + 1):
            stride = math.prod(shard.whole[axis + 1 :])
            first = fields.add(first, fields.times(shard.number(axis), shard.shape[axis] * stride))
            if axis < last:
                sizes = [size if i == axis else 1 for i, size in enumerate(shard.shape)]
                places = lax.broadcasted_iota(np.uint32, sizes, axis)
                first = fields.add(first, fields.times(places, stride))
        parts = *first, settings[..., 2:]
        settings = jnp.concatenate(
            [jnp.broadcast_to(part, (*first[0].shape[:-1], part.shape[-1])) for part in parts], -1
        )
        return bind(self, x, settings, axes=tuple(range(last, len(shard.shape))), **params)


def first_line_axis(settings: Any, axes: Axes) -> int:
    """A line is the part along which the settings do not vary."""
    return max((axis + 1 for axis in axes[:-1] if settings.shape[axis] != 1), default=axes[0])
