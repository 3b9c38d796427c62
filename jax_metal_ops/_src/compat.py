"""All that differs between the versions of JAX that we support."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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


class Versions(NamedTuple):
    first: tuple[int, ...] = ()
    end: tuple[float, ...] = (math.inf,)  # the first that is not among them

    @property
    def hold(self) -> bool:
        return self.first <= jax.__version_info__ < self.end


# Before this, shard_map needs rules of its own for each primitive, and refuses symbolic zeros.
TYPES_HOLD_VARYING_AXES = jax.__version_info__ >= (0, 6, 0)
# Before this, a handler is not told that a buffer holds 4-bit elements.
FFI_TAKES_NIBBLES = jax.__version_info__ >= (0, 6, 0)
# Before this, a narrower integer was drawn from that many bits.
RANDINT_DRAWS_32_BITS = jax.__version_info__ >= (0, 7, 2)
# Before this, XLA cannot split our kernels over devices.
PARTITIONS = jax.__version_info__ >= (0, 8, 2)
# Before this, XLA multiplies the gradient of dropping a `reduced` axis by that axis's size.
DROPS_REDUCED_AXES = jax.__version_info__ >= (0, 9, 2)
# XLA's max and min lose NaN on the CPU, from this many elements.
LOSES_NAN, LOSES_NAN_FROM = Versions((0, 9, 1), (0, 12, 2)), 4096
# XLA can miscompile what follows a sum of products on the CPU. sums.py has the details.
MISCOMPILES_SUMS = Versions((0, 10), (0, 11, 2))
# jit's `inline`, such that a lowering sees what made its operands. From 0.11, True is too late.
INLINE_EARLY: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
_CACHES_LOWERINGS = "cacheable" in inspect.signature(mlir.register_lowering).parameters

concrete_or_error = _first("jax.extend.core.concrete_or_error", "jax.core.concrete_or_error")
enable_x64 = _first("jax.enable_x64", "jax.experimental.enable_x64")
typeof = _first("jax.typeof", "jax.core.get_aval")


def platforms_of(ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
    """Those that an operation is being lowered for. Only an exported program has several."""
    if getattr(ctx.jaxpr_eqn_ctx, "compute_type", None) == "device_host":
        return ("cpu",)
    return tuple(ctx.platforms or ctx.module_context.platforms)


def register_uncached_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    options: dict[str, Any] = {"cacheable": False} if _CACHES_LOWERINGS else {}
    mlir.register_lowering(primitive, rule, **options)


def register_by_platform(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """The rule is uncached, and its first argument is "cpu", "cuda", or None for any other platform
    or for several. JAX fails to export for several platforms if each has an uncached rule."""

    def lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        platforms = platforms_of(ctx)
        platform = platforms[0] if platforms in (("cpu",), ("cuda",)) else None
        return rule(platform, ctx, *operands, **params)

    register_uncached_lowering(primitive, lower)


def _replicated_over(mesh: Any, *operands: set[Any] | None, **_: Any) -> set[Any]:
    """None stands for a constant."""
    return set(mesh.axis_names).intersection(*(axes for axes in operands if axes is not None))


def register_for_shard_map(primitive: Primitive) -> None:
    """Says that its results are replicated wherever all its operands are."""
    if not TYPES_HOLD_VARYING_AXES:
        rules = importlib.import_module("jax.experimental.shard_map")
        rules.register_check(primitive)(_replicated_over)
        rules.register_standard_rewrite(primitive)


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


def default_normal_mode() -> str:
    """From 0.12, JAX can draw each normal value from more bits."""
    return jax.config.values.get("jax_random_normal_mode", "low")


def uses_shardy() -> bool:
    return jax.config.values.get("jax_use_shardy_partitioner", True)


def register_batch_partitionable(target: str) -> None:
    if PARTITIONS:
        jax.ffi.register_ffi_target_as_batch_partitionable(target)


def explicit_spec(aval: Any) -> tuple[Any, ...]:
    """The explicit mesh axes, or None, that each axis of a type is split over."""
    sharding = getattr(aval, "sharding", None)
    if not sharding:
        return (None,) * aval.ndim
    return tuple(getattr(sharding.spec, "partitions", sharding.spec))


def partial_axes(sharding: Any) -> frozenset[Any]:
    """The `unreduced` axes of a NamedSharding or a PartitionSpec."""
    return getattr(getattr(sharding, "spec", sharding), "unreduced", None) or frozenset()


def taking(function: Callable[..., Array], **options: Any) -> Callable[..., Array]:
    """One of JAX's functions, with the options that are not None. An older jax may lack one."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - inspect.signature(function).parameters.keys():
        raise NotImplementedError(
            f"{function.__name__}: {name}={given[name]!r} needs a later jax, such as 0.12.2; this "
            f"is {jax.__version__}"
        )
    return functools.partial(function, **given)


def without_partial_sums(x: Array) -> Array:
    """Drops `unreduced` and `reduced` axes from its type, adding the partial sums if it has any."""
    aval = typeof(x)
    spec = getattr(getattr(aval, "sharding", None), "spec", None)
    reduced = getattr(spec, "reduced", None)
    if not (reduced or getattr(spec, "unreduced", None)):
        return x
    if reduced and not DROPS_REDUCED_AXES:
        raise NotImplementedError(
            f"an operand with `reduced` axes needs jax 0.9.2 or later: jax {jax.__version__} "
            f"would give it a wrong gradient. Got {aval}"
        )
    return reshard(x, retyped(aval, explicit_spec(aval)).sharding)


def retyped(aval: Any, spec: tuple[Any, ...], **changes: Any) -> Any:
    """`aval.update`, with a new `explicit_spec`. A fresh type would lose its varying axes."""
    if sharding := getattr(aval, "sharding", None):
        new = jax.sharding.PartitionSpec(*spec)
        changes["sharding"] = jax.sharding.NamedSharding(sharding.mesh, new)
    return aval.update(**changes)


def on_the_mesh_of(aval: Any, others: Sequence[Any]) -> Any:
    """A type with no mesh, such as a NumPy array's, takes that of another operand."""
    meshes = (x.sharding.mesh for x in (aval, *others) if getattr(x, "sharding", None))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh == aval.sharding.mesh:
        return aval
    return aval.update(sharding=jax.sharding.NamedSharding(mesh, aval.sharding.spec))


def type_to_transpose(operand: Any, cotangent: Array) -> Any:
    """An undefined primal's type. Newer versions give float0 in place of an integer dtype."""
    lost = operand.aval.dtype == jax.dtypes.float0
    return operand.aval.update(dtype=cotangent.dtype) if lost else operand.aval


def reshard(x: Any, sharding: Any) -> Any:
    return jax.sharding.reshard(x, sharding)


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


def _varying_axes(x: Array) -> frozenset[Any]:
    """The axes of a shard_map along which `x` may differ."""
    aval = typeof(x)
    if hasattr(aval, "manual_axis_type"):
        return aval.manual_axis_type.varying
    return getattr(aval, "vma", frozenset())


def _vary(x: Array, axes: frozenset[Any]) -> Array:
    if not axes:
        return x
    if hasattr(lax, "pcast"):
        return lax.pcast(x, tuple(sorted(axes)), to="varying")
    return _first("jax.lax.pvary")(x, tuple(sorted(axes)))


def varying_alike(*arrays: Array) -> list[Array]:
    """Within a shard_map, marks each as varying along every axis that any of them does."""
    axes = frozenset().union(*map(_varying_axes, arrays))
    return [_vary(x, axes - _varying_axes(x)) for x in arrays]
