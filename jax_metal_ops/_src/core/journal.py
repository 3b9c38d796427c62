"""A record of what each call lowers to, and why, for `explain`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax import Array
from jax.extend import source_info_util
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad

from jax_metal_ops._src import compat
from jax_metal_ops._src.core.derivatives import identity_primitive, is_zero

# JAX lowers a function once however often it is called. So each entry leaves a custom call in the
# program, whose target is this and the entry's index, and `explain` counts those.
MARK = "journal_entry_"


class Entry(NamedTuple):
    op: str
    main: Any  # the type of its main array
    implementation: str
    reason: str
    axes: tuple[int, ...] | None
    is_derivative: bool
    traceback: Any


_entries: contextvars.ContextVar[list[Entry] | None] = contextvars.ContextVar(
    "entries", default=None
)


@contextlib.contextmanager
def kept() -> Iterator[list[Entry]]:
    """A program that is lowered meanwhile can be read, but not compiled."""
    entries: list[Entry] = []
    token = _entries.set(entries)
    try:
        yield entries
    finally:
        _entries.reset(token)


def note(
    op: str,
    main: Any,
    implementation: str,
    reason: str,
    axes: tuple[int, ...] | None = None,
    is_derivative: bool = False,
) -> None:
    """For a lowering rule."""
    if (entries := _entries.get()) is not None:
        stablehlo.CustomCallOp([], [], f"{MARK}{len(entries)}")
        traceback = source_info_util.current().traceback
        entries.append(Entry(op, main, implementation, reason, axes, is_derivative, traceback))


def noted(result: Array, op: str, reason: str, implementation: str = "xla") -> Array:
    """Marks the result of a call that was handed straight to JAX or Flax."""
    return _marked(result, op=op, reason=reason, implementation=implementation)


def _marked(x: Array, **fields: Any) -> Array:
    """JAX cannot lower a rule that passes partial sums on unchanged, so those go unmarked."""
    is_partial = compat.partial_axes(getattr(compat.typeof(x), "sharding", None))
    return x if is_partial else _noted_p.bind(x, **fields)


def _lower(ctx: Any, result: Any, **fields: Any) -> list[Any]:
    note(main=ctx.avals_in[0], **fields)
    return [result]


def _of_derivative(dot: Any, _: Any, **fields: Any) -> Any:
    """A gradient need not read the result, so its tangent and its cotangent are marked too."""
    return dot if is_zero(dot) else _marked(dot, **fields | {"is_derivative": True})


_noted_p = identity_primitive(
    "jax_metal_ops_noted", lambda *xs, **fields: [_of_derivative(*xs, **fields)]
)
ad.defjvp(_noted_p, _of_derivative)
compat.register_uncached_lowering(_noted_p, _lower)
