"""Tells from a traceback which public function was called, and from where."""

from pathlib import Path
from typing import Any, NamedTuple

import jax

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = _PACKAGE, Path(jax.__file__).parent


class CallSite(NamedTuple):
    function: str | None
    source: str | None  # It has the form "file:line".


def of(traceback: Any) -> CallSite:
    """The source is the user's line. There is none if `explain` called the public function
    itself."""
    function = None
    for frame in traceback.frames if traceback else ():  # The innermost comes first.
        path = Path(frame.file_name)
        if path == Path(__file__).with_name("explain.py"):
            break
        if path.parent == _PACKAGE:
            function = "random." * (path.stem == "random") + frame.function_name
        elif function and not any(map(path.is_relative_to, _LIBRARIES)):
            return CallSite(function, f"{path}:{frame.line_num}")
    return CallSite(function, None)
