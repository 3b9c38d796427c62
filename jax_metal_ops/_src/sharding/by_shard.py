"""Lowers a call shard by shard, in a program with several devices.

On an explicit mesh the types give the sharding, so `shard_map` can split the call. On an auto mesh
only XLA knows the sharding, and it tells us through `custom_partitioning` while it compiles.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, Sharding

from jax_metal_ops._src import arguments, compat
from jax_metal_ops._src.typing import Array, Context, Values

from . import context
from .explicit import mesh_axes
from .shards import LabelledArray, MeshAxes, ShardableCall

Devices = Sequence[jax.Device]


def lowering_by_shard(
    ctx: Context, describe: Callable[[], ShardableCall]
) -> Callable[..., Values] | None:
    """Gives a function that takes the operands and lowers the call for each shard.

    It gives None if the program has one device, or if there is no way to learn the sharding.
    """
    sizes = [n for x in (*compat.operand_types(ctx), *compat.result_types(ctx)) for n in x.shape]
    if not (compat.PARTITIONS and context.may_be_partitioned(ctx)):
        return None
    if not (arguments.is_static(sizes) and all(sizes)):
        return None
    call = describe()
    leaders = (call.main, *(index for index, _ in call.leading_axes().values()))
    avals = (call.arrays[index].aval for index in leaders)
    mesh = next((aval.sharding.mesh for aval in avals if any(compat.explicit_spec(aval))), None)
    if mesh is not None and not mesh.auto_axes:
        return lambda *operands: mlir.lower_fun(_on_explicit_mesh(call, mesh))(ctx, *operands)
    if not (devices := _devices_for_callback(ctx)):
        return None
    ctx = context.with_devices(ctx, devices)
    return lambda *operands: mlir.lower_fun(_on_auto_mesh(call, devices))(ctx, *operands)


def _on_explicit_mesh(call: ShardableCall, mesh: AbstractMesh) -> Callable[..., Sequence[Array]]:
    wanted = {
        label: mesh_axes(compat.explicit_spec(call.arrays[index].aval)[axis])
        for label, (index, axis) in call.leading_axes().items()
    }
    split = call.split(mesh, wanted)
    mapped = jax.shard_map(
        split.function,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(sharding.spec for sharding in split.operands),
        out_specs=tuple(sharding.spec for sharding in split.results),
        check_vma=False,
    )

    def run(*operands: Array) -> Sequence[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            return mapped(*compat.reshard(operands, split.operands))

    return run


def _devices_for_callback(ctx: Context) -> Devices | None:
    """Gives as many devices as the program has, or None if XLA must not call back into Python.

    The program would hold the callback's address. That cannot be exported, and it makes the program
    miss the persistent compilation cache.
    """
    module, config = ctx.module_context, jax.config.values
    misses_cache = (
        config["jax_enable_compilation_cache"]
        and config["jax_compilation_cache_dir"]
        and not config["jax_remove_custom_partitioning_ptr_from_cache_key"]
    )
    if misses_cache or compat.is_exported(ctx) or not compat.uses_shardy():
        return None
    if not isinstance(module.axis_context, mlir.ShardingContext) or module.backend is None:
        return None
    count, devices = module.axis_context.num_devices, module.backend.devices()
    return tuple(devices[:count]) if count <= len(devices) else None


def _starts(sharding: Sharding, ndim: int, axis: int, devices: Devices) -> list[int]:
    """Gives the place along an axis at which each device's shard starts."""
    places = sharding.devices_indices_map((len(devices),) * ndim)
    return [places[device][axis].start or 0 for device in devices]


def _as_mesh(starts: np.ndarray, devices: Devices) -> tuple[Mesh, list[MeshAxes]]:
    """Finds a mesh that describes XLA's shardings, and the mesh axes that split each array axis.

    `starts` has a row for each device, and a column for each array axis. Along one axis of the
    mesh, the shards move in equal steps along one array axis, or do not move.
    """
    sizes: dict[str, int] = {}
    steps: list[dict[str, int]] = [{} for _ in starts[0]]
    while len(starts) > 1:
        step, name, size = starts[1], f"axis{len(sizes)}", 2
        while size < len(starts) and (len(starts) % size or (starts[size] == size * step).all()):
            size += 1
        for axis in np.flatnonzero(step)[:1]:
            steps[axis][name] = step[axis]
        sizes, starts = {name: size, **sizes}, starts[::size]
    mesh = Mesh(np.reshape(np.array(devices), [*sizes.values()]), [*sizes])
    return mesh, [tuple(sorted(moves, key=moves.__getitem__, reverse=True)) for moves in steps]


def _sharding_rule(call: ShardableCall) -> dict[str, Any]:
    """Tells Shardy which axes are split alike. An axis that is a multiple of another, as the query
    heads are of the key heads, becomes two factors."""
    most, multiples = call.most_shards(), {}

    def factor(own: str, label: str | None, size: int) -> str:
        if label is None:
            return own
        number = list(most).index(label)
        if size == most[label]:
            return f"a{number}"
        multiples[f"group{number}"] = size // most[label]
        return f"(a{number} group{number})"

    def factors(arrays: Sequence[LabelledArray], prefix: str) -> str:
        return ", ".join(
            " ".join(
                factor(f"{prefix}{n}_{i}", label, array.aval.shape[i])
                for i, label in enumerate(array.labels)
            )
            for n, array in enumerate(arrays)
        )

    rule = f"{factors(call.operands, 'in')} -> {factors(call.results, 'out')}"
    return {"sharding_rule": rule, **multiples}


def _on_auto_mesh(call: ShardableCall, devices: Devices) -> Callable[..., Sequence[Array]]:
    # At the top of the file, these imports would slow down the import of the package.
    from jax.experimental.custom_partitioning import custom_partitioning
    from jax.experimental.xla_metadata import set_xla_metadata

    # The callback may run on any thread, so it cannot rely on JAX's thread-local settings.
    x64 = jax.config.read("jax_enable_x64")

    def partition(_: object, operands: Sequence[Any], results: Sequence[Any]) -> object:
        arrays, leaders = [*operands, *results], call.leading_axes()
        starts = [
            _starts(arrays[index].sharding, arrays[index].ndim, axis, devices)
            for index, axis in leaders.values()
        ]
        mesh, names = _as_mesh(np.reshape(starts, (len(leaders), len(devices))).T, devices)
        split = call.split(mesh, dict(zip(leaders, names, strict=True)))

        def on_shard(*operands: Array) -> Sequence[Array]:
            with compat.enable_x64(x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return split.function(*operands)

        return mesh, on_shard, split.results, split.operands

    partitioned: Any = custom_partitioning(lambda *operands: tuple(call.on_whole(*operands)))
    partitioned.def_partition(partition, decode_shardings=False, **_sharding_rule(call))

    def run(*operands: Array) -> Sequence[Array]:
        # If the cache's key leaves out the callback's address, only this tells calls apart.
        with set_xla_metadata(jax_metal_ops=call.description):
            return partitioned(*operands)

    return run
