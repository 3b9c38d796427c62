"""What attention's two ops share."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src import compat
from jax_metal_ops._src.core import choice
from jax_metal_ops._src.core.op import Op
from jax_metal_ops._src.dtypes import arithmetic
from jax_metal_ops._src.ops.attention.portable import Operands
from jax_metal_ops._src.ops.attention.window import LONGEST

KERNEL_DTYPES = {*map(np.dtype, (np.float32, jnp.bfloat16, np.float16))}
_WIDEST_HEAD = 256
SHARED = len(Operands._fields)
PARAMETERS = "left", "right", "exact", "known_scale", "implementation"


class AttentionOp(Op):
    """The parameter `known_scale` is the scale's value if that is a constant, the call names no
    implementation, and it wants no residual. Only then may another library take the call."""

    attributes: Sequence[tuple[str, type]] = (
        ("left", np.int64),
        ("right", np.int64),
        ("exact", bool),
    )

    def obstacle(self, on_gpu: bool, query: Any, key: Any, *_: Any, **__: Any) -> str | None:
        """A symbolic size is left for the kernel to check."""
        *_batch, queries, heads, size = query.shape
        if query.dtype not in KERNEL_DTYPES:
            return f"attention in {query.dtype}"
        if isinstance(size, int) and size > _WIDEST_HEAD:
            return f"heads of over {_WIDEST_HEAD} elements"
        if any(isinstance(n, int) and n > LONGEST for n in (queries * heads, key.shape[-3])):
            return "over 2^29 keys, or queries times heads"
        return None

    def work(self, *types: Any, **_: Any) -> choice.Work:
        x = Operands(*types[:SHARED])
        *heads, queries, keys = x.scores_shape()
        each = queries * keys * x.query.shape[-1]
        size = math.prod(heads) * each
        return choice.Work(self.costs_like, x.query.dtype, size, each, unit="multiply-adds")


def per_query(query: Any, count: int = 2) -> Any:
    """The type of `count` numbers for each query, such as the two statistics."""
    (*batch, t, n, _), spec = query.shape, compat.explicit_spec(query)
    changes = {"shape": (*batch, n, t, count), "dtype": arithmetic(query.dtype), "weak_type": False}
    return compat.retyped(query, (*spec[:-3], spec[-2], spec[-3], None), **changes)
