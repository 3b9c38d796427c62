"""Reads the custom calls of a lowered program, as docs/ffi.md defines them."""

from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir
from jax.stages import Lowered

from jax_metal_ops._src.backends import CustomCall

_OURS, _CUDNN = "jax_metal_ops_", "__cudnn$fmha"
_DTYPES = {"i1": "bool", "bf16": "bfloat16"}
_KINDS = {"i": "int", "ui": "uint", "f": "float"}


def _array(value: ir.Value) -> tuple[str, list[int]]:
    tensor = ir.RankedTensorType(value.type)
    element = str(tensor.element_type)
    kind = element.rstrip("0123456789")
    return _DTYPES.get(element) or _KINDS[kind] + element.removeprefix(kind), tensor.shape


def _read(call: Any, target: str) -> CustomCall:
    stored = "mhlo.backend_config" if "mhlo.backend_config" in call.attributes else "backend_config"
    entries: Any = ir.DictAttr(call.attributes[stored])
    attributes = {e.name: e.attr.value if hasattr(e.attr, "value") else [*e.attr] for e in entries}
    operands, results = [*map(_array, call.operands)], [*map(_array, call.results)]
    return CustomCall(target, operands, results[:-1], attributes)


def _within(operation: Any, functions: Any) -> Iterator[tuple[str, Any]]:
    if operation.operation.name == "stablehlo.custom_call":
        yield operation.attributes["call_target_name"].value, operation
        return
    if operation.operation.name == "func.call":
        operation = functions[operation.attributes["callee"].value]
    for block in (block for region in operation.regions for block in region.blocks):
        for inner in block.operations:
            yield from _within(inner, functions)


def every(lowered: Lowered) -> list[tuple[str, Any]]:
    """Lists each custom call's target and operation, once for each call of the function it is
    in."""
    module: Any = lowered.compiler_ir()
    functions = ir.SymbolTable(module.operation)
    return list(_within(functions["main"], functions))


def of(lowered: Lowered) -> list[CustomCall | None]:
    """Lists the calls of our kernels, with None for each call of cuDNN's attention."""
    kernels = (each for each in every(lowered) if each[0].startswith((_OURS, _CUDNN)))
    return [_read(call, target) if target.startswith(_OURS) else None for target, call in kernels]
