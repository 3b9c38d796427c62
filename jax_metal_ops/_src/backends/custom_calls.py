"""The form in which the extension takes a custom call that it should plan, but not run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

ArrayType = tuple[str, Sequence[int]]  # The name of a dtype, and a shape.


class CustomCall(NamedTuple):
    target: str
    operands: Sequence[ArrayType]
    results: Sequence[ArrayType]  # These leave out the workspace.
    attributes: Mapping[str, object]
