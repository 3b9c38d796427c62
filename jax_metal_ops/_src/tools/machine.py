"""Describes the machine, for reports."""

import collections
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import _jax_metal_ops as native
import jax

from jax_metal_ops._src.backends import NAMES, why_unavailable


def _processor() -> str:
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()


def _device(name: str) -> str:
    if reason := why_unavailable(name):
        return f"not available: {reason}"
    if name == "metal":
        return native.metal_device_name()
    if name == "cuda":
        return jax.devices("cuda")[0].device_kind
    if name == "cpu":
        return f"{_processor()}, {os.cpu_count()} cores, SIMD level {native.instruction_sets()[0]}"
    return f"on {jax.default_backend()}"


def _devices() -> list[jax.Device]:
    return list(dict.fromkeys([*jax.devices(), *jax.devices("cpu")]))


def describe() -> dict[str, str]:
    packages = {
        name: importlib.metadata.version(name) for name in ("jax-metal-ops", "jax", "jaxlib")
    }
    system = {"python": platform.python_version(), "system": platform.platform()}
    kinds = collections.Counter(f"{d.platform} ({d.device_kind})" for d in _devices())
    system["devices"] = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return packages | system | {name: _device(name) for name in NAMES}


def report() -> str:
    return "\n".join(f"{key}: {value}" for key, value in describe().items())
