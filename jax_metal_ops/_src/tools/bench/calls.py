"""What the contenders share."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def make_input(shape: tuple[int, ...], dtype: str) -> Array:
    """A drawn block, repeated: drawing every element would take longer than the timing."""
    block = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    return jax.jit(lambda block: jnp.resize(block.astype(dtype), shape))(block)
