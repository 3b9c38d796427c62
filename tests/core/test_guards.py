"""Every op under each of JAX's debug and guard settings, compared with JAX's own function."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests.backends import CPU
from tests.pairs import PAIRS, scalar_of

pytestmark = pytest.mark.usefixtures("on_the_cpu", "kernels_by_default")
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
# These settings act while tracing, so they need no compiling. JAX's own functions pass them all.
WHILE_TRACING = [
    (jax.enable_checks, True),
    (jax.check_tracer_leaks, True),
    (jax.numpy_dtype_promotion, "strict"),
    (jax.numpy_rank_promotion, "raise"),
]
FOR_KEYS = [(jax.debug_key_reuse, True), (jax.legacy_prng_key, "error")]


def for_each_op(where=lambda op: True):
    return pytest.mark.parametrize("op", list(filter(where, PAIRS.values())), ids=str)


for_each_draw = for_each_op(lambda op: "key" in op.makers)


def on_device(operands):
    """Puts the operands on the device, and turns a raw key into a typed one."""
    operands = jax.device_put(operands)
    if "key" in operands:
        operands["key"] = jax.random.wrap_key_data(operands["key"])
    return operands


def call_under(setting, function, operands, order=0, run=lambda call: call()):
    """Calls the function under the setting, or its derivative of that order if it has one."""
    operands, one = on_device(operands), jnp.float32(1)
    scalar, floats = scalar_of(function, operands)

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
        if floats or not order:
            jax.block_until_ready(run(calls[order]))


def variants(op, left_out):
    """Pairs the operands, except those that are left out, with each order of derivative."""
    operands = {name: x for name, x in op.operands().items() if name not in left_out}
    return [(operands, order) for order in range(3)]


with_and_without_options = pytest.mark.parametrize(
    "left_out", [(), OPTIONAL], ids=["all", "required"]
)


@for_each_op()
@pytest.mark.parametrize("setting", SETTINGS)
@with_and_without_options
def test_an_eager_call_trips_a_guard_only_if_jaxs_does(op, setting, left_out):
    complaint = "Disallowed .* transfer" if "transfer" in setting else r"invalid value \(\w+\)"
    for variant in variants(op, left_out):
        try:
            call_under(SETTINGS[setting], op.ours, *variant)
        except Exception as error:
            # Only the guard's own error is excused, and only if JAX's function gets it too.
            assert re.search(complaint, str(error))
            with pytest.raises(type(error), match=complaint):
                call_under(SETTINGS[setting], op.theirs, *variant)


@for_each_op()
@with_and_without_options
def test_tracing_passes_jaxs_checks(op, left_out):
    for variant in variants(op, left_out):
        call_under(WHILE_TRACING + FOR_KEYS, op.ours, *variant, jax.eval_shape)


@for_each_draw
@with_and_without_options
def test_a_draw_and_its_derivatives_use_a_key_once(op, left_out):
    for variant in variants(op, left_out):
        call_under(FOR_KEYS, op.ours, *variant)


@for_each_op()
@pytest.mark.parametrize("setting", ["debug_nans", "debug_nans without jit"])
def test_a_nan_in_a_result_is_found(op, setting):
    operands = op.operands()
    if not (floats := scalar_of(op.ours, operands)[1]) or "stop" in operands:
        pytest.skip("a NaN among this op's operands does not reach its result")
    name = next(iter(floats))
    with pytest.raises(FloatingPointError):
        call_under(SETTINGS[setting], op.ours, operands | {name: floats[name] * np.nan})


@for_each_op(lambda op: any(x.ndim and name != "key" for name, x in op.operands().items()))
def test_a_numpy_array_is_a_transfer(op):
    operands = op.operands()
    name = max(operands, key=lambda name: (name != "key", operands[name].size))
    operands = on_device(operands) | {name: operands[name]}
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed host-to"):
        op.ours(**operands)


def test_numpy_labels_and_lengths_are_transfers_too():
    x, ones = jnp.zeros((1, 2, 1, 4)), np.ones(1, np.int32)
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed"):
        jmo.cross_entropy(x, ones)
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed"):
        jmo.dot_product_attention(x, x, x, key_value_seq_lengths=ones)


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
@for_each_draw
def test_a_key_is_used_up(op, wrap):
    for first, second in (op.ours, op.ours), (op.ours, op.theirs), (op.theirs, op.ours):
        twice = wrap(lambda operands, f=first, g=second: (f(**operands), g(**operands)))
        with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
            twice(on_device(op.operands()))


@for_each_draw
def test_raw_keys_follow_the_setting(op):
    call = functools.partial(op.ours, **op.operands())
    with jax.legacy_prng_key("error"), pytest.raises(ValueError, match="Legacy uint32 key"):
        call()
    with jax.legacy_prng_key("warn"), pytest.warns(UserWarning, match="Legacy uint32 key"):
        call()
