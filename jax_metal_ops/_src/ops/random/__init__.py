"""The fills that draw from a random key."""

from jax_metal_ops._src.ops.random import keys
from jax_metal_ops._src.ops.random.floats import NORMAL, UNIFORM, unusual_mode
from jax_metal_ops._src.ops.random.integers import randint
from jax_metal_ops._src.ops.random.unique import unique

__all__ = ["NORMAL", "UNIFORM", "keys", "randint", "unique", "unusual_mode"]
