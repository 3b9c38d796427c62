"""The ops behind `randint`. They give the same bits as `jax.random`."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dispatch, dtypes
from jax_metal_ops._src.ops.fill import Fill, FillParams, Operands, Output, fields, first_line_axis
from jax_metal_ops._src.primitives import Candidates, bind
from jax_metal_ops._src.sharding import OutSharding, Placement
from jax_metal_ops._src.typing import ArrayLike, Aval

from . import crossovers, draws, keys


class Randint(Fill):
    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: Array | None) -> Array:
        width = 64 if dtype.itemsize == 8 else 32
        high, low = (keys.bits(settings.words(), i, width) for _ in range(2))
        least, span, multiplier, mask = (settings.number(high.dtype) for _ in range(4))

        def reduced(n: Array) -> Array:
            return jnp.where(span == 0, n, n % jnp.maximum(span, 1))

        offset = reduced(reduced(high & mask) * multiplier + reduced(low & mask))
        return (least + offset).astype(dtype)


class Randint4(Randint):
    """Draws 4-bit integers, which XLA packs two to a byte."""

    kernel_dtype = np.dtype(np.uint8)

    def candidates(
        self, x: Operands[Aval], params: FillParams
    ) -> Candidates[Operands[Array], FillParams]:
        """The kernel cannot write a byte that lies across two lines, since lines differ in their
        settings or restart the index. Such a call draws whole bytes, and casts them."""
        shape, start = params.shape, first_line_axis(x.settings, params.axes)
        is_known = compat.FFI_TAKES_NIBBLES and arguments.is_static(shape)
        if is_known and (math.prod(shape[start:]) % 2 == 0 or math.prod(shape[:start]) == 1):
            return super().candidates(x, params)
        return [dispatch.Candidate(None, lambda _: dispatch.Verdict(True, ""), self.through_bytes)]

    def through_bytes(self, x: Operands[Array], params: FillParams) -> list[Array]:
        [drawn] = bind(RANDINT, x, dataclasses.replace(params, dtype=np.dtype(np.int8)))
        return [drawn.astype(params.dtype)]


RANDINT = Randint("randint", crossovers.UNIFORM)
RANDINT4 = Randint4("randint4", crossovers.UNIFORM)


def _integers(value: ArrayLike) -> ArrayLike:
    if type(value) is int and abs(value) < 2**31:
        return value  # Passing it to jit as it is spares an eager call a transfer of its own.
    x = jnp.asarray(arguments.array("randint", value))
    whole_bytes = jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits >= 8
    return x if whole_bytes else x.astype(int)


def randint(
    key: ArrayLike, minval: ArrayLike, maxval: ArrayLike, output: Output, out_sharding: OutSharding
) -> Array:
    if not jnp.issubdtype(output.dtype, jnp.integer):
        raise TypeError(f"randint only accepts integer dtypes, got {output.dtype}")
    operands = keys.checked(key), _integers(minval), _integers(maxval)
    return Placement(None, out_sharding).make(_randint, operands, (output,))


def _saturate(x: Array, dtype: np.dtype) -> Array:
    own, other = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
    limits = np.array([max(own.min, other.min), min(own.max, other.max)], x.dtype)
    return jnp.clip(x, *limits).astype(dtype)


def _range_fields(minval: Array, maxval: Array, dtype: np.dtype) -> list[fields.Field]:
    """Gives the fields `least`, `span`, `multiplier` and `mask`, for a draw made in `dtype`."""
    info = jnp.iinfo(dtype)
    least, bound = _saturate(minval, dtype), _saturate(maxval, dtype)
    # A bound beyond the dtype lets its highest value be drawn. The span may then wrap to zero.
    beyond = maxval > np.array(min(info.max, jnp.iinfo(maxval.dtype).max), maxval.dtype)
    span = dtypes.bits_of(bound - least)
    span = jnp.where(bound > least, span + beyond.astype(span.dtype), 1)
    # The multiplier is 2^bits modulo the span, except that JAX lets this square wrap.
    root = np.array(2 ** (info.bits // 2), span.dtype) % jnp.maximum(span, 1)
    return [least, span, root * root % jnp.maximum(span, 1), 2**info.bits - 1]


def _randint(key: Array, minval: Array, maxval: Array, output: Output) -> Array:
    key = keys.single("randint", keys.wrapped(key))
    shape, dtype = output.shape, output.dtype
    minval, maxval = jnp.asarray(minval), jnp.asarray(maxval)
    draws.check_broadcast("randint", shape, minval, maxval)
    info, drawn = jnp.iinfo(dtype), dtype
    if info.bits < (32 if compat.RANDINT_DRAWS_32_BITS else 8):
        drawn = np.dtype(np.int32)
        minval = jnp.clip(minval.astype(drawn), info.min, info.max)
        maxval = jnp.clip(maxval.astype(drawn), info.min, info.max + 1)
    op = RANDINT4 if info.bits == 4 else RANDINT
    stored = output if info.bits >= 4 else output._replace(dtype=np.dtype(np.int8))

    def plain(key: Array, minval: Array, maxval: Array) -> Array:
        return jax.random.randint(key, shape, minval, maxval, drawn)

    def kernel(key: Array, minval: Array, maxval: Array) -> Array:
        rank = len(shape)
        bounds = lax.broadcast_to_rank(minval, rank), lax.broadcast_to_rank(maxval, rank)
        settings = [0, *map(keys.words, jax.random.split(key)), *_range_fields(*bounds, drawn)]
        return op.run(stored, settings)

    values = draws.draw("randint", plain, kernel, output._replace(dtype=drawn), key, minval, maxval)
    return values.astype(dtype)
