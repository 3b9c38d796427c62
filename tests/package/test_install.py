"""The package as users get it: built in isolation from an sdist, and run from another folder."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

from tests import conda
from tests.commands import ROOT


@pytest.mark.target(name="install")
def test_a_wheel_from_an_sdist_runs_with_no_compiler(tmp_path):
    def run(*command, **options):
        return subprocess.run(
            command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **options
        )

    # By default, `build` makes the sdist and then builds the wheel from it.
    quickly = "-Ccmake.define.JMO_UNOPTIMIZED_KERNELS=ON"
    run(sys.executable, "-m", "build", quickly, "--outdir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    if sys.platform == "linux":
        run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", "audited", wheel)
        [wheel] = tmp_path.glob("audited/*manylinux*.whl")
    # A library that auditwheel had to copy in would show here.
    tops = {name.split("/")[0].split(".")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert tops == {"jax_metal_ops", "_jax_metal_ops", "jax_metal_ops-0"}
    assert "jax_metal_ops/py.typed" in zipfile.ZipFile(wheel).namelist()

    run(sys.executable, "-m", "venv", "venv")
    programs = tmp_path / "venv" / "bin"
    bare = os.environ | {"PATH": str(programs)}
    run(programs / "python", "-m", "pip", "install", "--quiet", "--no-compile", wheel, env=bare)
    for kernels in ("cpu", "metal") if sys.platform == "darwin" else ("cpu",):
        check = ["-m", "jax_metal_ops", "check", "--implementation", kernels]
        report = run(programs / "python", *check, env=bare).stdout
        assert re.search(rf"{kernels}: (\d+) of \1 cases right", report)
    assert "\ncpu: " in report
    assert ("metal: not available" in report) == (sys.platform != "darwin")


@pytest.mark.target(name="cross")
def test_a_macs_own_python_is_told_which_one_it_needs():
    python = conda.environment("python3.9", "python=3.9", "pip") / "bin" / "python"
    result = subprocess.run([python, "-m", "pip", "install", ROOT], capture_output=True, text=True)
    assert result.returncode and "needs Python 3.11" in result.stdout + result.stderr
