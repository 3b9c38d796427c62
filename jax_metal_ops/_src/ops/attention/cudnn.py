"""Runs the forward pass with cuDNN, through JAX, where that has our meaning and beats our kernel.

cuDNN takes no gradient, because it adds those up with atomics, so their bits do not repeat. It
takes no bias or mask, because it turns a row of huge negative scores into zeros.
"""

import functools
import math

import jax
import jax.numpy as jnp

from jax_metal_ops._src import compat, dispatch
from jax_metal_ops._src.backends import cuda
from jax_metal_ops._src.dispatch import Verdict
from jax_metal_ops._src.numerics import masked
from jax_metal_ops._src.typing import Array, Aval

from .family import AttentionParams, Operands
from .window import OPEN
from .xla_form import Visibility, hides_no_row, unread_pairs

# These come from timings of cuDNN and our kernel on an H200.
_NARROWEST_HEAD = 32
_TILE = 128  # cuDNN's tiles have this many queries and keys, and over half of them must be real.
_BUSY_TILES = 48  # cuDNN does not split the keys, so with fewer tiles it wins only if they are few.
_FEW_KEYS = 1024
_QUERIES_TO_REPAY_CLEANING = 2048


def _has_our_meaning(x: Operands[Aval], params: AttentionParams) -> bool:
    left, right, scale = params.left, params.right, params.known_scale
    if scale is None or not 0 < scale < 2**32:
        return False
    size, widest = x.query.shape[-1], 256 if cuda.architectures()[0] >= 90 else 128
    if x.query.dtype.itemsize != 2 or size % 8 or size > widest:
        return False
    if any(each is not None for each in (x.bias, x.mask, x.offsets)) or right not in (0, OPEN):
        return False
    if left == OPEN:
        return True
    queries, keys = x.scores_shape()[-2:]
    return right == 0 and left < 2**30 and queries <= keys and hides_no_row(x, params)


def _is_faster(x: Operands[Aval], params: AttentionParams) -> bool:
    *heads, queries, keys = x.scores_shape()
    tiles = math.prod(heads) * math.ceil(queries / _TILE)
    return (
        x.query.shape[-1] >= _NARROWEST_HEAD
        and min(queries, keys) > _TILE // 2
        and (tiles >= _BUSY_TILES or keys <= _FEW_KEYS)
        and (queries >= _QUERIES_TO_REPAY_CLEANING or hides_no_row(x, params))
        # cuDNN's grid has 16 bits for the batch, and for the heads.
        and max(math.prod(heads[:-1]), heads[-1]) < 2**16
        and max(x.query.size, x.key.size) < 2**31
    )


@functools.lru_cache(maxsize=1024)
def _compiles(x: Operands[Aval], params: AttentionParams) -> bool:
    """What JAX and cuDNN refuse depends on their versions and on the GPU. The only way to find out
    is to compile the call."""
    gpu = compat.single_device_sharding(jax.local_devices(backend="cuda")[0])
    types = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=gpu), x)
    try:
        jax.jit(attention, static_argnums=1).lower(types, params).compile()
    except Exception:  # They refuse with errors of many classes.
        return False
    return True


def judge(x: Operands[Aval], params: AttentionParams, request: dispatch.Request) -> Verdict | None:
    """cuDNN is considered only for a call that would otherwise get our CUDA kernel by default."""
    ours = None if request.implementation else dispatch.judge_kernel("cuda", request)
    if not (ours and ours.accepts and request.is_for_one_device):
        return None
    if params.is_differentiated:
        return Verdict(False, "cuDNN's gradient would not repeat its bits")
    if not _has_our_meaning(x, params):
        return Verdict(False, "cuDNN does not take this dtype, head size or these options")
    if not _is_faster(x, params):
        return Verdict(False, "cuDNN is slower at this shape")
    if not _compiles(x, params):
        return Verdict(False, "cuDNN fails to compile this call")
    return Verdict(True, "it is faster here, and has the same meaning")


def attention(x: Operands[Array], params: AttentionParams) -> list[Array]:
    """Gives no real statistics, because a call that has a `known_scale` does not read them."""
    left, right = params.left, params.right
    *batch, _heads, queries, keys = x.scores_shape()
    seeing, seen = Visibility(x, params).rows()

    def lengths(given: Array | None, most: int) -> Array | None:
        if given is None:
            return None
        return jnp.broadcast_to(jnp.clip(given[..., 0, 0, 0], 1, most), batch).ravel()

    # cuDNN multiplies hidden values by zero, which would spread their NaN.
    arrays = x.query, x.key, masked(seen, x.value)
    output = jax.nn.dot_product_attention(
        *(each.reshape(-1, *each.shape[-3:]) for each in arrays),
        scale=params.known_scale,
        is_causal=right == 0,
        query_seq_lengths=lengths(x.query_lengths, queries),
        key_value_seq_lengths=lengths(x.key_lengths, keys),
        local_window_size=None if left == OPEN else (left, 0),
        implementation="cudnn",
    )
    return [masked(seeing, output.reshape(x.query.shape)), unread_pairs(x)]
