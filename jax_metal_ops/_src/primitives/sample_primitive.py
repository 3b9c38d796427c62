"""The primitive that finds each row's cutoff, and draws from above it."""

from typing import Any

import numpy as np

from jax_metal_ops._src import compat, dtypes
from jax_metal_ops._src.lowering import portable_sample
from jax_metal_ops._src.primitives.primitive import Rules, define


def _abstract_eval(x: Any, _: Any, **__: Any) -> list[Any]:
    spec = compat.explicit_spec(x)[:-1]
    rows = compat.retyped(x, spec, shape=x.shape[:-1], dtype=np.dtype(np.int32), weak_type=False)
    return [rows.update(shape=(*rows.shape, 2), dtype=dtypes.arithmetic(x.dtype)), rows]


sample_p = define(
    "jax_metal_ops_sample",
    _abstract_eval,
    Rules(portable_sample.sample, lambda **_: {}, on_shard=None, reduces=True),
)
