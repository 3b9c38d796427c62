"""The primitive that finds each row's cutoff, and draws from above it."""

from typing import Any

import numpy as np

from jax_metal_ops._src.core import dtypes, placement
from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.primitive import Rules, define
from jax_metal_ops._src.lowering import portable_sample


def _abstract_eval(x: Any, _: Any, *, axes: Axes, **__: Any) -> list[Any]:
    return [
        placement.reduced(x, axes, (2,), dtype=dtypes.arithmetic(x.dtype)),
        placement.reduced(x, axes, dtype=np.dtype(np.int32)),
    ]


sample_p = define(
    "jax_metal_ops_sample",
    _abstract_eval,
    Rules(portable_sample.sample, lambda **_: {}, on_shard=None, reduces=True),
)
