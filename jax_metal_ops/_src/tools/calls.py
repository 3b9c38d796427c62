"""Finds the custom calls in a lowered program."""

from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir
from jax.stages import Lowered

_KERNELS = "jax_metal_ops_", "__cudnn$fmha"


def targets(lowered: Lowered) -> Iterator[str]:
    """Gives the target of each custom call, as many times as its function is called."""
    module: Any = lowered.compiler_ir()
    functions = ir.SymbolTable(module.operation)

    def within(operation: Any) -> Iterator[str]:
        if operation.operation.name == "stablehlo.custom_call":
            yield operation.attributes["call_target_name"].value
        elif operation.operation.name == "func.call":
            yield from within(functions[operation.attributes["callee"].value])
        for block in (block for region in operation.regions for block in region.blocks):
            for inner in block.operations:
                yield from within(inner)

    return within(functions["main"])


def has_kernel(lowered: Lowered) -> bool:
    """Tells whether the program calls one of our kernels, or cuDNN's attention."""
    return any(target.startswith(_KERNELS) for target in targets(lowered))
