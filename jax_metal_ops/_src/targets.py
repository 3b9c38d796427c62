"""Registers the extension's handlers with XLA."""

import functools
import re
from pathlib import Path

import _jax_metal_ops as native
import jax

from jax_metal_ops._src import compat


def runtime_ffi_version() -> tuple[int, ...] | None:
    """The FFI version of the installed jaxlib, if it ships the header that tells."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    if not header.is_file():
        return None
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M..OR (\d+)", header.read_text())))


@functools.cache
def register() -> str | None:
    """Registers the targets once. Returns the reason if they cannot be."""
    built, runtime = native.ffi_api_version, runtime_ffi_version()
    # XLA would refuse the handlers, and then fail to start its CPU backend for any caller.
    if runtime and (built[0] != runtime[0] or built > runtime):
        return (
            f"the extension was built for XLA FFI {built}, but this jaxlib has {runtime}; "
            "reinstall jax_metal_ops"
        )
    for name, handlers in native.handlers().items():
        for platform, handler in handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform=platform)
        compat.register_batch_partitionable(name)
    return None
