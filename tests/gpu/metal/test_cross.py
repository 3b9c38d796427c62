"""Builds the extension for macOS, with the project's own CMake files and Apple's own linker."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests import conda
from tests.gpu.metal import build, paths

pytestmark = [
    pytest.mark.target(name="cross"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
]

FOLDER = paths.BUILD / "macos"
# With this macro, libc++'s headers use only what macOS 14 has, as they do under Apple's compiler.
AVAILABILITY = "_LIBCPP_HAS_VENDOR_AVAILABILITY_ANNOTATIONS"
ARM64_BUNDLE = bytes.fromhex("cffaedfe 0c000001 00000000 08000000")


@pytest.fixture(scope="module")
def objects():
    flags = f"-isystem '{paths.SDK / 'frameworks'}' -g0 -Wunguarded-availability"
    flags += " -fno-sanitize=undefined"  # zig turns UBSan on for unoptimised code.
    build.configure_with_zig(
        paths.ROOT,
        FOLDER,
        "aarch64-macos.14.0",
        f"{flags} -U{AVAILABILITY} -D{AVAILABILITY}=1",
        CMAKE_SYSTEM_NAME="Darwin",
        CMAKE_SYSTEM_PROCESSOR="arm64",
        CMAKE_INSTALL_NAME_TOOL="true",
        CMAKE_EXPORT_COMPILE_COMMANDS="ON",
        JMO_UNOPTIMIZED_KERNELS="ON",  # tests/arm64 covers the optimised build with this compiler.
    )
    commands = json.loads((FOLDER / "compile_commands.json").read_text())
    made = {Path(c["file"]): Path(FOLDER, c["output"]).relative_to(FOLDER) for c in commands}
    assert set(paths.sources("csrc/**/*.cc", but=["unavailable.cc"])) <= made.keys()
    build.cmake("--build", FOLDER, "--target", *made.values())
    return [*made.values()]


def write_stub(sdk, install_name, symbols):
    """Writes a stub of a library that exports only these symbols."""
    path = (sdk / install_name.lstrip("/")).with_suffix(".tbd")
    path.parent.mkdir(parents=True, exist_ok=True)
    names = ", ".join(f"_{symbol}" for symbol in symbols)
    exports = f"exports:\n  - targets: [arm64-macos]\n    symbols: [{names}]\n" if symbols else ""
    header = "--- !tapi-tbd\ntbd-version: 4\ntargets: [arm64-macos]\n"
    path.write_text(f"{header}install-name: '{install_name}'\n{exports}...\n")


def constants(framework):
    """Returns the framework's constants that metal-cpp imports as weak symbols."""
    text = "".join(path.read_text() for path in (build.metal_cpp() / framework).glob("*.hpp"))
    found = re.findall(r"^_(MTL|NS)_PRIVATE_DEF_(?:CONST|STR)\(.*, (\w+)\)", text, re.MULTILINE)
    return ["".join(parts) for parts in found]


def make_sdk(sdk):
    """Writes an SDK with Apple's own stub of libSystem, which zig ships, and stand-ins for the
    rest."""
    frameworks = {
        "Metal": [*constants("Metal"), "MTLCopyAllDevices", "MTLCreateSystemDefaultDevice"],
        "Foundation": constants("Foundation"),
        "CoreGraphics": [],
    }
    for name, symbols in frameworks.items():
        write_stub(sdk, f"/System/Library/Frameworks/{name}.framework/{name}", symbols)
    runtime = ["objc_getProtocol", "objc_lookUpClass", "objc_msgSend", "sel_registerName"]
    write_stub(sdk, "/usr/lib/libobjc.dylib", runtime)
    system = (paths.zig().parent / "lib/libc/darwin/libSystem.tbd").read_text()
    # The linker is too old to know the architecture arm64e.x1.
    (sdk / "usr/lib/libSystem.tbd").write_text(system.replace("arm64e.x1", "arm64"))


def link_flags():
    """Returns the flags of the link command that CMake generated, without its files."""
    listing = ["ninja", "-C", FOLDER, "-t", "commands", "_jax_metal_ops"]
    command = subprocess.run(listing, check=True, capture_output=True, text=True).stdout
    words = shlex.split(command.splitlines()[-1].split("&&")[1])
    return [w for w in words[words.index("-bundle") :] if not re.search(r"^-o$|\.(o|a|so)$", w)]


def link(objects, flags, folder):
    make_sdk(folder)
    ld64 = next(conda.environment("ld64", "ld64_osx-arm64").glob("bin/arm64-apple-darwin*-ld"))
    # The libc++ in macOS 14 is of about this version.
    libcxx = conda.environment("libcxx-macos", "libcxx=16", platform="osx-arm64") / "lib"
    command = [paths.zig(), "clang", "--driver-mode=g++", "-target", "arm64-apple-macos14"]
    command += [f"--ld-path={ld64}", "-mlinker-version=900", "-isysroot", folder, "-L", libcxx]
    command += [*objects, *flags, "-o", folder / "extension.so"]
    return subprocess.run(command, cwd=FOLDER, capture_output=True, text=True)


def test_the_extension_links_for_arm64_macos(objects, tmp_path):
    flags = link_flags()
    result = link(objects, flags, tmp_path)
    assert result.returncode == 0, result.stderr
    bundle = (tmp_path / "extension.so").read_bytes()
    assert bundle.startswith(ARM64_BUNDLE) and b"_jax_metal_ops\0" in bundle
    assert b"CoreGraphics.framework" in bundle

    flags.remove("-lobjc")
    assert '"_objc_msgSend", referenced from' in link(objects, flags, tmp_path).stderr
