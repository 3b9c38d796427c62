"""Decides whether a kernel should overwrite its input.

Doing so halves the memory that attention needs. It is always correct, since XLA copies an input
that is still needed, but that copy costs as much as a softmax. So this is a guess.
"""

from typing import Any

import _jax_metal_ops as native
from jax.extend.mlir import ir

from jax_metal_ops._src.core.origins import is_view

_COMPUTATIONS = {
    "func.call",
    *(f"stablehlo.{name}" for name in ("dot_general", "add", "multiply", "divide", "convert")),
}


def is_fresh(value: Any) -> bool:
    """Whether the program has just computed this, and nothing has used it yet."""
    users = 0
    while isinstance(value.owner, ir.Operation | ir.OpView) and len(list(value.uses)) == users:
        operation = value.owner.operation
        if not is_view(operation) and operation.name != "stablehlo.transpose":
            return operation.name in _COMPUTATIONS
        value, users = operation.operands[0], 1
    return False


def is_safe(platform: str | None, implementation: str | None) -> bool:
    """If Metal fails halfway, the CPU kernels need the input whole."""
    return not (platform == "cpu" and implementation != "cpu" and native.metal_is_built())
