"""Runs a call shard by shard, in a program with several devices.

On an explicit mesh the types give the sharding, so `shard_map` serves. On an auto mesh only XLA
knows it, and tells us through `custom_partitioning` as it compiles.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_metal_ops._src import compat, dtypes
from jax_metal_ops._src.core import origins, partitioning, placement
from jax_metal_ops._src.core.equation import Ties

# Axes of a mesh.
Names = tuple[str, ...]


class Part(NamedTuple):
    """An operand or a result. An axis may be shorter by a factor than the one it is tied to."""

    shape: tuple[int, ...]
    ties: Ties
    is_summed: bool = False  # over the shards, along the split axes that it is not tied to


class Shard(NamedTuple):
    """One device's part of a call's main array: its data, or a fill's result."""

    whole: tuple[int, ...]
    shape: tuple[int, ...]
    names: tuple[Names, ...]  # what each axis is split over

    def across(self, axes: Sequence[int]) -> Names:
        return tuple(name for axis in axes for name in self.names[axis])

    def number(self, axis: int) -> Any:
        """How many shards come before this one along an axis."""
        return lax.axis_index(self.names[axis]) if self.names[axis] else np.int32(0)


class Call(NamedTuple):
    description: str  # all that it depends on but its operands
    main: Any  # the main array's type
    has_data: bool
    operands: list[Part]
    results: list[Part]
    on_whole: Callable[..., list[Array]]  # takes the operands
    on_shard: Callable[..., Sequence[Array]]  # takes a Shard, and the operands' shards

    def groups(self) -> dict[int, int]:
        """For each tied axis of the main array, the most shards that it can have."""
        groups: dict[int, int] = {}
        for part in (*self.operands, *self.results):
            for tie, size in zip(part.ties, part.shape, strict=True):
                if tie is not None:
                    groups[tie] = math.gcd(groups.get(tie, 0), size)
        return groups

    def split(self, mesh: Any, names: Sequence[Names]) -> tuple[Callable[..., Any], Any, Any]:
        """The function for each device, and the shardings of its operands and its results."""
        whole, groups = self.main.shape, self.groups()
        counts = [math.prod(mesh.shape[name] for name in group) for group in names]
        splits = [n > 1 and groups.get(i, 1) % n == 0 for i, n in enumerate(counts)]
        shard = Shard(
            whole,
            tuple(size // counts[i] if splits[i] else size for i, size in enumerate(whole)),
            tuple(group if splits[i] else () for i, group in enumerate(names)),
        )

        def sharding(part: Part) -> NamedSharding:
            spec = (None if axis is None else shard.names[axis] or None for axis in part.ties)
            return NamedSharding(mesh, PartitionSpec(*spec))

        def completed(x: Array, part: Part) -> Array:
            others = shard.across([axis for axis in groups if axis not in part.ties])
            if not (part.is_summed and others):
                return x
            return lax.psum(x.astype(dtypes.arithmetic(x.dtype)), others).astype(x.dtype)

        return (
            lambda *operands: tuple(map(completed, self.on_shard(shard, *operands), self.results)),
            tuple(map(sharding, self.operands)),
            tuple(map(sharding, self.results)),
        )


def can_split(ctx: mlir.LoweringRuleContext) -> bool:
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    sizes = [size for aval in avals for size in aval.shape]
    is_known = partitioning.is_static(sizes) and all(sizes)
    return compat.PARTITIONS and is_known and partitioning.may_be_partitioned(ctx)


def lower(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], call: Call
) -> Sequence[Any] | None:
    """Returns None if there is no way to learn the sharding."""
    mesh, spec = call.main.sharding.mesh, compat.explicit_spec(call.main)
    if any(spec) and not mesh.auto_axes:
        return mlir.lower_fun(_on_explicit_mesh(call, mesh, spec))(ctx, *operands)
    if not (devices := _devices_for_callback(ctx)):
        return None
    return mlir.lower_fun(_on_auto_mesh(call, devices))(with_devices(ctx, devices), *operands)


def with_devices(ctx: mlir.LoweringRuleContext, devices: Sequence[Any]) -> mlir.LoweringRuleContext:
    """For `custom_partitioning`, which wants devices that JAX gives only to its own primitives.
    Just their number matters."""
    context = mlir.ShardingContext(len(devices), tuple(devices))
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def pinning_results(rule: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """On an explicit mesh, tells XLA the shardings in the results' types, as JAX's own ops do.

    Otherwise a later `unreduced` spreads back to a result, and XLA adds its replicas together.
    """

    def pinned(platform: str | None, ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
        results = rule(platform, ctx, *operands, **params)
        shardings = tuple(getattr(aval, "sharding", None) for aval in ctx.avals_out)
        if not shardings[0] or not compat.explicit_mesh(shardings[0]):
            return results
        pin = mlir.lower_fun(lambda *arrays: compat.reshard(arrays, shardings))
        return pin(ctx.replace(avals_in=ctx.avals_out, tokens_out=None), *results)

    return pinned


def _on_explicit_mesh(call: Call, mesh: Any, spec: tuple[Any, ...]) -> Callable[..., Any]:
    function, inputs, outputs = call.split(mesh, [*map(placement.mesh_axes, spec)])
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(sharding.spec for sharding in inputs),
        out_specs=tuple(sharding.spec for sharding in outputs),
        check_vma=False,
    )

    def run(*operands: Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return mapped(*compat.reshard(operands, inputs))

    return run


def _devices_for_callback(ctx: mlir.LoweringRuleContext) -> tuple[Any, ...] | None:
    """As many devices as the program has, or None if XLA must not call back into Python.

    The program holds the callback's address, which cannot be saved, and would miss the cache.
    """
    module, config = ctx.module_context, jax.config.values
    misses_cache = (
        config["jax_enable_compilation_cache"]
        and config["jax_compilation_cache_dir"]
        and not config["jax_remove_custom_partitioning_ptr_from_cache_key"]
    )
    if misses_cache or origins.is_saved(ctx) or not compat.uses_shardy():
        return None
    if not isinstance(module.axis_context, mlir.ShardingContext) or module.backend is None:
        return None
    count, devices = module.axis_context.num_devices, module.backend.devices()
    return tuple(devices[:count]) if count <= len(devices) else None


def _as_mesh(sharding: Any, ndim: int, devices: Sequence[Any]) -> tuple[Mesh, list[Names]]:
    """A mesh that describes one of XLA's shardings, and what each array axis is split over.

    Along an axis of the mesh, the shards move in equal steps along one axis of the array, or none.
    """
    places = sharding.devices_indices_map((len(devices),) * ndim)
    starts = np.array([[part.start or 0 for part in places[device]] for device in devices])
    sizes: dict[str, int] = {}
    steps: list[dict[str, int]] = [{} for _ in range(ndim)]
    while len(starts) > 1:
        step, name, size = starts[1], f"axis{len(sizes)}", 2
        while size < len(starts) and (len(starts) % size or (starts[size] == size * step).all()):
            size += 1
        for axis in np.flatnonzero(step)[:1]:
            steps[axis][name] = step[axis]
        sizes, starts = {name: size, **sizes}, starts[::size]
    mesh = Mesh(np.reshape(np.array(devices), [*sizes.values()]), [*sizes])
    return mesh, [tuple(sorted(moves, key=moves.__getitem__, reverse=True)) for moves in steps]


def _rule(call: Call) -> dict[str, Any]:
    """Tells Shardy which axes are split alike, and the size of a group where some are shorter."""
    groups, sizes = call.groups(), {}

    def factor(own: str, tie: int | None, size: int) -> str:
        if tie is None:
            return own
        if size == groups[tie]:
            return f"a{tie}"
        sizes[f"group{tie}"] = size // groups[tie]
        return f"(a{tie} group{tie})"

    def factors(parts: list[Part], prefix: str) -> str:
        return ", ".join(
            " ".join(
                factor(f"{prefix}{n}_{i}", tie, part.shape[i]) for i, tie in enumerate(part.ties)
            )
            for n, part in enumerate(parts)
        )

    rule = f"{factors(call.operands, 'in')} -> {factors(call.results, 'out')}"
    return {"sharding_rule": rule, **sizes}


def _on_auto_mesh(call: Call, devices: Sequence[Any]) -> Callable[..., Any]:
    # These would add to the time that importing the package takes.
    from jax.experimental.custom_partitioning import custom_partitioning
    from jax.experimental.xla_metadata import set_xla_metadata

    # The callback may run on any thread, so it cannot rely on JAX's contexts.
    x64 = jax.config.read("jax_enable_x64")

    def partition(_: Any, operands: Any, results: Any) -> Any:
        main = (operands if call.has_data else results)[0]
        mesh, names = _as_mesh(main.sharding, main.ndim, devices)
        function, inputs, outputs = call.split(mesh, names)

        def on_shard(*operands: Array) -> Any:
            with compat.enable_x64(x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return function(*operands)

        return mesh, on_shard, outputs, inputs

    partitioned: Any = custom_partitioning(lambda *operands: tuple(call.on_whole(*operands)))
    partitioned.def_partition(partition, decode_shardings=False, **_rule(call))

    def run(*operands: Array) -> Any:
        # Without the callback's address, nothing else in the cache's key would tell calls apart.
        with set_xla_metadata(jax_metal_ops=call.description):
            return partitioned(*operands)

    return run
