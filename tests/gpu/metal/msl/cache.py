"""Checks and compiles each text once.

The mock runs this module with the text on its standard input, and reads back the path of a
shared library, or else the errors.
"""

import gc
import hashlib
import os
import sys
from pathlib import Path

from tests.gpu.metal import paths

_TOOLS = ("msl/*.py", "msl/metal_stdlib", "emulator/entry.h", "emulator/kernel.h")


def library_path(text: str) -> Path:
    digest = hashlib.sha256(f"{text}{os.uname().machine}{paths.zig().stat().st_size}".encode())
    for pattern in _TOOLS:
        for tool in sorted(paths.HERE.glob(pattern)):
            digest.update(tool.read_bytes())
    return paths.BUILD / "metal-kernels" / f"{digest.hexdigest()[:24]}.so"


def main() -> None:
    gc.disable()  # the syntax tree lives as long as this process
    text = sys.stdin.read()
    library = library_path(text)
    if not library.exists():
        # These imports would mock the time of a hit.
        from tests.gpu.metal.msl import check, compiler

        try:
            compiler.compile_library(text, library)
        except check.InvalidMSL as error:
            sys.exit(str(error))
    print(library, end="")


if __name__ == "__main__":
    main()
