"""Hands a call that no op can express to JAX or Flax, and tells `explain` why.

Such a call has just one candidate, so it is decided while it is traced. A marker on its result
carries the reason to the lowering, where the other decisions are recorded.
"""

from collections.abc import Callable
from typing import Any

from jax.interpreters import ad

from jax_metal_ops._src import backends, compat, dispatch
from jax_metal_ops._src.typing import Array, Choice, Context, Tangent, Value, Values

from .auxiliary import identity_primitive


def without_kernel(
    op: str, implementation: Choice, unsupported: str, to: str = "JAX"
) -> Callable[[Array], Array]:
    """Raises if the call names a kernel. Otherwise it gives a function that marks the result."""
    backends.refuse_kernels(implementation, unsupported)
    reason = f"there is no kernel for {unsupported}, so {to} takes the call"
    return lambda result: handed_over(result, op, dispatch.NAMED if implementation else reason)


def handed_over(result: Array, op: str, reason: str, implementation: str = "xla") -> Array:
    """Marks the result of a call that went straight to another library."""
    return _marked(result, op=op, reason=reason, implementation=implementation)


def _marked(x: Array, **fields: object) -> Array:
    """JAX cannot lower a rule that passes partial sums on unchanged, so those get no marker."""
    is_partial = compat.partial_axes(getattr(compat.typeof(x), "sharding", None))
    return x if is_partial else _marker_p.bind(x, **fields)


def _lower(ctx: Context, result: Value, **fields: Any) -> Values:
    dispatch.record(dispatch.Record(main=compat.operand_types(ctx)[0], **fields))
    return [result]


def _of_derivative(dot: Tangent, _: object, **fields: object) -> Tangent:
    """A gradient need not read the result, so the tangent and the cotangent get markers too."""
    return dot if isinstance(dot, ad.Zero) else _marked(dot, **fields | {"is_derivative": True})


_marker_p = identity_primitive(
    "handed_over", lambda *xs, **fields: [_of_derivative(*xs, **fields)], _lower
)
ad.defjvp(_marker_p, _of_derivative)
