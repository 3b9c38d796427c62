"""Registers the extension's handlers with XLA, unless XLA would refuse them.

XLA refuses handlers whose FFI headers are too new or too old for it. It then fails to start its CPU
backend at all, which would break every use of JAX in the process.
"""

import contextlib
import functools
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import _jax_metal_ops as native
import jax
import jax.export

from jax_metal_ops._src import compat

_TRIAL_SECONDS = 120
_TRIAL = """
import _jax_metal_ops as native, jax
name, handlers = native.handlers().popitem()
jax.ffi.register_ffi_target(name, handlers["cpu"])
jax.devices("cpu")
"""


class CustomCall(NamedTuple):
    """A call of one of our targets, in the form in which the extension plans it without running it.

    Each array is given by the name of its dtype and by its shape. The workspace is left out.
    """

    target: str
    operands: Sequence[tuple[str, Sequence[int]]]
    results: Sequence[tuple[str, Sequence[int]]]
    attributes: Mapping[str, object]


def runtime_ffi_version() -> tuple[int, ...] | None:
    """Reads the FFI version of the installed jaxlib from its header, if it ships one."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    if not header.is_file():
        return None
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M..OR (\d+)", header.read_text())))


def _run_trial() -> str | None:
    """Registers a handler in another process, which a refusal cannot harm, and gives its error."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _TRIAL]
    try:
        trial = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not end within {_TRIAL_SECONDS} seconds"
    except OSError as error:
        return str(error)
    last_line = trial.stderr.strip().rpartition("\n")[2]
    return (last_line or f"it exited with {trial.returncode}") if trial.returncode else None


def _trial_error(built: tuple[int, ...]) -> str | None:
    """Runs the trial once for each jaxlib, and keeps XLA's answer in the user's cache folder."""
    # Most processes run no trial, and need not spend time on these imports.
    import importlib.metadata

    import platformdirs

    name = f"jaxlib-{importlib.metadata.version('jaxlib')}-ffi-{'.'.join(map(str, built))}"
    verdict = platformdirs.user_cache_path("jax_metal_ops") / name
    with contextlib.suppress(OSError):
        if kept := verdict.read_text():
            return None if kept == "accepted" else kept
    error = _run_trial()
    # An error that is not about the FFI, such as a lack of memory, may not happen again.
    if error is None or "FFI" in error:
        with contextlib.suppress(OSError):
            verdict.parent.mkdir(parents=True, exist_ok=True)
            verdict.write_text(error or "accepted")
    return error


def _why_refused(built: tuple[int, ...], runtime: tuple[int, ...] | None) -> str | None:
    if runtime and (built[0] != runtime[0] or built > runtime):
        return f"this jaxlib has XLA FFI {runtime}"
    # Every jaxlib that we have tested takes all headers that are no newer than its own. A later one
    # may not, and none of its files says which it takes.
    if built == runtime or jax.__version_info__ <= compat.NEWEST_TESTED:
        return None
    error = _trial_error(built)
    return error and f"a trial with this jaxlib failed: {error}"


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """Gives the `disabled_checks` that `jax.export.export` needs for a program that names a kernel.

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
    """Registers the FFI targets, once. It returns the reason if they cannot be registered."""
    if reason := _why_refused(native.ffi_api_version, runtime_ffi_version()):
        return (
            f"the extension was built for XLA FFI {native.ffi_api_version}, and {reason}; upgrade "
            "jax_metal_ops, or reinstall it from source with pip's --no-build-isolation"
        )
    for name, handlers in native.handlers().items():
        for platform, handler in handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform=platform)
        if compat.PARTITIONS:
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return None
