"""Choices between plain forms that must wait for the lowering, which knows the platform.

Each is a boolean that lowers to a constant. Select by it, and XLA drops the form not taken.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_metal_ops._src import compat

# (platform, ctx, operand). The platform is "cpu", "cuda", or None for any other or for several.
Question = Callable[[str | None, mlir.LoweringRuleContext, Any], bool]

LONGEST_FUSED_ROW = 16384


def ask(question: Question, x: Array) -> Array:
    return _ask_p.bind(lax.stop_gradient(x), question=question)


def on_cuda(platform: str | None, *_: Any) -> bool:
    return platform == "cuda"


def may_take_one_pass(shape: Sequence[Any], axes: Sequence[int]) -> bool:
    """Whether XLA fuses the reductions of such lines, and their uses, into one pass on a GPU."""
    is_rows = tuple(axes) == (len(shape) - 1,)
    return is_rows and isinstance(shape[-1], int) and shape[-1] <= LONGEST_FUSED_ROW


def _lower(platform: str | None, ctx: Any, operand: Any, *, question: Question) -> Any:
    return [mlir.ir_constant(np.bool_(question(platform, ctx, operand)))]


_ask_p = Primitive("jax_metal_ops_ask")
# A special form is of use only within a whole program.
_ask_p.def_impl(lambda *_, **__: jnp.bool_(False))
_ask_p.def_abstract_eval(lambda *_, **__: ShapedArray((), np.dtype(np.bool_)))
batching.primitive_batchers[_ask_p] = lambda xs, _, **params: (_ask_p.bind(*xs, **params), None)
compat.register_for_shard_map(_ask_p)
compat.register_by_platform(_ask_p, _lower)
