"""Controls the Metal mock, in a process whose extension was built against it."""

import collections
import contextlib
import ctypes
import functools
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

_HEADER = Path(__file__).with_name("mock") / "control.h"


class Settings(ctypes.Structure):
    """The struct in mock/control.h, which describes each setting."""

    _fields_ = [(n, ctypes.c_uint64) for n in re.findall(r"uint64_t (\w+) =", _HEADER.read_text())]


@functools.cache
def library() -> ctypes.CDLL | None:
    """Returns the mock's library, or None if the extension on the path was built without it."""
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
    """Returns the broken rules and the emulator's findings since the last call."""
    return _split(library().metal_mock_take_violations())


def live_objects() -> collections.Counter[str]:
    """Counts the live objects of each class."""
    return collections.Counter(_split(library().metal_mock_live_objects()))


def _split(records: bytes) -> list[str]:
    return records.decode().split("\x1e")[:-1]
