"""Tells a lowering rule how many devices the program is for."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_metal_ops._src.typing import Context

_ignores_devices = contextvars.ContextVar("ignores_devices", default=False)


@contextlib.contextmanager
def as_one_device() -> Iterator[None]:
    """Lowers programs as if for one device. `explain` needs this, because XLA's partitioning
    callback would hide the kernels from it."""
    token = _ignores_devices.set(True)
    try:
        yield
    finally:
        _ignores_devices.reset(token)


def may_be_partitioned(ctx: Context) -> bool:
    """Tells whether XLA may still split the op that is being lowered over several devices."""
    if _ignores_devices.get():
        return False
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return bool(set(context.mesh.axis_names) - set(context.manual_axes))
    return getattr(context, "num_devices", 1) > 1


def device_count(ctx: Context) -> int:
    """Counts the devices over which XLA may still split the op that is being lowered."""
    if not may_be_partitioned(ctx):
        return 1
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(
            n for name, n in context.mesh.shape.items() if name not in context.manual_axes
        )
    return context.num_devices


def is_for_one_device(ctx: Context) -> bool:
    return getattr(ctx.module_context.axis_context, "num_devices", None) == 1


def with_devices(ctx: Context, devices: Sequence[jax.Device]) -> Context:
    """Adds the list of devices that `custom_partitioning` demands, and that JAX gives only to its
    own primitives. Only the number of devices matters."""
    context = mlir.ShardingContext(len(devices), tuple(devices))
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))
