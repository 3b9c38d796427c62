"""Installs programs from conda-forge that PyPI does not have."""

import subprocess
from pathlib import Path

from tests.gpu.metal.paths import BUILD


def environment(name: str, *packages: str, platform: str | None = None) -> Path:
    """Returns a folder under build/ that holds the packages. The first call installs them."""
    prefix = BUILD / name
    stamp = prefix / ".packages"
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        options = ["--platform", platform] if platform else []
        create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", prefix, *options]
        subprocess.run([*create, *packages], check=True)
        stamp.write_text(" ".join(packages))
    return prefix
