"""The type aliases that the whole package uses."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from jax.core import ShapedArray
from jax.typing import ArrayLike as ArrayLike
from jax.typing import DTypeLike as DTypeLike

Implementation = Literal["metal", "cuda", "cpu", "xla"]
Choice = str | None  # The implementation that a call names, or None to leave the choice to us.

Aval = ShapedArray  # JAX's type of an array: its shape, dtype and sharding.
Size = Any  # It is an int, or a symbolic size in a program that is being exported.
Shape = tuple[Size, ...]
Axis = int | Sequence[int] | None  # The argument `axis`, as a user gives it.
Axes = tuple[int, ...]

# A named tuple of operands is generic in this, so that it can hold arrays or their types.
T = TypeVar("T")
