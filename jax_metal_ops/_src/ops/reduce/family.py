"""What all the reductions share. docs/ffi.md says what each of them computes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jax_metal_ops._src import arguments, compat, numerics, primitives, sharding
from jax_metal_ops._src.dtypes import arithmetic, is_inexact
from jax_metal_ops._src.primitives import LineParams, Op, bind
from jax_metal_ops._src.typing import Aval, Axes, Axis, Choice, Dots, Jvp, Linear, T, Tangents


class Operands(NamedTuple, Generic[T]):
    input: T
    mask: T | None


Arrays = Operands[Array]
Types = Operands[Aval]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReduceParams(LineParams):
    dtypes: tuple[np.dtype, ...]  # There is one for each result.
    correction: float  # Only `var` uses it.

    def attributes(self) -> dict[str, object]:
        return super().attributes() | {"correction": np.float64(self.correction)}


class Lines(NamedTuple):
    """An array that is to be reduced, with its mask and axes.

    A line is the set of elements that give one result. An entry is live unless the mask hides it.
    """

    x: Array
    mask: Array | None
    axes: Axes
    implementation: Choice
    keepdims: bool = False
    correction: float = 0.0
    dtypes: tuple[np.dtype, ...] = ()  # Inside an op's rules, these are the dtypes of its results.

    @classmethod
    def from_call(cls, x: Arrays, params: ReduceParams) -> "Lines":
        return cls(*x, params.axes, params.implementation, False, params.correction, params.dtypes)

    def of(self, x: Array) -> "Lines":
        """Gives the same lines of another array."""
        return self._replace(x=x)

    def kept(self) -> "Lines":
        """Gives lines whose results keep the reduced axes, with size 1."""
        return self._replace(keepdims=True)

    def results(self, op: "Reduction", *dtypes: DTypeLike) -> list[Array]:
        """Runs an op, which gives one result for each of `dtypes`."""
        params = ReduceParams(
            implementation=self.implementation,
            axes=self.axes,
            dtypes=tuple(np.dtype(dtype) for dtype in dtypes),
            correction=float(self.correction),
        )
        results = bind(op, Operands(self.x, self.mask), params)
        return [jnp.expand_dims(r, self.axes) if self.keepdims else r for r in results]

    def reduce(self, op: "Reduction", dtype: DTypeLike) -> Array:
        return self.results(op, dtype)[0]

    def wide(self, op: "Reduction") -> Array:
        """Runs an op inside a rule, without rounding its result to half precision."""
        return self.reduce(op, arithmetic(self.dtypes[0]))

    def live_count(self, dtype: np.dtype) -> Array:
        """Counts the live entries of each line. The count broadcasts against a result."""
        mask, shape = self.mask, self.x.shape
        repeats = math.prod(shape[i] for i in self.axes if mask is None or mask.shape[i] == 1)
        # NumPy's cast wraps a count that an integer dtype cannot hold, as JAX's mean does.
        number = np.int64(repeats).astype(dtype) if isinstance(repeats, int) else repeats
        if mask is None:
            return jnp.asarray(number, dtype)
        count = jnp.sum(mask, self.axes, dtype, keepdims=True) * jnp.asarray(number, dtype)
        return count if self.keepdims else lax.squeeze(count, self.axes)

    def dtype_from(self, function: Callable[..., Array], **options: object) -> np.dtype:
        """Finds the dtype that one of JAX's functions would give, and raises its errors."""
        function = functools.partial(function, **options)
        return jax.eval_shape(function, jax.ShapeDtypeStruct((1,), self.x.dtype)).dtype

    def is_empty(self) -> bool:
        return any(self.x.shape[axis] == 0 for axis in self.axes)


def with_initial(result: Array, initial: Array | None, combine: Callable[..., Array]) -> Array:
    if initial is None:
        return result
    if initial.shape != ():
        raise ValueError(f"initial value must be a scalar. Got array of shape {initial.shape}")
    return combine(lax.convert_element_type(initial, result.dtype), result)


def whole_bytes(x: Array) -> Array:
    """Widens integers of under 8 bits. XLA fails to compile some reductions of them on a GPU."""
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits < 8:
        return lax.optimization_barrier(x.astype(np.int8))
    return x


def terms(x: Array, dtype: np.dtype) -> Array:
    """Casts `x` to the dtype in which plain JAX should accumulate it, for a result of `dtype`."""
    return whole_bytes(x).astype(arithmetic(dtype))


class Reduction(Op[Arrays, Types, ReduceParams]):
    """A reduction gives `public_function`, `in_xla`, `merge` and `derivative`, all in terms of
    `Lines`. The rules of an `Op` follow from those."""

    target = "jax_metal_ops_reduce"
    # These two follow JAX's function of the same name. The first is its error for a bad axis. The
    # second says that axes refer to the input as given, even if a mask of higher rank adds more.
    axis_error: ClassVar[type[Exception]] = ValueError
    counts_axes_as_given: ClassVar[bool] = False
    # It takes the lines, and then the further operands and options that `apply` was given. It runs
    # under jit, chooses the result's dtype, and runs the op.
    public_function: ClassVar[Callable[..., Any]]

    _: dataclasses.KW_ONLY
    values: tuple[int, ...] = ()  # The shape of what the op gives for each line.
    is_linear: bool = False  # A linear op needs no `derivative`, and has a transpose.

    def in_xla(self, lines: Lines) -> list[Array]:
        """Reduces the lines in plain JAX. The results keep the reduced axes, and may have any dtype
        that holds them."""
        raise NotImplementedError(f"{self} has no XLA form")

    def in_xla_on_cuda(self, lines: Lines) -> list[Array]:
        """Replaces `in_xla` on NVIDIA GPUs, for a reduction that has a faster form there."""
        return self.in_xla(lines)

    def merge(self, lines: Lines, shard: sharding.Shard) -> list[Array]:
        """Runs a kernel on one device's part of the lines, and merges the devices' results."""
        raise NotImplementedError(f"{self} has no merge across shards")

    def derivative(self, lines: Lines, x_dot: Array) -> tuple[Sequence[Array], Array]:
        """Gives the results, and the tangent of the first."""
        raise NotImplementedError(f"{self} has no derivative")

    def apply(
        self,
        a: ArrayLike,
        axis: Axis,
        out: None,
        keepdims: bool | None,
        where: ArrayLike | None,
        implementation: Choice,
        *operands: ArrayLike | None,
        out_sharding: sharding.OutSharding = None,
        reduction_order: object = None,
        **options: object,
    ) -> Any:
        """Checks a public function's arguments, and calls `public_function`."""
        if out is not None:
            raise NotImplementedError(f"The 'out' argument to {self.name} is not supported.")
        arguments.check_implementation(implementation)
        if reduction_order is None and not compat.partial_axes(out_sharding):
            static = arguments.static_axis(axis), bool(keepdims), implementation, *options.items()
            a = arguments.array(self.name, a)
            optional = [arguments.optional_array(self.name, x) for x in (where, *operands)]
            return sharding.placed(self._apply(static, a, *optional), out_sharding)

        # A kernel never leaves partial sums, and it adds in an order of its own. Only `sum` and
        # `max` can get here, and their one further operand is `initial`.
        [initial] = operands
        lacking = "an unreduced result" if reduction_order is None else "a given reduction_order"
        marked = primitives.without_kernel(self.name, implementation, lacking)
        function = compat.with_options(
            getattr(jnp, self.name), out_sharding=out_sharding, reduction_order=reduction_order
        )
        return marked(function(a, axis, keepdims=keepdims, initial=initial, where=where, **options))

    @compat.inlined_jit(static_argnums=(0, 1))
    def _apply(self, static: tuple[Any, ...], *arrays: ArrayLike | None) -> Any:
        axis, keepdims, implementation, *options = static
        a, where, *operands = jax.tree.map(jnp.asarray, arrays)
        a = self.broadcast(a, operands)
        x, mask = arguments.with_mask(self.name, a, where)
        ndim = a.ndim if self.counts_axes_as_given else x.ndim
        axes = arguments.resolve_axes(axis, ndim, self.axis_error)
        lines = Lines(x, mask, axes, implementation, keepdims)
        return self.public_function(lines, *operands, **dict(options))

    def broadcast(self, a: Array, operands: Sequence[Array | None]) -> Array:
        """Expands the input, if any further operand has a say in its shape."""
        return a

    def result_types(self, x: Types, params: ReduceParams) -> list[Aval]:
        reduced = functools.partial(sharding.reduced_type, x.input, params.axes, self.values)
        return [reduced(dtype=dtype) for dtype in params.dtypes]

    def xla_results(self, lines: Lines, on_cuda: bool = False) -> list[Array]:
        """Runs the XLA form, and gives its results the op's own shapes and dtypes."""
        in_xla = self.in_xla_on_cuda if on_cuda else self.in_xla
        results = zip(in_xla(lines.kept()), lines.dtypes, strict=True)
        return [lax.squeeze(result, lines.axes).astype(dtype) for result, dtype in results]

    def xla_form(self, x: Arrays, params: ReduceParams) -> list[Array]:
        return self.xla_results(Lines.from_call(x, params))

    def xla_form_on_cuda(self, x: Arrays, params: ReduceParams) -> list[Array]:
        return self.xla_results(Lines.from_call(x, params), on_cuda=True)

    def across_shards(self, shard: sharding.Shard, x: Arrays, params: ReduceParams) -> list[Array]:
        results = zip(self.merge(Lines.from_call(x, params), shard), params.dtypes, strict=True)
        return [result.astype(dtype) for result, dtype in results]

    def jvp(self, x: Arrays, dots: Dots, params: ReduceParams) -> Jvp:
        lines, dtype = Lines.from_call(x, params), params.dtypes[0]
        if not is_inexact(dtype):
            return bind(self, x, params), []
        if self.is_linear:
            results, dot = bind(self, x, params), lines.of(dots["input"]).reduce(self, dtype)
        else:
            (first, *rest), dot = self.derivative(lines, dots["input"])
            results = [first.astype(dtype), *rest]
        return results, [numerics.broadcastable(dot.astype(dtype))]

    def transpose(
        self, cotangents: Tangents, x: Arrays, linear: Linear, params: ReduceParams
    ) -> Dots:
        """The transpose is a broadcast, which we leave to XLA to fuse with its reader."""
        if not self.is_linear:
            return super().transpose(cotangents, x, linear, params)
        cotangent = ad.instantiate_zeros(cotangents[0])
        transposed = jax.linear_transpose(
            lambda input: self.xla_form(Operands(input, x.mask), params)[0],
            compat.type_to_transpose(linear["input"], cotangent),
        )
        return {"input": transposed(cotangent)[0]}
