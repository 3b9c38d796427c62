"""Which implementations can run a call, and why the others cannot."""

from collections.abc import Iterable
from typing import Literal

import _jax_metal_ops as native
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src.backends import cuda, registration

Implementation = Literal["metal", "cuda", "cpu", "xla"]
Choice = str | None  # what a call names, or None to leave it to us

NAMES: tuple[Implementation, ...] = ("metal", "cuda", "cpu", "xla")
# The JAX platform whose arrays each set of kernels takes.
PLATFORMS = {"metal": "cpu", "cuda": "cuda", "cpu": "cpu"}

_INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
_GPU_DTYPES = {*_INTEGERS, *map(np.dtype, (np.bool_, np.float16, jnp.bfloat16, np.float32))}
KERNEL_DTYPES = {
    "metal": _GPU_DTYPES,
    "cuda": _GPU_DTYPES,
    "cpu": {*_GPU_DTYPES, np.dtype(np.float64)},
}


def _metal_obstacle() -> str | None:
    try:
        native.metal_device_name()
    except RuntimeError as error:
        return str(error)
    return None


def why_unavailable(name: str) -> str | None:
    """Why this machine cannot run an implementation, or None if it can."""
    if name == "xla":
        return None
    if name == "cpu":
        return registration.register()
    return registration.register() or (
        _metal_obstacle() if name == "metal" else cuda.why_unavailable()
    )


def implementations() -> tuple[Implementation, ...]:
    """The names that `implementation=` accepts on this machine.

    "cuda" takes arrays on an NVIDIA GPU, "metal" and "cpu" take arrays on JAX's CPU device, and
    "xla" takes any.

    >>> "xla" in implementations()
    True
    """
    return tuple(name for name in NAMES if why_unavailable(name) is None)


def check_implementation(name: object) -> None:
    """Raises unless `name` is None, or is known and available."""
    if name is None:
        return
    if not isinstance(name, str) or name not in NAMES:
        raise ValueError(f"unknown implementation {name!r}; expected None or one of {NAMES}")
    if reason := why_unavailable(name):
        raise RuntimeError(f"implementation {name!r} is not available: {reason}")


def kernel_obstacle(name: Choice, platform: str | None, dtypes: Iterable[np.dtype]) -> str | None:
    """Why a call cannot take a kernel, or None if it can. Raises if it names one that cannot.

    `platform` is "cpu", "cuda", or None for any other or for several.
    """
    if name is None:
        if platform is None:
            return "this platform has no kernels"
        lacking = [dtype for dtype in dtypes if dtype not in KERNEL_DTYPES[platform]]
        return f"there is no kernel for {lacking[0]}" if lacking else why_unavailable(platform)
    if name == "xla":
        return "the call names it"
    if PLATFORMS[name] != platform:
        raise ValueError(
            f"implementation {name!r} needs arrays on JAX's {PLATFORMS[name]!r} platform; "
            "move them with jax.device_put, use jax.default_device, or export for that one alone"
        )
    for dtype in dtypes:
        if dtype not in KERNEL_DTYPES[name]:
            raise ValueError(f"implementation {name!r} has no kernel for {dtype}")
    return None


def refuse_kernels(name: Choice, what: str) -> None:
    """For a call that only XLA can take. Raises if it names another implementation."""
    if name in PLATFORMS:
        raise ValueError(f"implementation {name!r} has no kernel for {what}")
