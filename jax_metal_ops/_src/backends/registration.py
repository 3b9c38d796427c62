"""Registers the extension's handlers with XLA, unless XLA would refuse them.

It does that if their FFI headers are too new or too old, and then fails to start its CPU backend
for any caller.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import _jax_metal_ops as native
import jax
import jax.export

from jax_metal_ops._src import compat

# Up to this version, jaxlib is known to take all headers that are no newer than its own. A later
# one may not, and none of its files says which it takes.
TAKES_OLD_HEADERS_UP_TO = (0, 12, 2)

_TRIAL = """
import _jax_metal_ops as native, jax
name, handlers = native.handlers().popitem()
jax.ffi.register_ffi_target(name, handlers["cpu"])
jax.devices("cpu")
"""


def runtime_ffi_version() -> tuple[int, ...] | None:
    """The FFI version of the installed jaxlib, if it ships the header that tells."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    if not header.is_file():
        return None
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M..OR (\d+)", header.read_text())))


def _passes_trial() -> bool:
    """Asks XLA, in a process that its refusal cannot harm."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    trial = subprocess.run([sys.executable, "-c", _TRIAL], env=environment, capture_output=True)
    return trial.returncode == 0


def _is_accepted(built: tuple[int, ...], runtime: tuple[int, ...] | None) -> bool:
    if runtime and (built[0] != runtime[0] or built > runtime):
        return False
    is_known = jax.__version_info__ <= TAKES_OLD_HEADERS_UP_TO
    return built == runtime or is_known or _passes_trial()


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs for a program that names a kernel.

    The process that loads such a program must import this package. A program that names no
    implementation is exported as plain StableHLO, and needs neither.

    >>> import functools, jax, jax_metal_ops as jmo
    >>> function = jax.jit(functools.partial(jmo.softmax, implementation="cpu"))
    >>> export = jax.export.export(function, platforms=["cpu"], disabled_checks=export_checks())
    >>> "jax_metal_ops_softmax" in export(jax.numpy.ones(8)).mlir_module()
    True
    """
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, native.handlers()))


@functools.cache
def register() -> str | None:
    """Registers the targets once. Returns the reason if they cannot be."""
    built, runtime = native.ffi_api_version, runtime_ffi_version()
    if not _is_accepted(built, runtime):
        return (
            f"the extension was built for XLA FFI {built}, which this jaxlib, with {runtime}, does "
            "not take; upgrade jax_metal_ops, or reinstall it from source with pip's "
            "--no-build-isolation"
        )
    for name, handlers in native.handlers().items():
        for platform, handler in handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform=platform)
        compat.register_batch_partitionable(name)
    return None
