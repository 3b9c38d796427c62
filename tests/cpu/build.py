"""Builds the test programs under build/, with the package's own CMake files."""

import fcntl
from pathlib import Path

from tests.gpu.metal.build import cmake
from tests.gpu.metal.paths import BUILD

HERE = Path(__file__).resolve().parent


def with_sanitizers(names: str, program: str = "driver") -> Path:
    # The build would be several times slower with flattened loops, or with UBSan's checks of
    # pointers, which ASan already covers.
    flags = f"-fsanitize={names} -fno-sanitize-recover=all -Dflatten=hot"
    flags += " -fno-sanitize=null,object-size,pointer-overflow"
    flags += " -fno-sanitize-address-use-after-scope"
    return _build("cpu-" + names.replace(",", "-"), {"CMAKE_CXX_FLAGS": flags}, program)


def with_wide_vectors() -> Path:
    # GCC warns about passing vectors that are wider than the target's registers.
    flags = "-Dflatten=hot -Wno-psabi"
    return _build("cpu-wide", {"CMAKE_CXX_FLAGS": flags, "WIDE_VECTORS": "ON"}, "driver")


def _build(name: str, settings: dict[str, str], program: str) -> Path:
    folder = BUILD / name
    folder.mkdir(parents=True, exist_ok=True)
    configure = ["-S", HERE, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"]
    configure += [f"-D{key}={value}" for key, value in settings.items()]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The workers of pytest share this folder.
        cmake(*configure)
        cmake("--build", folder, "--target", program)
    return folder / program
