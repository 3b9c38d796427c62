"""Lets code in plain JAX depend on facts that are known only once the program is lowered.

Such facts are the platform, the number of devices, and what made an operand. Each becomes a boolean
that lowers to a constant. Select between two forms by it, and XLA drops the one that is not taken.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_metal_ops._src import compat, primitives
from jax_metal_ops._src.typing import Aval, Context, Value

Question = Callable[[Context, Value], bool]


def when_lowered(question: Question, x: Array) -> Array:
    """Gives a scalar that holds the answer to `question` about `x`. Outside jit it is False."""
    return _question_p.bind(lax.stop_gradient(x), question=question)


def is_on_cuda(ctx: Context, _: Value) -> bool:
    return compat.platforms_of(ctx) == ("cuda",)


_question_p: Primitive = primitives.define_primitive(
    "when_lowered",
    lambda *_, **__: jnp.bool_(False),
    lambda *_, **__: Aval((), np.dtype(np.bool_)),
    lambda xs, _, **params: (_question_p.bind(*xs, **params), None),
    lower=lambda ctx, x, *, question: [mlir.ir_constant(np.bool_(question(ctx, x)))],
)
