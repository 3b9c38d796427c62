"""Imports and includes go one way, as docs/design.md says."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SRC = "jax_metal_ops/_src"
BASE = f"{SRC}/compat", f"{SRC}/dtypes", f"{SRC}/arguments"
PLAIN_DATA = "kernels/lib/fields.h", "kernels/lines/params.h", "kernels/attention/params.h"
FAMILIES = "csrc/core", "csrc/families", *PLAIN_DATA
RUNTIME = "csrc/core/counters.h", "csrc/gpu/launch.h", "csrc/gpu/source.h"

# What each folder may use besides itself. A file takes the first row that holds it.
MAY_USE = {
    f"{SRC}/backends": BASE,
    f"{SRC}/core": (*BASE, f"{SRC}/backends"),
    f"{SRC}/ops": (*BASE, f"{SRC}/backends", f"{SRC}/core"),
    f"{SRC}/cases": ("jax_metal_ops",),
    f"{SRC}/tools": ("jax_metal_ops",),
    "jax_metal_ops": (),
    "kernels/prelude": (),
    "kernels/lib": (),
    "kernels/lines": ("kernels/lib",),
    "kernels/attention": ("kernels/lib", "kernels/prelude/matrix.h", "specialization.h"),
    "kernels": ("specialization.h",),
    "csrc/core": (),
    "csrc/families": FAMILIES,
    "csrc/cpu": FAMILIES,
    "csrc/gpu/metal": RUNTIME,
    "csrc/gpu/cuda": RUNTIME,
    "csrc/gpu/plan": (*FAMILIES, "csrc/gpu/launch.h"),
    "csrc/gpu/launch.h": (),
    "csrc/gpu/source.h": RUNTIME,
    "csrc/gpu/source.cc": (*RUNTIME, "embedded_kernels.h"),
    "csrc/ffi": ("csrc", "xla"),
    "csrc/module.cc": ("csrc",),
}


def used_by(path):
    if path.suffix != ".py":
        yield from re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
        return
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{base}{alias.name}".replace(".", "/") for alias in node.names)
            yield from (name for name in names if name.split("/")[0] == "jax_metal_ops")


USES = [
    (path.relative_to(ROOT), Path(used))
    for folder in ("jax_metal_ops", "kernels", "csrc")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".h", ".cc", ".metal")
    for used in used_by(path)
]


def test_each_folder_uses_only_those_below_it():
    wrong, rows = [], set()
    for user, used in USES:
        row = next(folder for folder in MAY_USE if user.is_relative_to(folder))
        rows.add(row)
        if not any(used.is_relative_to(allowed) for allowed in (row, *MAY_USE[row])):
            wrong.append(f"{user} uses {used}")
    assert wrong == []
    assert rows >= {f"{SRC}/core", "kernels/lines", "csrc/gpu/metal"}


@pytest.mark.parametrize("folder", [f"{SRC}/ops", "kernels"])
def test_the_families_form_no_cycle(folder):
    order = graphlib.TopologicalSorter()
    for pair in USES:
        if all(path.is_relative_to(folder) for path in pair):
            user, used = (path.relative_to(folder).parts[0] for path in pair)
            order.add(user, *{used} - {user})
    assert {"softmax", "reduce", "fill", "sample"} <= set(order.static_order())
