"""Finds what the CUDA runtime needs: a recent GPU, and an NVRTC that suits it and its driver."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import _jax_metal_ops as native
import jax


def load_nvrtc(newest_major: int, architectures: Sequence[int]) -> bool:
    """Loads the newest NVRTC, up to that major version, that can compile for those GPUs.

    It looks in the installed wheels first, and then in the system. It returns whether it found one.
    """
    for major in range(newest_major, 11, -1):
        name = f"libnvrtc.so.{major}"
        wheels = [path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/{name}")]
        for path in [*wheels, None]:
            try:
                # NVRTC opens its builtins by name, and a wheel's folder is not on the search path.
                for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path else ():
                    ctypes.CDLL(str(builtins))
                if native.use_nvrtc(str(path or name), architectures):
                    return True
            except (OSError, RuntimeError):
                continue
    return False


def architectures() -> list[int]:
    """Lists the GPUs' architectures, oldest first. Compute capability 9.0 is written as 90."""
    devices = jax.local_devices(backend="cuda")
    return sorted({round(10 * float(device.compute_capability)) for device in devices})


@functools.cache
def why_unavailable() -> str | None:
    """Says why the CUDA kernels cannot run here, or gives None if they can."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return "JAX sees no NVIDIA GPU; if there is one, install the 'cuda' extra"
    for device in devices:
        if float(device.compute_capability) < 8:
            return f"{device.device_kind} is older than compute capability 8.0"
    if not load_nvrtc(native.cuda_driver_version() // 1000, architectures()):
        targets = " and ".join(f"sm_{architecture}" for architecture in architectures())
        return (
            f"no NVRTC was found that suits the driver and can compile for {targets}; "
            "install or upgrade the 'cuda' extra"
        )
    return None
