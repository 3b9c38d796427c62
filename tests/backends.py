"""Runs a function on one implementation, and proves that it ran there."""

import contextlib
import dataclasses
import sys
from unittest import mock

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.compat import enable_x64
from jax_metal_ops._src.core import choice
from jax_metal_ops._src.tools.check import launches_since

# JAX remembers what a function lowered to. Its caches include this value in their keys.
_CACHE_KEY = jax.make_user_context(False) if hasattr(jax, "make_user_context") else None


def _ignoring_crossovers():
    """Replaces the step of the default that weighs a call's size against the crossovers."""
    return mock.patch.object(choice, "decide", lambda *_: choice.Verdict(True, "this is a test"))


@contextlib.contextmanager
def kernels_at_any_size():
    """Within this context, the default takes a kernel wherever one supports the call."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_ignoring_crossovers())
        if _CACHE_KEY is None:
            jax.clear_caches()
            stack.callback(jax.clear_caches)
        else:
            stack.enter_context(_CACHE_KEY(True))
        yield


def run_jitted(function, *arguments):
    """Calls a function under `jit`, and gives its results as NumPy arrays."""
    # The new function is traced afresh, whatever a test has patched since the last call.
    return jax.tree.map(np.asarray, jax.jit(lambda *given: function(*given))(*arguments))


def reloaded(function, *arguments, implementation=None):
    """Exports a function for the CPU, serializes it, and gives the function that is read back."""
    checks = jmo.export_checks() if implementation else ()
    jitted = jax.jit(lambda *given: function(*given, implementation=implementation))
    exported = jax.export.export(jitted, platforms=["cpu"], disabled_checks=checks)(*arguments)
    return jax.export.deserialize(exported.serialize()).call


@dataclasses.dataclass(frozen=True)
class Backend:
    """An implementation, and for the CPU kernels an instruction set."""

    name: str
    instruction_set: str | None = None

    def __str__(self):
        return f"{self.name}-{self.instruction_set}" if self.instruction_set else self.name

    @property
    def is_gpu(self):
        return self.name in ("metal", "cuda")

    @property
    def is_emulated(self):
        return self.name == "metal" and sys.platform != "darwin"

    @property
    def is_older_instruction_set(self):
        return self.instruction_set in native.instruction_sets()[1:]

    @property
    def is_secondary(self):
        """Whether the quick tier gives this backend fewer cases.

        An older instruction set shares its source with the best one. The XLA form has no strategies
        and is slow to compile. The emulator compiles a kernel for nearly every case.
        """
        return self.is_older_instruction_set or self.name == "xla" or self.is_emulated

    def named(self, strategy):
        """The strategy to expect, given one that all the kernels have. The XLA form has none."""
        return None if self.name == "xla" else strategy

    def holding(self, dtype):
        """A context with x64 on if the dtype needs it. Skips the test if there is no kernel."""
        if self.is_gpu and dtype == "float64":
            pytest.skip("GPUs have no f64 kernels")
        return enable_x64(dtype.endswith("64"))

    @contextlib.contextmanager
    def selected(self):
        """Makes this backend's device the default one, and uses its instruction set."""
        if self.instruction_set:
            native.use_instruction_set(self.instruction_set)
        try:
            with jax.default_device(jax.devices("cuda" if self.name == "cuda" else "cpu")[0]):
                yield
        finally:
            native.use_instruction_set(native.instruction_sets()[0])

    @contextlib.contextmanager
    def expecting_kernels(self, strategy=None):
        """Fails unless this implementation's kernels run, and no other's. "xla" must run none."""
        before = native.counts()
        yield
        ran = launches_since(before)
        assert ran.keys() == {self.name} - {"xla"}
        if strategy:
            assert strategy in ran[self.name]

    def run(self, function, *arrays, strategy=None, **options):
        """Calls `function(*arrays, **options)` under `jit`. Arrays among the options are traced."""
        traced = {name: v for name, v in options.items() if isinstance(v, np.ndarray | np.generic)}

        def call(arrays, traced):
            return function(*arrays, **(options | traced), implementation=self.name)

        with self.expecting_kernels(strategy):
            return run_jitted(call, arrays, traced)


CPU, XLA = Backend("cpu"), Backend("xla")


def only_on(*names):
    return pytest.mark.backends(where=lambda backend: backend.name in names)


on_gpus, on_kernels = only_on("metal", "cuda"), only_on("metal", "cuda", "cpu")
on_primary_backends = pytest.mark.backends(where=lambda backend: not backend.is_secondary)
# The emulator and the XLA form are too slow for large arrays.
on_fast_kernels = pytest.mark.backends(where=lambda each: not (each.is_emulated or each == XLA))


def jax_sees_cuda():
    try:
        return bool(jax.devices("cuda"))
    except RuntimeError:
        return False


def on_this_machine():
    """The backends to test. CUDA is one of them whenever JAX sees an NVIDIA GPU, so that its cases
    fail, and do not vanish, if its kernels cannot be compiled."""
    gpus = ["metal"] * ("metal" in jmo.implementations()) + ["cuda"] * jax_sees_cuda()
    return [*map(Backend, gpus), *(Backend("cpu", each) for each in native.instruction_sets()), XLA]
