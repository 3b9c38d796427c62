"""Hides the differences between the versions of JAX that we support."""

import contextlib
import functools
import importlib
import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding

from jax_metal_ops._src.typing import Aval, Context, Dims

SpecEntry = str | tuple[str, ...] | None  # The axes of a mesh that one array axis is split over.
Arrays = TypeVar("Arrays")


def _first(*paths: str) -> Any:
    """Finds the first of these names that this JAX has. List the newest first: old ones may
    warn."""
    for path in paths:
        module, _, name = path.rpartition(".")
        if (found := getattr(importlib.import_module(module), name, None)) is not None:
            return found
    raise ImportError(f"jax {jax.__version__} has none of {paths}")


class Versions(NamedTuple):
    """A range of versions of jax, from `first` up to but not including `end`."""

    first: tuple[int, ...] = ()
    end: tuple[float, ...] = (math.inf,)

    @property
    def hold(self) -> bool:
        return self.first <= jax.__version_info__ < self.end


NEWEST_TESTED = (0, 12, 2)
# In older versions, shard_map needs its own rules for each primitive, and refuses symbolic zeros.
TYPES_HOLD_VARYING_AXES = jax.__version_info__ >= (0, 6, 0)
# Older versions do not tell a handler that a buffer holds 4-bit elements.
FFI_TAKES_NIBBLES = jax.__version_info__ >= (0, 6, 0)
# Older versions draw an integer narrower than 32 bits from only as many bits as it has.
RANDINT_DRAWS_32_BITS = jax.__version_info__ >= (0, 7, 2)
# In older versions, XLA cannot split our kernels over devices.
PARTITIONS = jax.__version_info__ >= (0, 8, 2)
# In older versions, XLA multiplies the gradient of dropping a `reduced` axis by that axis's size.
DROPS_REDUCED_AXES = jax.__version_info__ >= (0, 9, 2)
# In these versions, XLA's max and min lose NaN on the CPU, in arrays of at least this many
# elements.
LOSES_NAN, LOSES_NAN_FROM = Versions((0, 9, 1), (0, 12, 2)), 4096
# In older versions, XLA fuses no reduction with a matrix product on the CPU.
FUSES_PRODUCTS = jax.__version_info__ >= (0, 9, 1)
# In these versions, XLA can miscompile what follows a sum on the CPU. numerics/sums.py says how.
MISCOMPILES_SUMS = Versions((0, 10), (0, 11, 2))
# From jax 0.11, `inline=True` inlines too late for `inlined_jit`.
_INLINE_EARLY: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# The first versions that we support cache no lowering rule, and so have no flag to opt out.
_HAS_CACHEABLE_FLAG = "cacheable" in inspect.signature(mlir.register_lowering).parameters
if jax.__version_info__ > NEWEST_TESTED and not _HAS_CACHEABLE_FLAG:
    warnings.warn(
        f"jax {jax.__version__} has dropped the flag `cacheable` of lowering rules, so "
        "jax_metal_ops may leave more calls to XLA than it should. Upgrade jax_metal_ops.",
        RuntimeWarning,
        stacklevel=1,
    )

concrete_or_error = _first("jax.extend.core.concrete_or_error", "jax.core.concrete_or_error")
enable_x64 = _first("jax.enable_x64", "jax.experimental.enable_x64")
single_device_sharding = _first(
    "jax.sharding.make_single_device_sharding", "jax.sharding.SingleDeviceSharding"
)
typeof: Callable[[object], Aval] = _first("jax.typeof", "jax.core.get_aval")


def inlined_jit(**options: Any) -> Callable[[Callable[..., Arrays]], Callable[..., Arrays]]:
    """Makes a decorator like `jax.jit`, whose body is inlined into the caller's program before
    that is lowered. A lowering rule inside can therefore see what made its operands."""
    return functools.partial(jax.jit, inline=_INLINE_EARLY, **options)


def operand_types(ctx: Context) -> list[Aval]:
    return cast(list[Aval], list(ctx.avals_in))


def result_types(ctx: Context) -> list[Aval]:
    return cast(list[Aval], list(ctx.avals_out))


def is_exported(ctx: Context) -> bool:
    """Tells whether the program is for `jax.export`, and so may run elsewhere or inside another."""
    return ctx.module_context.lowering_parameters.for_export


def platforms_of(ctx: Context) -> tuple[str, ...]:
    """Lists the platforms that an op is lowered for. Only an exported program has several."""
    if getattr(ctx.jaxpr_eqn_ctx, "compute_type", None) == "device_host":
        return ("cpu",)
    return tuple(ctx.platforms or ctx.module_context.platforms)


def rebind(primitive: Primitive, arrays: Sequence[Array], params: Mapping[str, Any]) -> Any:
    """Applies a primitive with the parameters that it has in a jaxpr."""
    bound: Any = primitive.get_bind_params(dict(params))
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    return primitive.bind(*functions, *arrays, **params)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Counts the operands of a scan that are the same in every turn, and those that are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].unpack()
    return len(fixed), len(carried)


def without_mesh() -> contextlib.AbstractContextManager[object]:
    """Traces as if JAX had no current mesh, unless a shard_map has set one."""
    if not PARTITIONS or jax.sharding.get_abstract_mesh().manual_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def register_uncached_lowering(primitive: Primitive, rule: Callable[..., object]) -> None:
    """Registers a rule that sees its real operands, where a cached one would see placeholders.

    The one rule serves all platforms. JAX fails to export a program for several platforms if each
    has an uncached rule of its own.
    """
    options = {"cacheable": False} if _HAS_CACHEABLE_FLAG else {}
    cast(Any, mlir.register_lowering)(primitive, rule, **options)


def register_batching(primitive: Primitive, rule: Callable[..., object]) -> None:
    """Registers `rule(operands, dims, **params)`. It is called only if vmap maps some operand."""

    def batch(_: object, operands: Sequence[Array], dims: Dims, **params: Any) -> Any:
        if any(dim is not None for dim in dims):
            return rule(operands, dims, **params)
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batch


def _replicated_over(mesh: Any, *operands: set[str] | None, **_: object) -> set[str]:
    """An operand that is None is a constant, which is replicated over every axis."""
    return set(mesh.axis_names).intersection(*(axes for axes in operands if axes is not None))


def register_for_shard_map(primitive: Primitive) -> None:
    """Tells an old shard_map that the results are replicated wherever all the operands are."""
    if not TYPES_HOLD_VARYING_AXES:
        rules = importlib.import_module("jax.experimental.shard_map")
        rules.register_check(primitive)(_replicated_over)
        rules.register_standard_rewrite(primitive)


def with_long_sizes(ctx: Context) -> Context:
    """Adapts a context for lowering with x64 on, where JAX takes symbolic sizes to have 64 bits."""
    if not ctx.dim_var_values:
        return ctx
    long = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
    # The functions that are already in these caches take 32-bit sizes.
    names = ("lowering_cache", "cached_primitive_lowerings")
    caches: dict[str, Any] = {name: {} for name in names if hasattr(ctx.module_context, name)}
    return ctx.replace(
        module_context=ctx.module_context.replace(**caches),
        dim_var_values=[stablehlo.convert(long, size) for size in ctx.dim_var_values],
    )


def has_accurate_erf_inv() -> bool:
    """From 0.12, JAX has its own `erf_inv`. XLA's is off by up to 90 ulps in the tails."""
    return jax.config.values.get("jax_accurate_erf_inv", False)


def default_normal_mode() -> str:
    """From 0.12, JAX can draw each normal value from more bits."""
    return getattr(jax.config, "jax_random_normal_mode", "low")


def uses_shardy() -> bool:
    return jax.config.values.get("jax_use_shardy_partitioner", True)


def explicit_spec(aval: Aval) -> tuple[SpecEntry, ...]:
    """For each axis of a type, gives the explicit mesh axes that it is split over, or None."""
    sharding = getattr(aval, "sharding", None)
    if not sharding:
        return (None,) * aval.ndim
    return tuple(getattr(sharding.spec, "partitions", sharding.spec))


def partial_axes(sharding: object) -> frozenset[str]:
    """Gives the `unreduced` axes of a NamedSharding or a PartitionSpec."""
    return getattr(getattr(sharding, "spec", sharding), "unreduced", None) or frozenset()


def with_options(function: Callable[..., Array], **options: object) -> Callable[..., Array]:
    """Gives one of JAX's functions the options that are not None. Raises if this jax lacks one."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - inspect.signature(function).parameters.keys():
        raise NotImplementedError(
            f"{function.__name__}: {name}={given[name]!r} needs a later jax, such as 0.12.2; this "
            f"is {jax.__version__}"
        )
    return functools.partial(function, **given)


def without_partial_sums(x: Array) -> Array:
    """Drops `unreduced` and `reduced` axes from an array's type, and adds up any partial sums."""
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


def retyped(aval: Aval, spec: Sequence[SpecEntry], **changes: Any) -> Aval:
    """Updates a type, and gives it a new `explicit_spec`. A new type would lose its varying
    axes."""
    if sharding := getattr(aval, "sharding", None):
        new = jax.sharding.PartitionSpec(*spec)
        changes["sharding"] = NamedSharding(sharding.mesh, new)
    return aval.update(**changes)


def on_the_mesh_of(aval: Aval, others: Sequence[Aval]) -> Aval:
    """A type with no mesh, such as a NumPy array's, takes that of another operand."""
    meshes = (x.sharding.mesh for x in (aval, *others) if getattr(x, "sharding", None))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh == aval.sharding.mesh:
        return aval
    return aval.update(sharding=NamedSharding(mesh, aval.sharding.spec))


def type_to_transpose(aval: Aval, cotangent: Array) -> Aval:
    """Repairs an undefined primal's type, to which newer versions give float0 for an integer."""
    return aval.update(dtype=cotangent.dtype) if aval.dtype == jax.dtypes.float0 else aval


def reshard(x: Arrays, sharding: object) -> Arrays:
    return jax.sharding.reshard(x, sharding)


def explicit_mesh(sharding: object) -> Any:
    """Gives the mesh that a NamedSharding or a PartitionSpec refers to, if it has explicit axes."""
    if not PARTITIONS:
        return None
    mesh = getattr(sharding, "mesh", None) or jax.sharding.get_abstract_mesh()
    return mesh if mesh.explicit_axes else None


def with_auto_axes(
    function: Callable[..., Arrays], mesh: Any, shardings: object
) -> Callable[..., Arrays]:
    """Leaves the shardings within `function` to XLA. `shardings` are those of its results."""
    if not PARTITIONS:
        return function
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)


def _varying_axes(x: Array) -> frozenset[str]:
    """Gives the axes of a shard_map along which `x` may differ."""
    aval = typeof(x)
    if hasattr(aval, "manual_axis_type"):
        return aval.manual_axis_type.varying
    return getattr(aval, "vma", frozenset())


def _vary(x: Array, axes: frozenset[str]) -> Array:
    if not axes:
        return x
    if hasattr(lax, "pcast"):
        return lax.pcast(x, tuple(sorted(axes)), to="varying")
    return _first("jax.lax.pvary")(x, tuple(sorted(axes)))


def varying_alike(*arrays: Array) -> list[Array]:
    """Within a shard_map, marks each array as varying along every axis that any of them does."""
    axes = frozenset().union(*map(_varying_axes, arrays))
    return [_vary(x, axes - _varying_axes(x)) for x in arrays]


def varying_as(arrays: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    """Like `varying_alike`, but the arrays also gain the axes of the others."""
    return varying_alike(*arrays, *others)[: len(arrays)]
