"""Controls the Metal mock, in a process whose extension was built against it."""

import collections
import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path


class Settings(ctypes.Structure):
    """As in mock/control.h."""

    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            "seed",  # of the next dispatch's thread order
            "fuel",  # the accesses and waits after which a group counts as hung
            "macos_version",
            "default_device",  # whether MTLCreateSystemDefaultDevice finds one
            "listed_device",  # whether MTLCopyAllDevices does
            "max_buffer_length",
            "max_threads",  # of new pipelines; zero gives each 768, 896 or 1024
            "simd_width",
            "static_threadgroup_bytes",  # that every pipeline takes for itself
            "matrices",  # whether a kernel that uses simdgroup matrices compiles
            "row_major_matrices",  # whether lanes hold them in that order, and not in Apple's
            "watchdog",  # the dispatches beyond which a command buffer times out; zero for never
            # Each of these makes one call fail, as Metal reports it.
            "fail_queue",
            "fail_library",
            "fail_pipeline",
            "fail_no_copy",
            "fail_allocation",
            "fail_command_buffer",
            "fail_execution",
        )
    ]


@functools.cache
def library() -> ctypes.CDLL | None:
    """The mock, if the extension on the path is the one that links it."""
    extension = importlib.util.find_spec("_jax_metal_ops")
    path = extension and Path(extension.origin).with_name("libmetal_mock.so")
    if not (path and path.exists()):
        return None
    loaded = ctypes.CDLL(str(path))
    loaded.metal_mock_take_violations.restype = ctypes.c_char_p
    loaded.metal_mock_live_objects.restype = ctypes.c_char_p
    return loaded


@contextlib.contextmanager
def settings(**changes: int) -> Iterator[None]:
    before = Settings()
    library().metal_mock_get_settings(ctypes.byref(before))
    fields = {name: getattr(before, name) for name, _ in Settings._fields_}
    if unknown := changes.keys() - fields.keys():
        raise TypeError(f"the mock has no setting {unknown}")
    library().metal_mock_set_settings(ctypes.byref(Settings(**fields | changes)))
    try:
        yield
    finally:
        library().metal_mock_set_settings(ctypes.byref(before))


def take_violations() -> list[str]:
    """The rules broken, and the emulator's findings, since the last call."""
    return _split(library().metal_mock_take_violations())


def live_objects() -> collections.Counter[str]:
    """How many objects of each class are alive."""
    return collections.Counter(_split(library().metal_mock_live_objects()))


def _split(records: bytes) -> list[str]:
    return records.decode().split("\x1e")[:-1]
