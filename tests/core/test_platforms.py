"""Importing the package, and lowering for platforms that have no kernels."""

import re

import jax
import pytest

from tests import fresh_process
from tests.calls import X, custom_calls, everything


def output_of(code):
    result = fresh_process.script(code)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize("platform", ["METAL", "tpu", "rocm"])
@pytest.mark.usefixtures("kernels_by_default")
def test_other_platforms_get_plain_stablehlo(platform):
    def lower(function):
        traced = jax.jit(function).trace(X, jax.random.key(0))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    text = lower(everything)
    # Older versions of JAX mark the sharding of any key with a custom call.
    assert custom_calls(text) <= custom_calls(lower(lambda x, key: jax.random.split(key)))
    assert "stablehlo.exponential" in text
    assert not re.search(r"[<x]f64>", text)


def test_importing_starts_no_backend_and_needs_no_flax():
    # JAX refuses to set the number of devices once a backend has started.
    output = output_of("""
import sys
sys.modules["flax"] = None
import jax, jax_metal_ops
jax.config.update("jax_num_cpu_devices", 3)
x = jax.numpy.ones((2, 1, 4))
print("devices:", len(jax.devices("cpu")), jax_metal_ops.flax_attention(x, x, x).shape)
""")
    assert "devices: 3 (2, 1, 4)" in output


def test_an_extension_that_cannot_be_imported(tmp_path):
    (tmp_path / "_jax_metal_ops.so").write_bytes(b"built for another machine")
    output = output_of(f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
try:
    import jax_metal_ops
except ImportError as error:
    print(error)
import jax.numpy as jnp
print("sum:", jnp.arange(4).sum())
""")
    assert re.search(r"cannot load its compiled extension: .*_jax_metal_ops.so.* Reinstall", output)
    assert "sum: 6" in output


def test_an_extension_that_jaxlib_would_refuse():
    output = output_of("""
import _jax_metal_ops, jax.numpy as jnp
_jax_metal_ops.ffi_api_version = (0, 999)
import jax_metal_ops as jmo
print("sums:", jnp.arange(4).sum(), jmo.sum(jnp.arange(4)), jmo.implementations())
try:
    jmo.sum(jnp.arange(4), implementation="cpu")
except RuntimeError as error:
    print(error)
""")
    assert "sums: 6 6 ('xla',)" in output
    assert "RuntimeWarning: jax_metal_ops will run no kernels" in output
    assert re.search(r"'cpu' is not available: .* FFI \(0, 999\).*reinstall", output)
