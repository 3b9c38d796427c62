"""Runs every op with each operand in turn as the only one that is mapped or sharded."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from tests.backends import CPU
from tests.calls import assert_same, jit
from tests.meshes import make_mesh, put
from tests.pairs import PAIRS, scalar_of

pytestmark = pytest.mark.usefixtures("kernels_by_default")


def mapped(function, name):
    """Maps `function` over the operand of that name alone."""
    return lambda **operands: jax.vmap(lambda x: function(**operands | {name: x}))(operands[name])


def in_shard_map(function, name):
    def call(**operands):
        specs = {other: P("a") if other == name else P() for other in operands}
        on_shard = lambda operands: mapped(function, name)(**operands)  # noqa: E731
        return jax.shard_map(on_shard, in_specs=(specs,), out_specs=P("a"))(operands)

    return call


def gradient_inside(function, name):
    def results(**operands):
        scalar, floats = scalar_of(function, operands)
        return function(**operands), jax.grad(scalar)(floats)

    return mapped(results, name)


def unchanged(function, name):
    return function


# The operand gains an axis if it is mapped. A mesh of that kind splits its first axis.
MODES = {
    "grad of vmap": (mapped, "Explicit"),
    "vmap of grad": (gradient_inside, "Explicit"),
    "shard_map": (in_shard_map, "Auto"),
    "explicit sharding": (unchanged, "Explicit"),
    "auto sharding": (unchanged, "Auto"),
}


@functools.cache
def program(function, transform):
    """Takes a set of operands for each name, and gives the results and the gradients."""

    def results(name, operands):
        call = transform(function, name)
        if transform is gradient_inside:
            return jax.tree.leaves(call(**operands))
        scalar, floats = scalar_of(call, operands)
        return jax.tree.leaves((call(**operands), jax.grad(scalar)(floats)))

    return jit(lambda cases: {name: results(name, operands) for name, operands in cases.items()})


def cases_of(pair, transform, seed):
    first, second = pair.operands(seed), pair.operands(seed + 1)
    if transform is unchanged:
        return {name: first for name, x in first.items() if x.ndim and name != "key"}
    return {name: first | {name: np.stack([first[name], second[name]])} for name in first}


def split(cases, mesh):
    return {name: case | {name: put(case[name], mesh, "a")} for name, case in cases.items()}


def error_of(function, transform, cases):
    try:
        jax.eval_shape(program(function, transform), cases)
    except Exception as error:
        return error
    return None


def accepted(pair, transform, cases):
    """JAX cannot follow an explicit sharding through everything. Ours may fail only if JAX does."""
    if not error_of(pair.ours, transform, cases):
        return cases
    errors = {name: error_of(pair.ours, transform, {name: cases[name]}) for name in cases}
    for name, error in errors.items():
        if error and not error_of(pair.theirs, transform, {name: cases[name]}):
            raise error
    return {name: case for name, case in cases.items() if not errors[name]}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pair", [pair for pair in PAIRS.values() if pair.operands(0)], ids=str)
def test_it_gives_what_jax_does(pair, mode):
    transform, kind = MODES[mode]
    if not cases_of(pair, transform, 0):
        transform = mapped  # The op takes only scalars and a key, which can be split once mapped.
    mesh = make_mesh(kind, kind)
    with jax.set_mesh(mesh):
        names = accepted(pair, transform, split(cases_of(pair, transform, 0), mesh)).keys()
    assert names

    @settings(max_examples=8)
    @given(st.integers(0, 2**16))
    def holds(seed):
        cases = {name: cases_of(pair, transform, seed)[name] for name in names}
        with CPU.selected():
            plain = program(pair.theirs, mapped if transform is in_shard_map else transform)
            expected = plain(cases)
        with jax.set_mesh(mesh), CPU.expecting_kernels():
            assert_same(program(pair.ours, transform)(split(cases, mesh)), expected)

    holds()
