"""Every imported package is declared, because jax may drop one that it merely brings along."""

import ast
import re
import sys
import tomllib

import pytest

from tests.commands import ROOT

CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())
OURS = {"jax_metal_ops", "_jax_metal_ops", "tests", "attentions", "llama"}
OPTIONAL = {"matplotlib"}  # In the package, only `bench --chart` imports it, if it is installed.


def modules(requirements):
    for entry in requirements:
        if isinstance(entry, dict):
            yield from modules(CONFIG["dependency-groups"][entry["include-group"]])
        else:
            yield re.match(r"[\w-]+", entry)[0].replace("-", "_")


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    "folder, groups",
    [
        ("jax_metal_ops", []),
        ("tests", ["core-test", "references"]),
        ("examples", ["demo", "sinkhorn"]),
    ],
)
def test_every_import_is_declared(folder, groups):
    requirements = [*CONFIG["project"]["dependencies"], *({"include-group": g} for g in groups)]
    found = set(imports(folder))
    assert "jax" in found
    assert found - sys.stdlib_module_names - OURS - OPTIONAL - set(modules(requirements)) == set()
