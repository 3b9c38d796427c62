"""Compiles a kernel's source into a shared library that the emulator can run."""

import os
import tempfile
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
    target = ["-target", f"{machine}-linux-gnu", *_MACHINE[machine]]
    entry = ["-I", paths.ROOT, "-include", "tests/gpu/metal/emulator/entry.h"]
    check.clang(*_INSTRUMENTED, *target, *entry, *options, "-c", "-o", output, source=source)


def compile_library(text: str, output: Path, *options: str) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        compile_object(text, code, os.uname().machine, *options)
        check.zig("ld.lld", "-shared", "-z", "now", code, "-o", library)
        # Renaming is atomic, so processes that build one kernel at once never see a partial file.
        library.replace(output)
