"""Holds every back end to the table of steps, with random formulas."""

import _jax_metal_ops as native
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.compat import enable_x64
from tests.backends import on_kernels
from tests.formulas import running, test_integers
from tests.formulas.drawing import ROUNDING, Drawn

# The CPU puts the rows in its lanes if there are many, and otherwise the columns.
SHAPES = {"pairwise": (131, 5), "pairwise_few_rows": (2, 1500)}
CASES = [
    (seed, strategy, reduction)
    for seed, (strategy, reduction) in enumerate(
        [(strategy, reduction) for strategy in SHAPES for reduction in ("sum", "max")] * 3
    )
]


def reduced(drawn, reduction):
    def call(x, y, shared, implementation):
        pairs = jmo.pairwise(lambda a, b: drawn(a, b, shared), x, y, implementation=implementation)
        return getattr(jmo, reduction)(pairs, 1)

    return call, drawn.x, drawn.y, drawn.shared


@on_kernels
@pytest.mark.parametrize(("seed", "on_cpu", "reduction"), CASES)
def test_a_random_formula(backend, seed, on_cpu, reduction):
    drawn = Drawn(seed, *SHAPES[on_cpu], 80)
    got = backend.run(*reduced(drawn, reduction), strategy=None if backend.is_gpu else on_cpu)
    error = drawn.error + ROUNDING * abs(drawn.expected) * (reduction == "sum")
    reduce = getattr(np, reduction)
    assert np.all(abs(got - reduce(drawn.expected, 1)) <= reduce(error, 1))


def test_the_formulas_of_these_tests_reach_every_step():
    reached = set()
    for seed, on_cpu, reduction in CASES:
        reached.update(running.steps(*reduced(Drawn(seed, *SHAPES[on_cpu], 80), reduction)))
    for dtype in ("uint32", "int64"):
        with enable_x64(dtype == "int64"):
            casts = running.joined(test_integers.casts_to_floats())
            reached.update(running.steps(running.in_kernel(casts), np.zeros(2, dtype)))
    assert reached == {step.name for step in native.steps()}
