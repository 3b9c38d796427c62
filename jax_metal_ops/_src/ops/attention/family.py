"""The limits and the cost of a call, which attention and its gradient share."""

import math

import _jax_metal_ops as native

from jax_metal_ops._src import dispatch
from jax_metal_ops._src.typing import Aval

from . import crossovers
from .operands import KERNEL_DTYPES, Operands


def unsupported(x: Operands[Aval]) -> str | None:
    """Names a limit of the kernels that a call exceeds. A kernel checks symbolic sizes itself."""
    *_, queries, heads, size = x.query.shape
    lengths = queries * heads, x.key.shape[-3]
    if x.query.dtype not in KERNEL_DTYPES:
        return f"attention in {x.query.dtype}"
    if isinstance(size, int) and size > native.max_head_size:
        return f"heads of over {native.max_head_size} elements"
    if any(isinstance(n, int) and n > native.max_attention_length for n in lengths):
        return "over 2^29 keys, or queries times heads"
    return None


def work(x: Operands[Aval]) -> dispatch.Work:
    *heads, queries, keys = x.scores_shape()
    each, unit = queries * keys * x.query.shape[-1], "multiply-adds"
    size = math.prod(heads) * each
    return dispatch.Work(
        crossovers.ATTENTION, x.query.dtype, size, each, unit=unit, metal_unit=unit
    )
