"""What attention and its gradient share: their operands, parameters, limits and cost.

docs/ffi.md defines the operands and the parameters.
"""

import dataclasses
from typing import Any, Generic, NamedTuple, TypeVar

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src import compat, dispatch, dtypes
from jax_metal_ops._src.formulas import Unsupported
from jax_metal_ops._src.primitives import Arrays, Op, Params, Types
from jax_metal_ops._src.typing import Array, Aval, Axes, Shape

from . import crossovers
from .variants import Functions, compiled
from .window import LONGEST

KERNEL_DTYPES = {*map(np.dtype, (np.float32, jnp.bfloat16, np.float16))}
T = TypeVar("T", bound=Array | Aval)


class Operands(NamedTuple, Generic[T]):
    query: T
    key: T
    value: T
    scale: T
    bias: T | None = None
    mask: T | None = None
    query_lengths: T | None = None
    key_lengths: T | None = None
    offsets: T | None = None
    sinks: T | None = None
    dropout: T | None = None
    dropout_starts: T | None = None
    query_floats: T | None = None
    query_ints: T | None = None
    key_floats: T | None = None
    key_ints: T | None = None
    float_tables: T | None = None
    int_tables: T | None = None

    def scores_shape(self) -> Shape:
        *batch, queries, heads, _ = self.query.shape
        return (*batch, heads, queries, self.key.shape[-3])


class GradientOperands(NamedTuple, Generic[T]):
    forward: Operands[T]
    output: T
    statistics: T
    cotangent: T
    residual_cotangent: T | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionParams(Params):
    # A query sees the keys from `left` positions before it to `right` positions after it.
    left: int
    right: int
    exact: bool  # Products of f32 must not be rounded to TF32.
    # This is the scale's value if that is a constant, the call names no implementation, and it
    # wants no residual. Only then may another library take the call.
    known_scale: float | None
    is_differentiated: bool = False  # The gradient's kernel will read the statistics.
    functions: Functions = Functions()  # noqa: RUF009
    dropout_bits: int = 0  # Each of dropout's draws has this many bits.

    @property
    def query_sums(self) -> int:
        """Counts the sums that the op gives for each query."""
        return 0

    def attributes(self) -> dict[str, object]:
        functions = compiled(self.functions, self.query_sums)
        assert not isinstance(functions, Unsupported)
        window = {"left": np.int64(self.left), "right": np.int64(self.right)}
        dropout = {"dropout_bits": np.int64(self.dropout_bits)} if self.dropout_bits else {}
        return {**window, "exact": self.exact, **functions, **dropout}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientParams(AttentionParams):
    # If this is not None, the results include the bias's gradient, summed along these axes of the
    # scores. They count from the end, so that they still hold under vmap.
    bias_summed_along: Axes | None = None
    sums_floats: bool = False  # The query sums end with the gradient of each query's floats.

    @classmethod
    def of(cls, params: AttentionParams, **own: Any) -> "GradientParams":
        return cls(**vars(params), **own)

    @property
    def query_sums(self) -> int:
        return 2 + self.sums_floats * self.functions.width("query_floats")

    def attributes(self) -> dict[str, object]:
        has_bias_gradient = np.bool_(self.bias_summed_along is not None)
        return super().attributes() | {"has_bias_gradient": has_bias_gradient}


P = TypeVar("P", bound=AttentionParams)


def output_type(x: Operands[Aval]) -> Aval:
    shape, spec = (*x.query.shape[:-1], x.value.shape[-1]), compat.explicit_spec(x.query)
    last = spec[-1] if shape == x.query.shape else None
    return compat.retyped(x.query, (*spec[:-1], last), shape=shape, weak_type=False)


def per_query(query: Aval, count: int = 2) -> Aval:
    """Gives the type of an array with `count` numbers for each query, such as the statistics."""
    (*batch, t, n, _), spec = query.shape, compat.explicit_spec(query)
    shape, spec = (*batch, n, t, count), (*spec[:-3], spec[-2], spec[-3], None)
    wide = dtypes.arithmetic(query.dtype)
    return compat.retyped(query, spec, shape=shape, dtype=wide, weak_type=False)


class AttentionOp(Op[Arrays, Types, P]):
    """Attention and its gradient have the same limits and the same cost, and are split alike."""

    split_axes = ("heads",)

    def unsupported(self, x: Types, params: P, on_gpu: bool) -> str | None:
        """Names a limit of the kernels that a call exceeds. A symbolic size passes here, and the
        kernel checks it when the program runs."""
        query, key, value, *_ = jax.tree.leaves(x)
        *_, queries, heads, size = query.shape
        if query.dtype not in KERNEL_DTYPES:
            return f"attention in {query.dtype}"
        if any(isinstance(n, int) and n > native.max_head_size for n in (size, value.shape[-1])):
            return f"heads of over {native.max_head_size} elements"
        if any(isinstance(n, int) and n > LONGEST for n in (queries * heads, key.shape[-3])):
            return "over 2^29 keys, or queries times heads"
        functions = compiled(params.functions, params.query_sums)
        return str(functions) if isinstance(functions, Unsupported) else None

    def work(self, x: Types, params: P) -> dispatch.Work:
        query, key, *_ = jax.tree.leaves(x)
        queries, keys, unit = query.shape[-3], key.shape[-3], "multiply-adds"
        size, each = query.size * keys, queries * keys * query.shape[-1]
        is_few = keys <= crossovers.FEW_KEYS and bool(params.functions)
        table = crossovers.FUNCTION_OF_FEW_KEYS if is_few else self.crossovers
        return dispatch.Work(table, query.dtype, size, each, queries, unit=unit, metal_unit=unit)
