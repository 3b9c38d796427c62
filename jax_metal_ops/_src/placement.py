"""Puts a new array where `device=` or `out_sharding=` asks."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array


def placed(make: Callable[[], Array], device: Any = None, out_sharding: Any = None) -> Array:
    if device is not None and out_sharding is not None:
        raise ValueError(
            f"Only one of `device` or `out_sharding` can be set. Got {device=} and {out_sharding=}"
        )
    if out_sharding is not None:
        return jax.sharding.reshard(make(), out_sharding)
    if device is None:
        return make()
    if not isinstance(device, jax.Device):
        return jax.device_put(make(), device)
    with jax.default_device(device):
        return jax.device_put(make(), device)
