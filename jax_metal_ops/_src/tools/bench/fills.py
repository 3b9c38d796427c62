"""The contenders for the fills. Values and keys are arguments, so that nothing is folded away."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_metal_ops as jmo
from jax_metal_ops._src.tools.bench.calls import Call
from jax_metal_ops._src.tools.bench.cases import Case

_VALUE = 3


def operand(case: Case) -> Array:
    return jnp.asarray(_VALUE, case.dtype) if case.op == "full" else jax.random.key(0)


def _calls(numpy: Any, random: Any, case: Case, x: Array, **options: Any) -> list[Call]:
    if case.op == "full":
        function = functools.partial(numpy.full, case.shape, **options)
    else:
        draw = getattr(random, case.op)
        function = functools.partial(draw, shape=case.shape, dtype=case.dtype, **options)
    return [Call(jax.jit(function), (x,))]


def ours(case: Case, x: Array, implementation: Any) -> list[Call]:
    return _calls(jmo, jmo.random, case, x, implementation=implementation)


def _of_torch(case: Case, x: Array) -> list[Call]:
    """Its draws come from other generators, and so have other bits."""
    torch = importlib.import_module("torch")
    device = "cpu" if x.devices().pop().platform == "cpu" else "cuda"
    options = {"dtype": getattr(torch, case.dtype), "device": device}
    if case.op == "full":
        return [Call(functools.partial(torch.full, **options), (case.shape, _VALUE))]
    draw = torch.rand if case.op == "uniform" else torch.randn
    return [Call(functools.partial(draw, **options), (case.shape,))]


def _of_mlx(case: Case, _: Array) -> list[Call]:
    mx = importlib.import_module("mlx.core")
    make = (
        functools.partial(mx.full, vals=_VALUE)
        if case.op == "full"
        else getattr(mx.random, case.op)
    )
    return [Call(lambda: mx.eval(make(shape=case.shape, dtype=getattr(mx, case.dtype))), ())]


PEERS = {"jax": functools.partial(_calls, jnp, jax.random), "torch": _of_torch, "mlx": _of_mlx}
