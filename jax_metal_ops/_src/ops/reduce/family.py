"""What all reductions share. docs/ffi.md says what each computes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import DTypeLike

from jax_metal_ops._src import arguments, compat
from jax_metal_ops._src.arguments import Axes, Axis
from jax_metal_ops._src.backends import Choice, check_implementation, refuse_kernels
from jax_metal_ops._src.core import journal, placement, shards, sums, transfers
from jax_metal_ops._src.core.derivatives import is_zero
from jax_metal_ops._src.core.op import Op, missing
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.dtypes import arithmetic, is_inexact


class Lines(NamedTuple):
    """An array with its mask and axes, and how they are to be reduced."""

    x: Array
    mask: Array | None
    axes: Axes
    implementation: Choice
    keepdims: bool = False
    correction: float = 0.0
    dtypes: tuple[np.dtype, ...] = ()  # in an op's rules, those of its results

    def of(self, x: Array) -> "Lines":
        return self._replace(x=x)

    def kept(self) -> "Lines":
        return self._replace(keepdims=True)

    def results(self, op: Op, *dtypes: DTypeLike) -> list[Array]:
        """Runs an op, with one result for each of `dtypes`."""
        params = {"axes": self.axes, "dtypes": tuple(np.dtype(dtype) for dtype in dtypes)}
        options = {"implementation": self.implementation, "correction": float(self.correction)}
        results = bind(op, self.x, self.mask, **params, **options)
        return [jnp.expand_dims(r, self.axes) if self.keepdims else r for r in results]

    def reduce(self, op: Op, dtype: DTypeLike) -> Array:
        return self.results(op, dtype)[0]

    def wide(self, op: Op) -> Array:
        """In a rule, runs an op without rounding its result to a half dtype."""
        return self.reduce(op, arithmetic(self.dtypes[0]))

    def live_count(self, dtype: np.dtype) -> Array:
        """For each line. It broadcasts against a result."""
        mask, shape = self.mask, self.x.shape
        repeats = math.prod(shape[i] for i in self.axes if mask is None or mask.shape[i] == 1)
        # NumPy's cast wraps a count that an integer dtype cannot hold, as JAX's mean does.
        number = np.int64(repeats).astype(dtype) if isinstance(repeats, int) else repeats
        if mask is None:
            return jnp.asarray(number, dtype)
        count = jnp.sum(mask, self.axes, dtype, keepdims=True) * jnp.asarray(number, dtype)
        return count if self.keepdims else lax.squeeze(count, self.axes)

    def dtype_from(self, function: Callable[..., Array], **options: Any) -> np.dtype:
        """What one of JAX's functions would give. It also raises JAX's errors."""
        function = functools.partial(function, **options)
        return jax.eval_shape(function, jax.ShapeDtypeStruct((1,), self.x.dtype)).dtype

    def is_empty(self) -> bool:
        return any(self.x.shape[axis] == 0 for axis in self.axes)


Plain = Callable[[Lines], list[Array]]


def _finished(plain: Plain, lines: Lines) -> list[Array]:
    results = zip(plain(lines.kept()), lines.dtypes, strict=True)
    return [lax.squeeze(result, lines.axes).astype(dtype) for result, dtype in results]


def with_initial(result: Array, initial: Array | None, combine: Callable[..., Array]) -> Array:
    if initial is None:
        return result
    if initial.shape != ():
        raise ValueError(f"initial value must be a scalar. Got array of shape {initial.shape}")
    return combine(lax.convert_element_type(initial, result.dtype), result)


def whole_bytes(x: Array) -> Array:
    """XLA's GPU backend fails to compile some reductions that read integers narrower than that."""
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits < 8:
        return lax.optimization_barrier(x.astype(np.int8))
    return x


def terms(x: Array, dtype: np.dtype) -> Array:
    """`x` as plain JAX should accumulate it, for a result of that dtype."""
    return whole_bytes(x).astype(arithmetic(dtype))


class Reduction(Op):
    """It gives the four rules below, from which those of an `Op` follow."""

    target, attributes = "jax_metal_ops_reduce", [("correction", np.float64)]
    values: tuple[int, ...] = ()  # the shape of what it gives for each line
    is_linear = False  # if so, it needs no `derivative`, and has a transpose
    # These two follow JAX's function of the same name.
    axis_error: type[Exception] = ValueError
    counts_axes_as_given = False  # even where a mask of higher rank adds more

    # (lines, *operands, **options), as `apply` was given them: the public function, under jit.
    compose = missing("public function")
    # (lines), giving the results in plain JAX, with dimensions kept, in any dtype that holds them.
    plain = missing("portable form")
    # (lines, shard), giving them from a kernel on each device's part. Few numbers should move.
    merge = missing("merge across shards")
    derivative = missing("derivative")  # (lines, x_dot), giving the results and the first's tangent

    def apply(
        self,
        a: Any,
        axis: Axis,
        out: None,
        keepdims: bool | None,
        where: Any,
        implementation: Choice,
        *operands: Any,
        **options: Any,
    ) -> Any:
        """Checks a public function's arguments. Its further operands may be None."""
        arguments.refuse_out(self.name, out)
        check_implementation(implementation)
        return self._apply(
            (arguments.static_axis(axis), bool(keepdims), implementation, *options.items()),
            arguments.array(self.name, a),
            *(arguments.optional_array(self.name, operand) for operand in (where, *operands)),
        )

    def apply_to(self, out_sharding: Any, order: Any, a: Any, *rest: Any, **options: Any) -> Array:
        """`apply`, for the functions that take `out_sharding`, `reduction_order` and `initial`."""
        if order is None and not compat.partial_axes(out_sharding):
            return placement.placed(self.apply(a, *rest, **options), out_sharding)
        # A kernel's results are always whole, and it has an order of its own.
        axis, out, keepdims, where, implementation, initial = rest
        lacking = "an unreduced result" if order is None else "a given reduction_order"
        check_implementation(implementation)
        refuse_kernels(implementation, lacking)
        options |= {"out": out, "keepdims": keepdims, "initial": initial, "where": where}
        function = compat.taking(
            getattr(jnp, self.name), out_sharding=out_sharding, reduction_order=order
        )
        return journal.noted(
            function(a, axis, **options), self.name, f"there is no kernel for {lacking}"
        )

    @functools.partial(jax.jit, static_argnums=(0, 1), inline=compat.INLINE_EARLY)
    def _apply(self, static: tuple[Any, ...], *arrays: Any) -> Any:
        axis, keepdims, implementation, *options = static
        a, where, *operands = jax.tree.map(jnp.asarray, arrays)
        a = self.broadcast(a, *operands)
        x, mask = arguments.with_mask(self.name, a, where)
        ndim = a.ndim if self.counts_axes_as_given else x.ndim
        axes = arguments.resolve_axes(axis, ndim, self.axis_error)
        lines = Lines(x, mask, axes, implementation, keepdims)
        return self.compose(lines, *operands, **dict(options))

    def broadcast(self, a: Array, *operands: Any) -> Array:
        """The input, expanded by any further operand that shares in its shape."""
        return a

    def result_types(self, x: Any, mask: Any, *, axes: Axes, dtypes: Any, **_: Any) -> list[Any]:
        return [placement.reduced(x, axes, self.values, dtype=dtype) for dtype in dtypes]

    def portable(self, x: Array, mask: Array | None, **params: Any) -> list[Array]:
        return self.portable_results(Lines(x, mask, **params))

    def portable_results(self, lines: Lines) -> list[Array]:
        return _finished(self.plain, lines)

    def plain_on_cuda(self, lines: Lines) -> Plain | None:
        """What replaces `plain` for such lines, which hold types rather than arrays."""
        return None

    def cuda_form(self, *types: Any, **params: Any) -> Callable[..., list[Array]] | None:
        plain = self.plain_on_cuda(Lines(*types, **params))
        return plain and (lambda *operands, **_: _finished(plain, Lines(*operands, **params)))

    def across_shards(self, shard: shards.Shard, x: Array, mask: Any, **params: Any) -> list[Array]:
        results = zip(self.merge(Lines(x, mask, **params), shard), params["dtypes"], strict=True)
        return [result.astype(dtype) for result, dtype in results]

    def jvp(self, operands: Any, tangents: Any, **params: Any) -> tuple[list[Array], list[Any]]:
        lines, x_dot = Lines(*operands, **params), tangents[0]
        dtype = lines.dtypes[0]
        if is_zero(x_dot) or not (is_inexact(lines.x.dtype) and is_inexact(dtype)):
            results, dots = lines.results(self, *lines.dtypes), []
        elif self.is_linear:
            results, dots = lines.results(self, dtype), lines.of(x_dot).results(self, dtype)
        else:
            (first, *rest), dot = self.derivative(lines, x_dot)
            results, dots = [first.astype(dtype), *rest], [dot.astype(dtype)]
        zeros = [ad.Zero(compat.typeof(x).to_tangent_aval()) for x in results[len(dots) :]]
        return results, [*map(sums.broadcastable, dots), *zeros]

    def derivative_of_plain(self, lines: Lines, x_dot: Array) -> tuple[Sequence[Array], Array]:
        """A `derivative` that leaves the tangent to JAX."""
        results = lines.results(self, *lines.dtypes)
        _, dots = jax.jvp(lambda x: self.portable_results(lines.of(x)), (lines.x,), (x_dot,))
        return results, dots[0]

    @transfers.of_numbers_allowed
    def transpose(self, cotangents: Any, x: Any, mask: Any, **params: Any) -> Sequence[Any]:
        """A broadcast is best left to XLA, which fuses it into its consumer."""
        if not self.is_linear:
            return super().transpose()
        cotangent = ad.instantiate_zeros(cotangents[0])
        transposed = jax.linear_transpose(
            lambda x: self.portable(x, mask, **params)[0], compat.type_to_transpose(x, cotangent)
        )
        return [*transposed(cotangent), None]
