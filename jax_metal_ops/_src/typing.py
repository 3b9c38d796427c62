"""The type aliases that the whole package uses."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from jax import Array as Array
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import ad, mlir
from jax.typing import ArrayLike as ArrayLike
from jax.typing import DTypeLike as DTypeLike

Implementation = Literal["metal", "cuda", "cpu", "xla"]
Choice = str | None  # The implementation that a call names, or None to leave the choice to us.

Aval = ShapedArray  # JAX's type of an array: its shape, dtype and sharding.
Size = Any  # It is an int, or a symbolic size in a program that is being exported.
Shape = tuple[Size, ...]
Axis = int | Sequence[int] | None  # The argument `axis`, as a user gives it.
Axes = tuple[int, ...]

# These appear in the rules of primitives.
Dims = Sequence[int | None]  # For each operand, the axis that vmap maps, if any.
Tangent = Array | ad.Zero
Tangents = Sequence[Tangent]
Dots = Mapping[str, Array]  # Tangents or cotangents, by the names of their operands.
Linear = Mapping[str, Aval]  # The types of the operands that a transpose is taken in, by name.
Jvp = tuple[Sequence[Array], Sequence[Array]]  # An op's results, and their tangents.
Context = mlir.LoweringRuleContext
Value = ir.Value
Values = Sequence[ir.Value]

# A named tuple of operands is generic in this, so that it can hold arrays or their types.
T = TypeVar("T")
