"""Records each decision while a program is lowered, so that `explain` can print it."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.extend import source_info_util
from jax.extend.mlir.dialects import stablehlo

from jax_metal_ops._src.backends import CustomCall
from jax_metal_ops._src.typing import Aval

# JAX lowers a function once, however often the program calls it. So each record leaves a custom
# call in the program, whose target is this prefix and the record's index, and `explain` counts
# those.
MARK = "recorded_decision_"


class Record(NamedTuple):
    op: str
    main: Aval  # The type of the call's main array.
    implementation: str
    reason: str
    axes: tuple[int, ...] | None = None
    is_derivative: bool = False
    custom_call: Callable[[], CustomCall] | None = None  # It is given if our own kernel runs.
    traceback: Any = None


_records = contextvars.ContextVar[list[Record] | None]("records", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Record]]:
    """Collects the decisions. A program that is lowered meanwhile can be read, but not compiled."""
    records: list[Record] = []
    token = _records.set(records)
    try:
        yield records
    finally:
        _records.reset(token)


def record(decision: Record) -> None:
    """Takes a decision from a lowering rule, and adds its traceback. It does nothing outside
    `recording`."""
    if (records := _records.get()) is not None:
        stablehlo.CustomCallOp([], [], f"{MARK}{len(records)}")
        records.append(decision._replace(traceback=source_info_util.current().traceback))
