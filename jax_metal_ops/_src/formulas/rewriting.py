"""Evaluates a formula in JAX, with some of its primitives replaced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src import dtypes, numerics

from .graph import Formula, Node, Type, bodies

_HALVES = np.dtype(np.float16), np.dtype(jnp.bfloat16)
# The meaning of these depends on the exact dtype.
_TYPED = {"bitcast_convert_type", "nextafter", "call_hi_primitive"}


def _is_half(value: object) -> bool:
    return isinstance(value, np.dtype) and value in _HALVES


def widened(x: Any) -> Array:
    return x.astype(np.float32) if _is_half(x.dtype) else x


def in_f32(formula: Formula) -> Callable[..., list[Array]]:
    """Gives the formula with f32 in place of half precision, in its inputs and all through it."""

    def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        has_body = bodies(node) or any(hasattr(v, "eqns") for v in node.params.values())
        if node.name in _TYPED or has_body:
            types = (formula.types[i].dtype for i in node.operands)
            operands = [
                x.astype(t) if _is_half(t) else x for x, t in zip(operands, types, strict=True)
            ]
        else:
            wide = {name: np.dtype(np.float32) for name, v in node.params.items() if _is_half(v)}
            node = node._replace(params={**node.params, **wide})
        return [widened(x) for x in node.bind(*operands)]

    return lambda *arrays: formula.evaluate(arrays, apply)


def guarded(function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
    """Calls a function, with the guards of `numerics` around every sum and extremum in it.

    Those guard against faults of XLA's, which a user's formula or its transpose could meet.
    """
    formula, captured = Formula.of(function, [Type.of(x) for x in arrays])

    def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        if node.name == "custom_jvp_call":
            return bodies(node)[0].evaluate(operands, apply)
        if node.name in ("reduce_max", "reduce_min") and dtypes.is_float(operands[0].dtype):
            axes, least = tuple(node.params["axes"]), node.name == "reduce_min"
            return [jnp.squeeze(numerics.best(operands[0], None, axes, least), axes)]
        results = node.bind(*operands)
        return [numerics.fenced(x) for x in results] if node.name == "reduce_sum" else results

    return formula.evaluate([*arrays, *captured], apply)
