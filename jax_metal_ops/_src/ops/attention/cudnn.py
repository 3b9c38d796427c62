"""The forward pass by cuDNN, through JAX, where it has our meaning and beats our kernel.

It takes no gradient, as it adds those with atomics and their bits do not repeat. It takes no bias
or mask, as a row of huge negative scores comes out as zeros.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_metal_ops._src.backends import cuda
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.ops.attention.portable import (
    Operands,
    Visibility,
    hides_no_row,
    unread_pairs,
)
from jax_metal_ops._src.ops.attention.window import OPEN

# From timings of both on an H200.
_NARROWEST_HEAD = 32
_TILE = 128  # queries and keys, of which over half must be real
_BUSY_TILES = 48  # it does not split the keys, so with fewer it wins only where those are few
_FEW_KEYS = 1024
_QUERIES_TO_REPAY_CLEANING = 2048


def _can_take(x: Operands, left: int, right: int) -> bool:
    size, widest = x.query.shape[-1], 256 if cuda.architectures()[0] >= 90 else 128
    if x.query.dtype.itemsize != 2 or size % 8 or size > widest:
        return False
    if any(each is not None for each in (x.bias, x.mask, x.offsets)) or right not in (0, OPEN):
        return False
    if left == OPEN:
        return True
    queries, keys = x.scores_shape()[-2:]
    return right == 0 and left < 2**30 and queries <= keys and hides_no_row(x, left, right)


def is_faster(x: Operands, *, left: int, right: int, known_scale: float | None, **_: Any) -> bool:
    """`x` holds types, with static sizes."""
    if known_scale is None or not 0 < known_scale < 2**32 or not _can_take(x, left, right):
        return False
    *heads, queries, keys = x.scores_shape()
    tiles = math.prod(heads) * math.ceil(queries / _TILE)
    return (
        x.query.shape[-1] >= _NARROWEST_HEAD
        and min(queries, keys) > _TILE // 2
        and (tiles >= _BUSY_TILES or keys <= _FEW_KEYS)
        and (queries >= _QUERIES_TO_REPAY_CLEANING or hides_no_row(x, left, right))
        # Its grid has 16 bits for the batch, and for the heads.
        and max(math.prod(heads[:-1]), heads[-1]) < 2**16
        and max(x.query.size, x.key.size) < 2**31
    )


def accepts(x: Operands, *, left: int, right: int, known_scale: float, **_: Any) -> bool:
    """Whether the call compiles. What JAX and cuDNN refuse depends on their versions and on the
    GPU, and neither can be asked in any other way."""
    types = tuple(None if each is None else (each.shape, each.dtype) for each in x)
    return _compiles(types, left, right, known_scale)


@functools.lru_cache(maxsize=1024)
def _compiles(types: tuple[Any, ...], left: int, right: int, known_scale: float) -> bool:
    gpu = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cuda")[0])
    operands = (each and jax.ShapeDtypeStruct(*each, sharding=gpu) for each in types)
    call = functools.partial(attention, left=left, right=right, known_scale=known_scale)
    try:
        jax.jit(call).lower(*operands).compile()
    except Exception:  # they refuse with errors of many classes
        return False
    return True


def attention(*operands: Any, left: int, right: int, known_scale: float, **_: Any) -> list[Array]:
    """A call with a `known_scale` has no use for the statistics."""
    x = Operands(*operands)
    *batch, _heads, queries, keys = x.scores_shape()
    seeing, seen = Visibility(x, left, right).rows()

    def lengths(given: Array | None, most: int) -> Array | None:
        if given is None:
            return None
        return jnp.broadcast_to(jnp.clip(given[..., 0, 0, 0], 1, most), batch).ravel()

    # It multiplies hidden values by zero, which would spread their NaN.
    arrays = x.query, x.key, keep(seen, x.value)
    output = jax.nn.dot_product_attention(
        *(each.reshape(-1, *each.shape[-3:]) for each in arrays),
        scale=known_scale,
        is_causal=right == 0,
        query_seq_lengths=lengths(x.query_lengths, queries),
        key_value_seq_lengths=lengths(x.key_lengths, keys),
        local_window_size=None if left == OPEN else (left, 0),
        implementation="cudnn",
    )
    return [keep(seeing, output.reshape(x.query.shape)), unread_pairs(x)]
