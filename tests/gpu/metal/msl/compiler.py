"""Compiles a kernel's text for the emulator."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.gpu.metal import paths
from tests.gpu.metal.msl import check

# Unoptimised code builds several times faster, and keeps every access and call that the text has.
# The sanitizers' calls go to emulator/hooks.cc, not to their usual libraries.
_INSTRUMENTED = [
    *("-O0", "-w", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-fno-omit-frame-pointer"),
    "-fstrict-flex-arrays=3",
    "-Dalways_inline=",  # which clang obeys even here
    "-ftrivial-auto-var-init=pattern",
    "-fsanitize=thread,array-bounds,integer-divide-by-zero,shift-exponent",
    "-fsanitize=signed-integer-overflow,float-cast-overflow",
    "-fno-sanitize-thread-func-entry-exit",
    *("-mllvm", "-tsan-instrument-read-before-write"),
]
# Metal fuses a multiply and an add within a statement, as clang does where the CPU can.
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
    flags = [*check.LANGUAGE, *_INSTRUMENTED, *target, *entry, *options]
    _zig("clang", *flags, "-c", "-", "-o", output, stdin=source)


def compile_library(text: str, output: Path, *options: str) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        compile_object(text, code, os.uname().machine, *options)
        _zig("ld.lld", "-shared", "-z", "now", code, "-o", library)
        # Renaming is atomic, so processes that race to build one text each see a whole file.
        library.replace(output)


def _zig(*arguments: str | Path, stdin: str = "") -> None:
    result = subprocess.run([paths.zig(), *arguments], input=stdin, text=True, capture_output=True)
    if result.returncode:
        raise check.InvalidMSL(result.stderr)
