"""Dropout's arguments, its two operands, and its draws in plain JAX.

`jax.random.bernoulli` draws each element from Threefry of the element's index. So a kernel, a block
or a shard can draw its own part of the mask, given only the index at which each head starts.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.numerics import nan_unless
from jax_metal_ops._src.ops.fill import fields
from jax_metal_ops._src.ops.random import keys
from jax_metal_ops._src.typing import Shape, Size

_NAME = "dot_product_attention"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    key: Array
    keep: Any  # A pair is kept with this probability. Its dtype decides how many bits are drawn.
    factor: Any = None  # The weights that are kept are multiplied by this, or else by 1 / keep.
    # If this is set, all batch entries and heads draw alike.
    is_shared: bool = dataclasses.field(default=False, metadata={"static": True})
    # If this is set, the rate is traced, and so may be differentiated.
    is_traced: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def bits(self) -> int:
        return 64 if self.keep.dtype.itemsize == 8 else 32

    def _factor(self) -> Array:
        if self.factor is not None:
            return self.factor
        is_valid = (self.keep > 0) & (self.keep <= 1)
        return nan_unless(is_valid, 1 / self.keep) if self.is_traced else 1 / self.keep

    def _held_factor(self, dtype: np.dtype) -> Array | float:
        """Gives the part of the factor that the settings hold. They store it as the bits of an
        f32, so it has no derivative there, and too few digits for an f64 call."""
        return 1.0 if dtype == np.float64 else lax.stop_gradient(self._factor())

    def _drawn_shape(self, scores: Shape) -> Shape:
        return (*[1] * (len(scores) - 2), *scores[-2:]) if self.is_shared else scores

    def operands(self, scores: Shape, dtype: np.dtype) -> tuple[Array, Array | None]:
        """Gives the settings and the starts. No kernel can draw from other keys than Threefry's, so
        for those it gives each pair's factor, and no starts."""
        shape = self._drawn_shape(scores)
        factor = jnp.asarray(self._held_factor(dtype), np.float32)
        keep = lax.stop_gradient(self.keep).astype(f"f{self.bits // 8}")
        if not keys.is_threefry(self.key):
            return jax.random.bernoulli(self.key, keep, shape) * factor, None
        keys.mark_used(self.key)
        # JAX keeps a pair if the top bits of its draw, read as a fraction, are less than `keep`.
        used = jnp.finfo(keep.dtype).nmant
        limit = (
            jnp.ceil(keep * 2.0**used).astype(dtypes.unsigned(keep.dtype)) << (self.bits - used)
        ) - 1
        settings = fields.pack([keys.words(self.key), limit, factor], len(scores))[..., :5]
        starts = [x[..., :1] for x in jnp.broadcast_arrays(*fields.row_starts(shape))]
        return settings, jnp.stack(starts, -1)

    def corrected(self, output: Array) -> Array:
        """Applies whatever of the factor the settings do not hold."""
        if not (self.is_traced or output.dtype == np.float64):
            return output
        return output * (self._factor() / self._held_factor(output.dtype)).astype(output.dtype)


def checked(rate: Any, key: Any) -> Dropout | None:
    rate = arguments.array(f"{_NAME}'s dropout_rate", arguments.real(rate))
    if np.ndim(rate) or dtypes.is_complex(jnp.result_type(rate)):
        raise TypeError(f"{_NAME}: dropout_rate must be one real number; got {rate!r}")
    is_traced = arguments.is_traced(rate)
    rate = np.asarray(rate) if isinstance(rate, Array) and not is_traced else rate
    if not (is_traced or 0 <= rate < 1):
        raise ValueError(f"{_NAME}: dropout_rate must be in [0, 1); got {rate}")
    if not is_traced and rate == 0:
        return None
    if key is None:
        raise ValueError(f"{_NAME}: a dropout_rate that is traced or over 0 needs a dropout_key")
    try:
        key = keys.typed(_NAME, key)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{_NAME}: dropout_key must be one random key: {error}") from None
    if type(rate) is not float and not (dtypes.is_float(rate.dtype) and rate.dtype.itemsize >= 4):
        rate = rate.astype(np.float32)
    return Dropout(key, 1 - rate, is_traced=is_traced)


def factors(settings: Array, starts: Array | None, i: Array, keys: Size, bits: int) -> Array:
    """Gives each pair's factor from the operands. `i` numbers the queries, along the axis before
    last."""
    if starts is None:
        return settings
    *key, low_limit, high_limit, factor = jnp.split(settings, 5, -1)
    index = fields.add(
        (starts[..., :1], starts[..., 1:]), fields.times(i, jnp.asarray(keys, np.uint32))
    )
    j = lax.broadcast_to_rank(lax.iota(np.uint32, keys), starts.ndim)
    low, high = fields.add(index, (j, np.uint32(0)))
    first, second = threefry2x32_p.bind(
        *compat.varying_alike(*jnp.broadcast_arrays(*key, high, low))
    )
    if bits == 64:
        is_kept = (first < high_limit) | ((first == high_limit) & (second <= low_limit))
    else:
        is_kept = first ^ second <= low_limit
    return jnp.where(is_kept, lax.bitcast_convert_type(factor, np.float32), 0)
