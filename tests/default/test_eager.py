"""Repeating an eager call, or its gradient, compiles nothing, even with new Python numbers."""

import jax
import jax.numpy as jnp
import pytest

from tests.default import sizes
from tests.default.arguments import Arguments, inputs_for
from tests.default.programs import PROGRAMS

# The programs make their scales, temperatures, smoothing, bounds and offsets from these.
NUMBERS = (1.25, 0.75, 0.5, 2), (1.5, 0.625, 0.375, 3)

_compilations = []


def _note(event, *_, **details):
    if event == "/jax/core/compile/backend_compile_duration":
        _compilations.append(details.get("fun_name"))


# jax 0.5.0 cannot remove a single listener, so this one stays.
jax.monitoring.register_event_duration_secs_listener(_note)


def compiled_by(function, *arguments):
    _compilations.clear()
    jax.block_until_ready(function(*arguments))
    return list(_compilations)


@pytest.fixture(autouse=True, scope="module")
def separate_caches():
    """JAX remembers what an eager call lowered to, and other tests force kernels on those calls."""
    jax.clear_caches()
    yield
    jax.clear_caches()


def cases():
    """The quick tier takes each program at one size, and attention with a scale in bf16 too."""
    for program in PROGRAMS:
        first = program.large[0]
        for size in (first, sizes.SMALL):
            for dtype in sorted({"float32", *program.dtypes} - {"int32"}):
                is_quick = size == first and (
                    dtype == "float32" or program.name == "dot_product_attention-causal"
                )
                sized = size._replace(dtype=dtype)
                marks = () if is_quick else pytest.mark.exhaustive
                yield pytest.param(program, sized, id=f"{program}-{sized}", marks=marks)


def test_a_compilation_is_noticed():
    function, x = jax.jit(lambda x: x + 1), jnp.zeros(3)
    assert len(compiled_by(function, x)) == 1
    assert compiled_by(function, x) == []


@pytest.mark.parametrize("program, size", list(cases()))
def test_a_repeated_call_compiles_nothing(program, size):
    inputs = jax.device_put(inputs_for(size))

    def call(w0, w1, w2, offset):
        return program.ours(Arguments(size, (w0, w1, w2), inputs._replace(offset=offset)))

    # The gradient is in the first two numbers, so the others stay Python numbers there.
    gradient = jax.grad(lambda *numbers: jax.tree.leaves(call(*numbers))[0].sum(), (0, 1))
    for function in (call, gradient) if program.is_differentiable else (call,):
        function(*NUMBERS[0])
        assert compiled_by(function, *NUMBERS[0]) == [], "with the same numbers"
        assert compiled_by(function, *NUMBERS[1]) == [], "with new numbers"
