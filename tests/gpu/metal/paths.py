"""The paths of the project, its build folder and its tools."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
BUILD = ROOT / "build"
SDK = HERE / "sdk"


def sources(*patterns: str, but: Sequence[str] = ()) -> list[Path]:
    found = (path for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    return [path for path in found if path.name not in but]


def zig() -> Path:
    """Returns the program in the ziglang wheel. `zig clang` runs clang, and `zig ld.lld` links."""
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the Metal tests take their clang from the ziglang package")
    return Path(spec.origin).with_name("zig")
