"""Gives a result its device or sharding, so that each device makes only its own shard."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_metal_ops._src import compat
from jax_metal_ops._src.core.equation import Role, Ties


def sharded_alike(arrays: Sequence[Array], others: Sequence[Array]) -> Sequence[Array]:
    """On an explicit mesh, shards `arrays` as an elementwise op on all these would, or raises."""
    specs = {compat.explicit_spec(compat.typeof(x)) for x in (*arrays, *others)}
    if len(specs) == 1 or not any(map(any, specs)):
        return arrays
    elementwise = jax.make_jaxpr(lambda *xs: functools.reduce(operator.or_, (x != x for x in xs)))
    try:
        [together] = elementwise(*arrays, *others).out_avals
    except Exception as error:  # JAX's class for this is private
        error.add_note("jax_metal_ops needs operands whose shardings an elementwise op could join.")
        raise
    return [compat.reshard(x, together.sharding) for x in arrays]


def mesh_axes(entry: Any) -> tuple[str, ...]:
    """Those in an entry of a PartitionSpec."""
    return entry if isinstance(entry, tuple) else (entry,) if entry else ()


def sharded_together(arrays: Sequence[Array], roles: Sequence[Role]) -> list[Array]:
    """On an explicit mesh, splits each whole axis as the first that is tied to it, where it can."""
    avals = [compat.typeof(x) for x in arrays]
    ties = [role.ties(arrays[0].ndim) for role in roles]
    splits: dict[int | None, Any] = {}
    for aval, own in zip(avals, ties, strict=True):
        for tie, entry in zip(own, compat.explicit_spec(aval), strict=True):
            if entry and tie is not None:
                mesh = aval.sharding.mesh
                splits.setdefault(tie, entry)
    if not splits:
        return list(arrays)

    def split(x: Array, aval: Any, own: Ties) -> Array:
        spec = list(compat.explicit_spec(aval))
        for axis, tie in enumerate(own):
            names = mesh_axes(splits.get(tie))
            is_free = not spec[axis] and not any(set(names) & set(mesh_axes(e)) for e in spec)
            if names and is_free and x.shape[axis] % math.prod(mesh.shape[n] for n in names) == 0:
                spec[axis] = splits[tie]
        if tuple(spec) == compat.explicit_spec(aval):
            return x
        return compat.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))

    return list(map(split, arrays, avals, ties))


def sharded_as(x: Array, aval: Any) -> Array:
    """With that type's explicit sharding, along the axes where it does not broadcast."""
    own, axes = compat.typeof(x), zip(compat.explicit_spec(aval), x.shape, aval.shape, strict=True)
    spec = tuple(None if size == 1 != whole else entry for entry, size, whole in axes)
    if compat.explicit_spec(own) == spec:
        return x
    return compat.reshard(x, compat.retyped(compat.on_the_mesh_of(own, [aval]), spec).sharding)


def _repeated(x: Array, like: Array) -> Array:
    """Along a new first axis, which has the size and the explicit sharding of that of `like`."""
    x = jnp.broadcast_to(x, (like.shape[0], *x.shape))
    aval = compat.typeof(like)
    if (names := compat.explicit_spec(aval)[0]) is None:
        return x
    spec = PartitionSpec(names, *compat.explicit_spec(compat.typeof(x))[1:])
    return compat.reshard(x, NamedSharding(aval.sharding.mesh, spec))


def all_mapped(operands: Sequence[Array], dims: Sequence[int | None]) -> list[Array]:
    """For a batching rule: each with vmap's axis first, repeated along it if it had none."""
    pairs = list(zip(operands, dims, strict=True))
    mapped = next(jnp.moveaxis(x, d, 0) for x, d in pairs if d is not None)
    return [_repeated(x, mapped) if d is None else jnp.moveaxis(x, d, 0) for x, d in pairs]


def split_only(x: Array, axes: Collection[int]) -> Array:
    """On an explicit mesh, gathers the other axes."""
    aval = compat.typeof(x)
    spec = compat.explicit_spec(aval)
    wanted = tuple(entry if axis in axes else None for axis, entry in enumerate(spec))
    return x if wanted == spec else compat.reshard(x, compat.retyped(aval, wanted).sharding)


def reduced(aval: Any, axes: Collection[int], values: tuple[int, ...] = (), **changes: Any) -> Any:
    """The type of a reduction's result. `values` is the shape of what it gives for each line."""
    spec, shape = (
        tuple(entry for axis, entry in enumerate(entries) if axis not in axes)
        for entries in (compat.explicit_spec(aval), aval.shape)
    )
    return compat.retyped(aval, spec, shape=shape + values, weak_type=False, **changes)


def untyped(
    function: Callable[..., Any], operands: Sequence[Any], results: Sequence[Any]
) -> Callable[..., Any]:
    """For a function, with these types, whose steps JAX cannot all follow on an explicit mesh."""
    sharded = [aval for aval in (*operands, *results) if any(compat.explicit_spec(aval))]
    if not sharded:
        return function
    mesh = sharded[0].sharding.mesh
    shardings = [NamedSharding(mesh, aval.sharding.spec) for aval in results]
    return compat.with_auto_axes(function, mesh, shardings)


def make(
    function: Callable[..., Array],
    operands: tuple[Any, ...],
    static: tuple[Any, ...],
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`function(*operands, *static)` under jit, put where `device=` or `out_sharding=` asks."""
    if device is not None and out_sharding is not None:
        raise ValueError(
            f"Only one of `device` or `out_sharding` can be set. Got {device=} and {out_sharding=}"
        )
    if not isinstance(out_sharding, NamedSharding | PartitionSpec | None):
        raise TypeError(
            f"out_sharding must be a NamedSharding or a PartitionSpec; got {out_sharding!r}"
        )
    sharding = device if isinstance(device, NamedSharding) else out_sharding
    with jax.default_device(device) if isinstance(device, jax.Device) else contextlib.nullcontext():
        result = _make(function, static, sharding, *operands)
    return result if device is None else jax.device_put(result, device)


def placed(x: Array, out_sharding: Any) -> Array:
    return x if out_sharding is None else make(jnp.asarray, (x,), (), out_sharding=out_sharding)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=compat.INLINE_EARLY)
def _make(
    function: Callable[..., Array], static: tuple[Any, ...], sharding: Any, *operands: Any
) -> Array:
    def run(*operands: Any) -> Array:
        result = function(*operands, *static)
        spec = getattr(sharding, "spec", sharding)
        if spec and any(tuple(spec)[result.ndim :]):
            raise ValueError(f"out_sharding {spec} has more axes than the result, {result.shape}")
        return result

    if sharding is None:
        return run(*operands)
    if mesh := compat.explicit_mesh(sharding):
        result = compat.with_auto_axes(run, mesh, sharding)(*operands)
        # Outside `jax.set_mesh`, this is what tells jit the devices.
        return jax.device_put(result, sharding) if isinstance(mesh, Mesh) else result
    return lax.with_sharding_constraint(run(*operands), sharding)
