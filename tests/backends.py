"""Runs a function on one implementation, and proves that it ran there."""

import contextlib
import dataclasses
import sys

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

from jax_metal_ops._src import compat
from jax_metal_ops._src.backends import PLATFORMS
from jax_metal_ops._src.core import choice
from jax_metal_ops._src.tools.check import launches_since

_COMPILED = {}


def take_every_kernel(*_):
    """Stands in for `choice.decide`."""
    return choice.Verdict(True, "this is a test")


def run_jitted(function, *arguments):
    """XLA's compiler takes most of the suite's time, and tests often repeat a recent program."""
    lowered = jax.jit(function).lower(*arguments)
    key = lowered.as_text(), lowered.in_tree, lowered.out_tree, str(lowered.in_avals)
    if key not in _COMPILED:
        if len(_COMPILED) == 64:
            del _COMPILED[next(iter(_COMPILED))]
        _COMPILED[key] = lowered.compile()
    return jax.tree.map(np.asarray, _COMPILED[key](*arguments))


@dataclasses.dataclass(frozen=True)
class Backend:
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
    def is_lesser(self):
        """An instruction set that this processor has a better one than."""
        return self.instruction_set in native.instruction_sets()[1:]

    def named(self, strategy):
        """A strategy that every implementation with kernels has."""
        return None if self.name == "xla" else strategy

    def holding(self, dtype):
        """A context with x64 on if the dtype needs it. Skips the test if there is no kernel."""
        if self.is_gpu and dtype == "float64":
            pytest.skip("GPUs have no f64 kernels")
        return compat.enable_x64(dtype.endswith("64"))

    @contextlib.contextmanager
    def selected(self):
        if self.instruction_set:
            native.use_instruction_set(self.instruction_set)
        try:
            with jax.default_device(jax.devices(PLATFORMS.get(self.name, "cpu"))[0]):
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
        """`function(*arrays, **options)` under jit. Arrays among the options are traced."""
        traced = {name: v for name, v in options.items() if isinstance(v, np.ndarray | np.generic)}

        def call(arrays, traced):
            return function(*arrays, **(options | traced), implementation=self.name)

        with self.expecting_kernels(strategy):
            return run_jitted(call, arrays, traced)
