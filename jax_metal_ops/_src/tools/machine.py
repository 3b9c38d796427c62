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


def describe() -> dict[str, str]:
    packages = "jax-metal-ops", "jax", "jaxlib"
    devices = dict.fromkeys([*jax.devices(), *jax.devices("cpu")])
    kinds = collections.Counter(f"{device.platform} ({device.device_kind})" for device in devices)
    return {
        **{name: importlib.metadata.version(name) for name in packages},
        "python": platform.python_version(),
        "system": platform.platform(),
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        **{name: _device(name) for name in NAMES},
    }


def report() -> str:
    return "\n".join(f"{key}: {value}" for key, value in describe().items())
