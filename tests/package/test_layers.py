"""Imports and includes go in one direction, as docs/design.md says."""

import ast
import collections
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SRC = "jax_metal_ops/_src"
# Each of these may use those before it.
LOWER = "typing", "compat", "dtypes", "backends", "arguments"
UPPER = "sharding", "dispatch", "primitives", "numerics", "formulas", "ops"
LAYERS = [f"{SRC}/{name}" for name in (*LOWER, *UPPER)]
PLAIN_DATA = (
    "kernels/lib/fields.h",
    *(f"kernels/{x}/params.h" for x in ("lines", "attention", "pairwise")),
)
FAMILIES = "csrc/core", "csrc/formula", "csrc/families", *PLAIN_DATA
RUNTIME = "csrc/core/counters.h", "csrc/gpu/launch.h", "csrc/gpu/source.h"

# What each folder may use besides itself. A file takes the first row that holds it.
MAY_USE = {
    **{layer: LAYERS[:i] for i, layer in enumerate(LAYERS)},
    f"{SRC}/cases": (*LAYERS[:3], "jax_metal_ops/__init__"),
    f"{SRC}/tools": ("jax_metal_ops",),
    "jax_metal_ops": (),
    "kernels/prelude": (),
    "kernels/lib": (),
    "kernels/formula": ("kernels/lib",),
    "kernels/lines": ("kernels/lib",),
    "kernels/attention": (
        "kernels/lib",
        "kernels/formula",
        "kernels/prelude/matrix.h",
        "specialization.h",
    ),
    "kernels": ("specialization.h",),
    "csrc/core": (),
    "csrc/formula": ("csrc/core",),
    "csrc/families": FAMILIES,
    "csrc/cpu": (*FAMILIES, "kernels/formula/tanh.h"),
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
            package = ".".join(path.parent.relative_to(ROOT).parts)
            module = "." * getattr(node, "level", 0) + (getattr(node, "module", "") or "")
            base = module and f"{importlib.util.resolve_name(module, package)}."
            names = (f"{base}{alias.name}".replace(".", "/") for alias in node.names)
            ours = (name for name in names if name.split("/")[0] == "jax_metal_ops")
            yield from (name if "/" in name else f"{name}/__init__" for name in ours)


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
        row = next(x for x in MAY_USE if user.is_relative_to(x) or user == Path(f"{x}.py"))
        rows.add(row)
        if not any(used.is_relative_to(allowed) for allowed in (row, *MAY_USE[row])):
            wrong.append(f"{user} uses {used}")
    assert wrong == []
    assert rows >= {f"{SRC}/dispatch", "kernels/lines", "csrc/gpu/metal"}


def test_other_folders_use_only_what_a_folder_exports():
    faces = {user.parent for user, _ in USES if user.name == "__init__.py"}
    faces = [face for face in faces if any(map(face.is_relative_to, LAYERS))]
    assert len(faces) > 10
    for folder in faces:
        exported = {used.name for user, used in USES if user == folder / "__init__.py"}
        for user, used in USES:
            if folder in used.parents and folder not in user.parents:
                assert used.relative_to(folder).parts[0] in exported, f"{user} uses {used}"


def test_no_folder_of_the_package_has_more_than_14_files():
    counts = collections.Counter(path.parent for path in (ROOT / SRC).rglob("*.py"))
    assert len(counts) > 10 and max(counts.values()) <= 14


@pytest.mark.parametrize("folder", [f"{SRC}/ops", "kernels"])
def test_the_families_form_no_cycle(folder):
    order = graphlib.TopologicalSorter()
    for pair in USES:
        if all(path.is_relative_to(folder) for path in pair):
            user, used = (path.relative_to(folder).parts[0] for path in pair)
            order.add(user, *{used} - {user})
    assert {"softmax", "reduce", "fill", "sample"} <= set(order.static_order())
