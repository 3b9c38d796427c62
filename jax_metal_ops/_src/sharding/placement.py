"""Implements the arguments `device=` and `out_sharding=`. Each device makes only its own shard."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jax_metal_ops._src import compat

OutSharding = NamedSharding | PartitionSpec | None


class Placement(NamedTuple):
    """Where the caller asks for a result to be. The default leaves that to JAX."""

    device: jax.Device | Sharding | None = None
    out_sharding: OutSharding = None

    def make(
        self, function: Callable[..., Array], operands: Sequence[object], static: tuple[object, ...]
    ) -> Array:
        """Calls `function(*operands, *static)` under jit, and puts the result in this place."""
        device, out_sharding = self
        if device is not None and out_sharding is not None:
            got = f"Got {device=} and {out_sharding=}"
            raise ValueError(f"Only one of `device` or `out_sharding` can be set. {got}")
        if not isinstance(out_sharding, NamedSharding | PartitionSpec | None):
            raise TypeError(
                f"out_sharding must be a NamedSharding or a PartitionSpec; got {out_sharding!r}"
            )
        sharding = device if isinstance(device, NamedSharding) else out_sharding
        is_one = isinstance(device, jax.Device)
        with jax.default_device(device) if is_one else contextlib.nullcontext():
            result = _make(function, static, sharding, *operands)
        return result if device is None else jax.device_put(result, device)


def placed(x: Array, out_sharding: OutSharding) -> Array:
    return x if out_sharding is None else Placement(None, out_sharding).make(jnp.asarray, (x,), ())


@compat.inlined_jit(static_argnums=(0, 1, 2))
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
