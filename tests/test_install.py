"""The package as users get it: built in isolation from an sdist, and run from another folder."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parent.parent


def test_an_sdist_installs_and_runs(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)

    # With no flags, `build` makes the sdist and then the wheel from it.
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    tops = {name.split("/")[0].split(".")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert tops == {"jax_metal_ops", "_jax_metal_ops", "jax_metal_ops-0"}
    assert "jax_metal_ops/py.typed" in zipfile.ZipFile(wheel).namelist()

    run(sys.executable, "-m", "venv", "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", wheel)
    report = run(python, "-m", "jax_metal_ops", "check").stdout
    assert "\ncpu: " in report
    assert ("metal: not available" in report) == (sys.platform != "darwin")
