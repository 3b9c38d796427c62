"""Sets up a CPU like Apple's on Linux. Run it as `python -m tests.arm64.build`.

Afterwards, build/arm64/python is an arm64 Python that runs under qemu-user, and has the arm64
jaxlib and this package installed.
"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests import conda
from tests.gpu.metal import build, paths

HERE = Path(__file__).resolve().parent
OUTPUT = paths.BUILD / "arm64"
PYTHON = OUTPUT / "python"
DRIVER = OUTPUT / "cmake" / "driver"
CORE_LIBRARY = OUTPUT / "cmake" / "package" / "libjmo_core.a"

_PREFIX = OUTPUT / "conda"
_SYSROOT = _PREFIX / "aarch64-conda-linux-gnu" / "sysroot"
# The arm64 Python has the same version as this one, so that this one's pip can choose and
# byte-compile its packages without qemu.
_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_SITE = _PREFIX / "lib" / f"python{_VERSION}" / "site-packages"
_GLIBC_MINOR = 28

TARGET = f"aarch64-linux-gnu.2.{_GLIBC_MINOR}"  # This is zig's name for the target.
# zig takes minutes to build libc++ for each set of link options. The extension is stripped, so
# every other program is stripped too.
STRIPPED = "-Wl,-s"
# An M1 has no SVE or SME, and pointer authentication only slows qemu down.
QEMU = ["qemu-aarch64", "-cpu", "max,sve=off,sme=off,pauth=off", "-L", str(_SYSROOT)]


def _set_up_python() -> None:
    packages = f"python={_VERSION}", "libstdcxx", f"sysroot_linux-aarch64=2.{_GLIBC_MINOR}"
    conda.environment("arm64/conda", *packages, platform="linux-aarch64")
    # XLA's compiler reads the CPU's features from this file, and qemu looks in the sysroot first.
    (_SYSROOT / "proc").mkdir(exist_ok=True)
    shutil.copy(HERE / "cpuinfo", _SYSROOT / "proc")
    # The option -0 makes sys.executable name this script, so subprocesses run under qemu too.
    real = _PREFIX / "bin" / f"python{_VERSION}"
    script = _PREFIX / "bin" / "python-under-qemu"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([*QEMU, "-0", str(script), str(real)])} "$@"\n')
    script.chmod(0o755)
    PYTHON.unlink(missing_ok=True)
    PYTHON.symlink_to(script)


def _install(*arguments: str | Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", _SITE]
    subprocess.run([*pip, *arguments], cwd=paths.ROOT, check=True)


def main() -> None:
    _set_up_python()
    if not (_SITE / "jaxlib").exists():
        tags = ["manylinux2014", *(f"manylinux_2_{n}" for n in range(17, _GLIBC_MINOR + 1))]
        platforms = [f"--platform={tag}_aarch64" for tag in tags]
        _install(*platforms, "--only-binary=:all:", "jax", "nanobind", "--group", "core-test")
    _install("--no-deps", "--no-build-isolation", "-C", "wheel.cmake=false", ".")
    build.configure_with_zig(
        HERE,
        DRIVER.parent,
        TARGET,
        "-g0",
        Python_EXECUTABLE=str(PYTHON),
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_EXE_LINKER_FLAGS=STRIPPED,
        CMAKE_LINK_DEPENDS_USE_LINKER="OFF",  # zig's linker cannot write dependency files.
        CMAKE_LIBRARY_OUTPUT_DIRECTORY=str(_SITE),
    )
    build.cmake("--build", DRIVER.parent)


if __name__ == "__main__":
    main()
