"""Finds which implementations this machine can run, and why it cannot run the others."""

import _jax_metal_ops as native
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src.typing import Choice, Implementation

from . import cuda, registration

NAMES: tuple[Implementation, ...] = ("metal", "cuda", "cpu", "xla")
# For each set of kernels, in order of preference, the JAX platform whose arrays it takes.
PLATFORMS = {"metal": "cpu", "cuda": "cuda", "cpu": "cpu"}

_INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
_GPU_DTYPES = {*_INTEGERS, *map(np.dtype, (np.bool_, np.float16, jnp.bfloat16, np.float32))}
KERNEL_DTYPES = {
    "metal": _GPU_DTYPES,
    "cuda": _GPU_DTYPES,
    "cpu": {*_GPU_DTYPES, np.dtype(np.float64)},
}


def _why_metal_is_unavailable() -> str | None:
    try:
        native.metal_device_name()
    except RuntimeError as error:
        return str(error)
    return None


def why_unavailable(name: str) -> str | None:
    """Says why this machine cannot run an implementation, or gives None if it can."""
    if name == "xla":
        return None
    if name == "cpu":
        return registration.register()
    return registration.register() or (
        _why_metal_is_unavailable() if name == "metal" else cuda.why_unavailable()
    )


def implementations() -> tuple[Implementation, ...]:
    """Lists the names that `implementation=` accepts on this machine.

    "cuda" takes arrays on an NVIDIA GPU, "metal" and "cpu" take arrays on JAX's CPU device, and
    "xla" takes any.

    >>> "xla" in implementations()
    True
    """
    return tuple(name for name in NAMES if why_unavailable(name) is None)


def refuse_kernels(name: Choice, what: str) -> None:
    """Raises if a call names one of our kernels, when there is no kernel for `what` it needs."""
    if name in PLATFORMS:
        raise ValueError(f"implementation {name!r} has no kernel for {what}")
