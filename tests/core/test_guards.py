"""Every op under each of JAX's debug and guard settings, against what JAX itself does."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_metal_ops as jmo
from tests.backends import Backend
from tests.twins import TWINS, paired_with, scalar_of

pytestmark = pytest.mark.usefixtures("on_the_cpu")
CPU = Backend("cpu")
DRAWS = [twin for twin in TWINS.values() if "key" in twin.makers]
OPTIONAL = {"where", "scale", "initial", "ddof", "label_smoothing", "temperature", "top_p"}
OPTIONAL |= {"mean", "stddev", "start", "step", "stop"}

SETTINGS = {
    "debug_nans": [(jax.debug_nans, True)],
    "debug_infs": [(jax.debug_infs, True)],
    "debug_nans without jit": [(jax.debug_nans, True), (jax.disable_jit, True)],
    "debug_infs without jit": [(jax.debug_infs, True), (jax.disable_jit, True)],
    "transfer_guard": [(jax.transfer_guard, "disallow")],
    "explicit transfer_guard": [(jax.transfer_guard, "disallow_explicit")],
}
# JAX's own functions pass all these, which need no compiling.
WHILE_TRACING = [
    (jax.enable_checks, True),
    (jax.check_tracer_leaks, True),
    (jax.numpy_dtype_promotion, "strict"),
    (jax.numpy_rank_promotion, "raise"),
]
FOR_KEYS = [(jax.debug_key_reuse, True), (jax.legacy_prng_key, "error")]


def on_device(operands):
    """With a typed key."""
    operands = jax.device_put(operands)
    if "key" in operands:
        operands["key"] = jax.random.wrap_key_data(operands["key"])
    return operands


def error_of(function, operands, order, setting, run=lambda call: call()):
    """What a call raises under the setting, if anything, or its derivative of that order."""
    operands, one = on_device(operands), jnp.float32(1)
    scalar, floats = scalar_of(function, operands)
    if order and not floats:
        return None

    def gradient(floats):
        return jax.vjp(scalar, floats)[1](one)

    calls = [
        lambda: function(**operands),
        lambda: gradient(floats),
        lambda: jax.jvp(gradient, (floats,), (floats,)),
    ]
    with contextlib.ExitStack() as stack:
        for context, value in setting:
            stack.enter_context(context(value))
        try:
            jax.block_until_ready(run(calls[order]))
        except Exception as error:
            error.add_note(f"with {[*operands]}, in the derivative of order {order}")
            return error
    return None


def variants(twin, seed=0):
    """The operands, with and without the optional ones, and an order of derivative."""
    every = twin.operands(seed)
    required = {name: x for name, x in every.items() if name not in OPTIONAL}
    return itertools.product([every, required][: 1 + (len(required) < len(every))], range(3))


@pytest.mark.parametrize("twin, setting", paired_with(SETTINGS), ids=str)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**16))
def test_an_eager_call_raises_nothing_that_jaxs_does_not(twin, setting, seed):
    for variant in variants(twin, seed):
        error = error_of(twin.ours, *variant, SETTINGS[setting])
        if error and not error_of(twin.theirs, *variant, SETTINGS[setting]):
            raise error


@pytest.mark.parametrize("twin", TWINS.values(), ids=str)
def test_tracing_passes_jaxs_checks(twin):
    for variant in variants(twin):
        if error := error_of(twin.ours, *variant, WHILE_TRACING + FOR_KEYS, jax.eval_shape):
            raise error


@pytest.mark.parametrize("twin", DRAWS, ids=str)
def test_a_draw_and_its_derivatives_use_a_key_once(twin):
    for variant in variants(twin):
        if error := error_of(twin.ours, *variant, FOR_KEYS):
            raise error


@pytest.mark.parametrize("setting", ["debug_nans", "debug_nans without jit"])
@pytest.mark.parametrize("twin", TWINS.values(), ids=str)
def test_a_nan_in_a_result_is_found(twin, setting):
    operands = twin.operands()
    if not (floats := scalar_of(twin.ours, operands)[1]) or "stop" in operands:
        pytest.skip("gives no NaN for a concrete one")
    name = next(iter(floats))
    error = error_of(twin.ours, operands | {name: floats[name] * np.nan}, 0, SETTINGS[setting])
    assert isinstance(error, FloatingPointError)


@pytest.mark.parametrize("twin", [twin for twin in TWINS.values() if twin.makers], ids=str)
def test_a_numpy_array_is_a_transfer(twin):
    operands = twin.operands()
    name = max(operands, key=lambda name: operands[name].size)
    if not operands[name].ndim or name == "key":
        pytest.skip("takes no array of data")
    operands = on_device(operands) | {name: operands[name]}
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed host-to"):
        twin.ours(**operands)


def test_plain_numbers_are_no_transfer():
    key, x, labels = jax.random.key(0), jnp.zeros((2, 4)), jnp.zeros(2, int)
    with jax.transfer_guard("disallow"), CPU.expecting_kernels():
        results = [
            jmo.sample(key, x, temperature=0.7, top_p=0.9),
            jmo.random.normal(key, (2,), mean=1, stddev=2),
            jmo.softmax(x, scale=0.5),
            jmo.cross_entropy(x, labels, label_smoothing=0.1),
            jmo.sequence(3, 1, 0.5, stop=9),
            jmo.sparsify(x, start=3),
        ]
        jax.block_until_ready(results)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("twin", DRAWS, ids=str)
def test_a_key_is_used_up(twin, wrap):
    for first, second in (
        (twin.ours, twin.ours),
        (twin.ours, twin.theirs),
        (twin.theirs, twin.ours),
    ):
        twice = wrap(lambda operands, f=first, g=second: (f(**operands), g(**operands)))
        with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
            twice(on_device(twin.operands()))


@pytest.mark.parametrize("twin", DRAWS, ids=str)
def test_raw_keys_follow_the_setting(twin):
    call = functools.partial(twin.ours, **twin.operands())
    with jax.legacy_prng_key("error"), pytest.raises(ValueError, match="Legacy uint32 key"):
        call()
    with jax.legacy_prng_key("warn"), pytest.warns(UserWarning, match="Legacy uint32 key"):
        call()
