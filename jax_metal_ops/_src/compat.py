"""All that differs between the versions of JAX that we support."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


def _first(*paths: str) -> Any:
    """The first of these names that this JAX has. The newest goes first: older ones may warn."""
    for path in paths:
        module, _, name = path.rpartition(".")
        if (found := getattr(importlib.import_module(module), name, None)) is not None:
            return found
    raise ImportError(f"jax {jax.__version__} has none of {paths}")


# Before this, a handler is not told that a buffer holds 4-bit elements.
FFI_TAKES_NIBBLES = jax.__version_info__ >= (0, 6, 0)
# Before this, a narrower integer was drawn from that many bits.
RANDINT_DRAWS_32_BITS = jax.__version_info__ >= (0, 7, 2)
# Before this, XLA cannot split our kernels over devices.
PARTITIONS = jax.__version_info__ >= (0, 8, 2)
# jit's `inline`, such that a lowering sees what made its operands. From 0.11, True is too late.
INLINE_EARLY: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

concrete_or_error = _first("jax.extend.core.concrete_or_error", "jax.core.concrete_or_error")
enable_x64 = _first("jax.enable_x64", "jax.experimental.enable_x64")
typeof = _first("jax.typeof", "jax.core.get_aval")


def register_uncached_lowering(
    primitive: Primitive, rule: Callable[..., Any], platform: str | None
) -> None:
    caches = "cacheable" in inspect.signature(mlir.register_lowering).parameters
    options: dict[str, Any] = {"cacheable": False} if caches else {}
    mlir.register_lowering(primitive, rule, platform=platform, **options)


def with_long_sizes(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """The context for lowering with x64 on, where JAX takes symbolic sizes to be 64 bits wide."""
    if not ctx.dim_var_values:
        return ctx
    long = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
    # What has been lowered so far takes narrow sizes.
    names = ("lowering_cache", "cached_primitive_lowerings")
    caches: dict[str, Any] = {name: {} for name in names if hasattr(ctx.module_context, name)}
    return ctx.replace(
        module_context=ctx.module_context.replace(**caches),
        dim_var_values=[stablehlo.convert(long, size) for size in ctx.dim_var_values],
    )


def has_accurate_erf_inv() -> bool:
    """From 0.12, JAX's own replaces XLA's, which is off by up to 90 ulps in the tails."""
    return jax.config.values.get("jax_accurate_erf_inv", False)


def uses_shardy() -> bool:
    return jax.config.values.get("jax_use_shardy_partitioner", True)


def register_batch_partitionable(target: str) -> None:
    if PARTITIONS:
        jax.ffi.register_ffi_target_as_batch_partitionable(target)


def explicit_spec(aval: Any) -> tuple[Any, ...]:
    """The explicit mesh axes, or None, that each axis of a type is split over."""
    sharding = getattr(aval, "sharding", None)
    return tuple(sharding.spec) if sharding else (None,) * aval.ndim


def retyped(aval: Any, spec: tuple[Any, ...], **changes: Any) -> Any:
    """`aval.update`, with a new `explicit_spec`. A fresh type would lose its varying axes."""
    if sharding := getattr(aval, "sharding", None):
        new = jax.sharding.PartitionSpec(*spec)
        changes["sharding"] = jax.sharding.NamedSharding(sharding.mesh, new)
    return aval.update(**changes)


def reshard(x: Any, sharding: Any) -> Any:
    return _first("jax.sharding.reshard", "jax.experimental.shard.reshard")(x, sharding)


def explicit_mesh(sharding: Any) -> Any:
    """The mesh that a NamedSharding or a PartitionSpec refers to, if it has explicit axes."""
    if not PARTITIONS:
        return None
    mesh = getattr(sharding, "mesh", None) or jax.sharding.get_abstract_mesh()
    return mesh if mesh.explicit_axes else None


def with_auto_axes(function: Callable[..., Any], mesh: Any, shardings: Any) -> Callable[..., Any]:
    """Leaves the shardings within `function` to XLA. `shardings` are those of its results."""
    if not PARTITIONS:
        return function
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)


def varying_axes(x: Array) -> frozenset[Any]:
    """The axes of a shard_map along which `x` may differ."""
    aval = typeof(x)
    if hasattr(aval, "manual_axis_type"):
        return aval.manual_axis_type.varying
    return getattr(aval, "vma", frozenset())


def vary(x: Array, axes: tuple[Any, ...]) -> Array:
    if hasattr(lax, "pcast"):
        return lax.pcast(x, axes, to="varying")
    return _first("jax.lax.pvary")(x, axes)
