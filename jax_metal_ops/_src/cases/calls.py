"""Makes calls of JAX, PyTorch and MLX that are ready for a clock to time."""

import importlib.util
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import numpy as np

# This is one of our public functions, or something that takes the same arguments.
Function = Callable[..., Any]
# These are a library's alternatives for computing one case. The fastest of them counts.
Calls = list[partial[object]]


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def jitted(function: Function, *arrays: object, **options: object) -> Calls:
    """The arrays become arguments of the compiled program, and the options become constants."""
    return [partial(jax.jit(partial(function, **options)), *arrays)]


def compiled_by_mlx(mx: ModuleType, function: Function, *arrays: jax.Array) -> Calls:
    """Copies the arrays to MLX beforehand, so that only the function is timed."""
    copies = (mx.array(np.asarray(x, np.float32)).astype(getattr(mx, x.dtype.name)) for x in arrays)
    compiled = mx.compile(function)
    return [partial(lambda *copies: mx.eval(compiled(*copies)), *copies)]
