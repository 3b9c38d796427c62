"""Finds what the CUDA runtime needs: a recent GPU, and an NVRTC that suits it and its driver."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import _jax_metal_ops as native
import jax


def load_nvrtc(newest_major: int, architectures: Sequence[int]) -> bool:
    """Gives the extension the newest NVRTC up to that version that knows those GPUs, from a wheel
    or the system."""
    for major in range(newest_major, 11, -1):
        name = f"libnvrtc.so.{major}"
        wheels = [path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/{name}")]
        for path in [*wheels, None]:
            try:
                # NVRTC opens this by name, and a wheel's folder is not on the search path.
                for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path else ():
                    ctypes.CDLL(str(builtins))
                if native.use_nvrtc(str(path or name), architectures):
                    return True
            except (OSError, RuntimeError):
                continue
    return False


def architectures() -> list[int]:
    """Those of this machine's GPUs, oldest first, such as 90 for compute capability 9.0."""
    devices = jax.local_devices(backend="cuda")
    return sorted({round(10 * float(device.compute_capability)) for device in devices})


@functools.cache
def why_unavailable() -> str | None:
    """Why the CUDA kernels cannot run here, or None if they can."""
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
