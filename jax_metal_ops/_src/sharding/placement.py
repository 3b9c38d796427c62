"""Implements the arguments `device=` and `out_sharding=`. Each device makes only its own shard."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jax_metal_ops._src import compat

Device: TypeAlias = jax.Device | Sharding | None
OutSharding = NamedSharding | PartitionSpec | None


def make_placed(
    function: Callable[..., Array],
    operands: tuple[object, ...],
    static: tuple[Hashable, ...],
    device: Device = None,
    out_sharding: OutSharding = None,
) -> Array:
    """Calls `function(*operands, *static)` under jit, and puts the result where the caller asks."""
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


def placed(x: Array, out_sharding: OutSharding) -> Array:
    if out_sharding is None:
        return x
    return make_placed(jnp.asarray, (x,), (), out_sharding=out_sharding)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=compat.INLINE_EARLY)
def _make(
    function: Callable[..., Array], static: tuple[Hashable, ...], sharding: Any, *operands: object
) -> Array:
    def run(*operands: object) -> Array:
        result = function(*operands, *static)
        spec = getattr(sharding, "spec", sharding)
        if spec and any(tuple(spec)[result.ndim :]):
            raise ValueError(f"out_sharding {spec} has more axes than the result, {result.shape}")
        return result

    if sharding is None:
        return run(*operands)
    if mesh := compat.explicit_mesh(sharding):
        result = compat.with_auto_axes(run, mesh, sharding)(*operands)
        # Outside `jax.set_mesh`, only this `device_put` tells jit which devices to use.
        return jax.device_put(result, sharding) if isinstance(mesh, Mesh) else result
    return lax.with_sharding_constraint(run(*operands), sharding)
