"""Runs the programs that were exported with FFI format 1."""

import re

import _jax_metal_ops as native
import jax
import pytest

from tests.calls import assert_same, custom_calls
from tests.ffi.exported.programs import EXPORTED_FOR, KEY, PROGRAMS, X, load


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_gives_the_same_answers(backend, name):
    if backend.name not in EXPORTED_FOR:
        pytest.skip("has no FFI target")
    exported, answers = load(name, backend.name)
    assert f"jax_metal_ops_{name.partition('_of_')[0]}" in custom_calls(exported.mlir_module())
    with backend.expecting_kernels():
        actual = jax.block_until_ready(exported.call(X, KEY))
    assert_same({name: actual}, {name: answers})


def test_the_exported_programs_use_every_op():
    text = "".join(load(name, "cpu")[0].mlir_module() for name in PROGRAMS)
    # They were written by jax 0.5.0, which cannot call the 4-bit draw.
    assert set(re.findall(r'\bop = "(\w+)"', text)) == native.ops().keys() - {"randint4"}
