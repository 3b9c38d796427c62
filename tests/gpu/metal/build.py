"""Builds the extension against the Metal mock. Run it as `python -m tests.gpu.metal.build`.

With build/metal-mock on PYTHONPATH, `implementation="metal"` then works on Linux.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import zipfile
from pathlib import Path

from tests.gpu.metal import paths

OUTPUT = paths.BUILD / "metal-mock"


def metal_cpp() -> Path:
    """Returns the folder of Apple's metal-cpp headers.

    The first call downloads them, in the same wheel that a Mac builds with.
    """
    project = tomllib.loads((paths.ROOT / "pyproject.toml").read_text())
    requirements = (line.partition(";")[0].strip() for line in project["build-system"]["requires"])
    pin = next(line for line in requirements if line.startswith("mlx-metal"))
    folder = paths.BUILD / "metal-cpp" / pin.partition("==")[2]
    if folder.exists():
        return folder

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for_macos = ["--no-deps", "--only-binary=:all:", "--platform", "macosx_14_0_arm64"]
        pip = [sys.executable, "-m", "pip", "download", "--quiet"]
        subprocess.run([*pip, *for_macos, "--dest", scratch, pin], check=True)
        inside = "mlx/include/metal_cpp/"
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(scratch, [n for n in wheel.namelist() if n.startswith(inside)])
        if not folder.exists():  # Another process may have finished first.
            Path(scratch, inside).rename(folder)
    return folder


def cmake(*arguments: str | Path) -> None:
    # cmake and ninja are installed beside this Python.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(["cmake", *arguments], env=os.environ | {"PATH": path}, check=True)


def configure(source: Path, output: Path, **settings: str) -> None:
    settings.setdefault("Python_EXECUTABLE", sys.executable)
    settings |= {"CMAKE_BUILD_TYPE": "Release", "JMO_METAL_CPP_DIR": str(metal_cpp())}
    definitions = (f"-D{name}={value}" for name, value in settings.items())
    cmake("-S", source, "-B", output, "-G", "Ninja", "--log-level=WARNING", *definitions)


def configure_with_zig(
    source: Path, output: Path, target: str, flags: str, **settings: str
) -> None:
    """Configures a cross build with `zig c++`.

    CMake identifies a compiler by linking a program, and zig would build all of libc++ for that. So
    the first configuration adds `-c`, which prevents the link.
    """
    settings |= {
        "CMAKE_CXX_COMPILER": f"{paths.zig()};c++;-target;{target}",
        "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "JMO_WERROR": "ON",
    }
    if not (output / "build.ninja").exists():
        configure(source, output, CMAKE_CXX_FLAGS=f"{flags} -c", **settings)
    configure(source, output, CMAKE_CXX_FLAGS=flags, **settings)


def main() -> None:
    # Unlike `zig c++`, `zig clang` uses the system's C++ library, as the rest of the process does.
    clang = f"{paths.zig()};clang;-resource-dir={paths.zig().parent / 'lib'}"
    compilers = {"CMAKE_ASM_COMPILER": clang, "CMAKE_CXX_COMPILER": f"{clang};--driver-mode=g++"}
    configure(paths.HERE, OUTPUT, **compilers)
    cmake("--build", OUTPUT)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        sys.exit("could not build the Metal mock")
