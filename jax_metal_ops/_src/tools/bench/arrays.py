"""The contenders for softmax and the reductions."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_metal_ops as jmo
from jax_metal_ops._src.tools.bench.calls import Call, make_input
from jax_metal_ops._src.tools.bench.cases import SCALE, Case


def operand(case: Case) -> Array:
    return make_input(case.shape, case.dtype)


def _backward(softmax: Callable[[Array], Array], x: Array) -> Call:
    """The residuals are arguments, so that only the backward pass is timed."""
    pull_back = jax.jit(lambda x: jax.vjp(softmax, x)[1])(x)
    return Call(jax.jit(lambda pull_back, g: pull_back(g)), (pull_back, x))


def ours(case: Case, x: Array, implementation: Any) -> list[Call]:
    if case.op == "backward":
        return [_backward(functools.partial(jmo.softmax, implementation=implementation), x)]
    if case.op == "causal":
        function: Any = functools.partial(jmo.softmax, scale=SCALE, is_causal=True)
    else:
        function = functools.partial(getattr(jmo, case.op), axis=case.axis)
    return [Call(jax.jit(functools.partial(function, implementation=implementation)), (x,))]


def _of_jax(case: Case, x: Array) -> list[Call]:
    if case.op == "backward":
        from_result = jax.jit(lambda y, g: y * (g - (y * g).sum(-1, keepdims=True)))
        return [_backward(jax.nn.softmax, x), Call(from_result, (jax.nn.softmax(x), x))]
    if case.op == "causal":
        triangle = functools.partial(jnp.tri, case.shape[-2], case.shape[-1], dtype=bool)
        ways = [
            lambda x: jax.nn.softmax(x * SCALE, where=triangle()),
            lambda x: jax.nn.softmax(jnp.where(triangle(), x * SCALE, -jnp.inf)),
        ]
        return [Call(jax.jit(way), (x,)) for way in ways]
    function = getattr(jax.nn if case.op in ("softmax", "logsumexp") else jnp, case.op)
    return [Call(jax.jit(functools.partial(function, axis=case.axis)), (x,))]


def _of_torch(case: Case, x: Array) -> list[Call]:
    """PyTorch's own kernels, without torch.compile."""
    torch = importlib.import_module("torch")
    t = torch.from_dlpack(x).clone()
    axis = 0 if case.axis is None else case.axis
    if case.op == "backward":
        return [Call(torch.ops.aten._softmax_backward_data, (t, t.softmax(-1), -1, t.dtype))]
    if case.op == "causal":
        bias = torch.full(case.shape[-2:], -torch.inf, dtype=t.dtype, device=t.device).triu(1)
        return [Call(lambda t: torch.add(bias, t, alpha=SCALE).softmax(-1), (t,))]
    if case.op == "var":
        return [Call(functools.partial(torch.var, correction=0), (t, axis))]
    return [Call(getattr(torch, "amax" if case.op == "max" else case.op), (t, axis))]


def _of_mlx(case: Case, x: Array) -> list[Call]:
    mx = importlib.import_module("mlx.core")
    a = mx.array(np.asarray(x, np.float32)).astype(getattr(mx, case.dtype))

    def function(a: Any, y: Any = None) -> Any:
        if case.op == "backward":
            return y * (a - (y * a).sum(-1, keepdims=True))
        if case.op == "causal":
            triangle = mx.tri(*case.shape[-2:], 0, dtype=mx.bool_)
            return mx.softmax(mx.where(triangle, a * SCALE, -np.inf), axis=-1)
        return getattr(mx, case.op)(a, axis=case.axis)

    compiled = mx.compile(function)
    arguments = (a, mx.softmax(a, axis=-1)) if case.op == "backward" else (a,)
    return [Call(lambda *arguments: mx.eval(compiled(*arguments)), arguments)]


PEERS = {"jax": _of_jax, "torch": _of_torch, "mlx": _of_mlx}
