"""Compiles a kernel's source into a shared library that the emulator can run."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.gpu.metal import paths
from tests.gpu.metal.msl import check

# Unoptimised code compiles several times faster, and keeps every access and call in the source. The
# calls that the sanitizers insert go to emulator/hooks.cc instead of their usual libraries.
_INSTRUMENTED = [
    *("-O0", "-w", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-fno-omit-frame-pointer"),
    "-fstrict-flex-arrays=3",
    "-Dalways_inline=",  # Clang would otherwise obey this attribute even at -O0.
    "-ftrivial-auto-var-init=pattern",
    "-fsanitize=thread,array-bounds,integer-divide-by-zero,shift-exponent",
    "-fsanitize=signed-integer-overflow,float-cast-overflow",
    "-fno-sanitize-thread-func-entry-exit",
    *("-mllvm", "-tsan-instrument-read-before-write"),
]
# Metal fuses a multiply and an add within one statement. Clang does the same if the CPU has FMA.
_MACHINE = {"x86_64": ["-mfma", "-mf16c"], "aarch64": []}

# Compiled files are shared between processes and runs. The name of each depends on its source and
# on everything that could change the result.
_CACHE = paths.BUILD / "metal-kernels"
_TOOLS = [*sorted(paths.HERE.glob("msl/*.py")), paths.HERE / "msl/metal_stdlib"]
_TOOLS += [paths.HERE / "emulator/entry.h", paths.HERE / "emulator/kernel.h"]
_VERSION = [os.uname().machine, paths.zig().stat().st_size, *map(Path.read_text, _TOOLS)]


def _cached(suffix: str, key: object, make: Callable[[Path], object]) -> Path:
    path = _CACHE / (hashlib.sha256(repr((_VERSION, key)).encode()).hexdigest()[:24] + suffix)
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            make(made := Path(folder, path.name))
            # Renaming is atomic, so processes that build one file at once never see a part of it.
            made.replace(path)
    return path


def compile_object(text: str, output: Path, machine: str, *options: str) -> None:
    """Checks the text, and compiles it together with a description of its kernel."""
    kernel = check.check(text)
    parameters = "".join(
        f'  __Entry::parameter<{i}>("{p.name}", "{p.attribute}", {p.index}, "{p.space}"),\n'
        for i, p in enumerate(kernel.parameters)
    )
    source = (
        f"{check.as_cpp(text)}\n"
        f"using __Entry = emulator::Entry<decltype({kernel.name}), {kernel.name}>;\n"
        f"constexpr emulator::Parameter __parameters[] = {{\n{parameters}}};\n"
        f'const emulator::Kernel emulator_kernel = __Entry::describe("{kernel.name}", '
        f"{kernel.max_threads}, __parameters);\n"
    )
    flags = [*_INSTRUMENTED, "-target", f"{machine}-linux-gnu", *_MACHINE[machine], *options]
    # All the kernels of a family have the same text before specialization.h, except for the macros
    # KERNEL_NAME and KERNEL_THREADS. Those move after it, and that text is precompiled once.
    start = max(source.find('#line 1 "specialization.h"'), 0)
    macros = re.compile("^#define KERNEL_.*\n", re.MULTILINE)
    shared = '#include "tests/gpu/metal/emulator/entry.h"\n' + macros.sub("", source[:start])
    own = "".join(macros.findall(source[:start])) + "#line 1\n" + source[start:]

    def precompile(header: Path) -> None:
        check.clang(*flags, "-I", paths.ROOT, "-x", "c++-header", "-o", header, source=shared)

    header = _cached(".pch", (shared, flags), precompile)
    include = "-include-pch", header, "-Xclang", "-fno-validate-pch"
    check.clang(*flags, *include, "-c", "-o", output, source=own)


def library(text: str, *options: str) -> Path:
    """Returns the path of a shared library that holds the kernel, and builds it if necessary."""

    def link(output: Path) -> None:
        compile_object(text, code := output.with_suffix(".o"), os.uname().machine, *options)
        check.zig("ld.lld", "-shared", "-z", "now", code, "-o", output)

    return _cached(".so", (text, options), link)
