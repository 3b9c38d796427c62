"""Composes the public reductions from the primitive: dtypes, `initial`, and the rare arguments."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_metal_ops._src.core import arguments, dtypes
from jax_metal_ops._src.core.arguments import Axes, Axis, resolve_axes, with_mask
from jax_metal_ops._src.core.implementations import check_implementation
from jax_metal_ops._src.core.rounding import as_stored, widened
from jax_metal_ops._src.lowering import portable
from jax_metal_ops._src.primitives import reduce_primitive
from jax_metal_ops._src.sides import keep, nan_unless


@dataclasses.dataclass
class Lines:
    """An array with its mask and axes: what every reduction starts from."""

    name: str
    x: Array
    mask: Array | None
    axes: Axes
    keepdims: bool
    implementation: str | None

    def results(self, op: str, x: Array, *types: DTypeLike, correction: float = 0) -> list[Array]:
        """Runs the primitive on `x`, which has the shape of self.x."""
        results = reduce_primitive.reduce(
            x, self.mask, op, self.axes, types, self.implementation, correction
        )
        return [jnp.expand_dims(r, self.axes) if self.keepdims else r for r in results]

    def reduce(self, op: str, x: Array, dtype: DTypeLike, correction: float = 0) -> Array:
        return self.results(op, x, dtype, correction=correction)[0]

    def kept(self) -> "Lines":
        return dataclasses.replace(self, keepdims=True)

    def count(self, dtype: np.dtype) -> Array:
        count = portable.count(self.x, self.mask, self.axes, dtype)
        return count if self.keepdims or self.mask is None else lax.squeeze(count, self.axes)

    def result_dtype(self, **options: Any) -> np.dtype:
        """Asks JAX's function of the same name, which also raises JAX's errors."""
        function = functools.partial(getattr(jnp, self.name), **options)
        return jax.eval_shape(function, jax.ShapeDtypeStruct((1,), self.x.dtype)).dtype

    def is_empty(self) -> bool:
        return any(self.x.shape[axis] == 0 for axis in self.axes)


def apply(
    body: Callable[..., Any],
    name: str,
    a: Any,
    axis: Axis,
    keepdims: bool | None,
    where: Any,
    implementation: str | None,
    *operands: Any,
    out: None = None,
    **options: Any,
) -> Any:
    """Calls `body(lines, *operands, **options)` under jit. The operands may be None."""
    arguments.refuse_out(name, out)
    check_implementation(implementation)
    return _apply(
        body,
        (name, arguments.static_axis(axis), bool(keepdims), implementation, *options.items()),
        arguments.array(name, a),
        *(arguments.optional_array(name, operand) for operand in (where, *operands)),
    )


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _apply(body: Callable[..., Any], static: tuple[Any, ...], *arrays: Any) -> Any:
    name, axis, keepdims, implementation, *options = static
    a, where, *operands = jax.tree.map(jnp.asarray, arrays)
    if body is logsumexp and operands[0] is not None:
        a = jnp.broadcast_arrays(a, operands[0])[0]
    x, mask = with_mask(name, a, where)
    # Under a mask of higher rank, JAX counts these reductions' axes in the input as it was given.
    ndim = a.ndim if body in (total, extremum, truth) else x.ndim
    axes = resolve_axes(axis, ndim, IndexError if body is position else ValueError)
    return body(Lines(name, x, mask, axes, keepdims, implementation), *operands, **dict(options))


def _with_initial(result: Array, initial: Array | None, combine: Callable[..., Array]) -> Array:
    if initial is None:
        return result
    if initial.shape != ():
        raise ValueError(f"initial value must be a scalar. Got array of shape {initial.shape}")
    return combine(lax.convert_element_type(initial, result.dtype), result)


def _as_float(x: Array, dtype: np.dtype) -> Array:
    """Casts, unless the kernel that yields `dtype` converts as it reads."""
    widens = dtype == dtypes.arithmetic(dtypes.inexact(x.dtype))
    return x if widens else lax.convert_element_type(x, dtype)


def _total(lines: Lines, op: str, x: Array, dtype: np.dtype) -> Array:
    """The sum or product of x cast to `dtype`. For a float narrower than f32, the result is f32."""
    if dtypes.is_inexact(dtype):
        x = _as_float(x, dtype) if dtypes.is_float(x.dtype) else lax.convert_element_type(x, dtype)
        return lines.reduce(op, x, dtypes.arithmetic(dtype))
    if dtypes.is_inexact(x.dtype):
        x = lax.convert_element_type(x, dtype)
    # Integers wrap, so casting after the reduction gives the same as casting before.
    kind = "u" if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else "i"
    return lines.reduce(op, x, f"{kind}{max(4, x.dtype.itemsize, dtype.itemsize)}").astype(dtype)


def total(lines: Lines, initial: Array | None, **options: Any) -> Array:
    """sum and prod."""
    x, op = lines.x, lines.name
    dtype = lines.result_dtype(**options)
    if dtype == np.bool_:
        result = lines.reduce("any" if op == "sum" else "all", x, dtype)
    elif initial is None and dtypes.is_float(dtype) and x.dtype == dtype:
        result = lines.reduce(op, x, dtype)
    else:
        result = _total(lines, op, x, dtype)
    return _with_initial(result, initial, jnp.add if op == "sum" else jnp.multiply).astype(dtype)


def extremum(lines: Lines, initial: Array | None) -> Array:
    """max and min."""
    op = lines.name
    if initial is None and lines.mask is not None:
        raise ValueError(
            f"reduction operation {op} does not have an identity, so to use a where mask one has "
            "to specify 'initial'"
        )
    if initial is None and lines.is_empty():
        raise ValueError(f"zero-size array to reduction operation {op} which has no identity")
    result = lines.reduce(op, lines.x, lines.x.dtype)
    return _with_initial(result, initial, lax.max if op == "max" else lax.min)


def truth(lines: Lines) -> Array:
    """any and all."""
    return lines.reduce(lines.name, lines.x, np.bool_)


def position(lines: Lines) -> Array | tuple[Array, Array]:
    """argmax, argmin, max_with_index and min_with_index."""
    x, op = lines.x, lines.name
    if dtypes.is_complex(x.dtype):
        raise TypeError(f"{op} does not accept dtype {x.dtype}")
    if lines.is_empty():
        raise ValueError(f"attempt to get {op} of an empty sequence")
    index = jax.dtypes.canonicalize_dtype(np.int64)
    length = math.prod(x.shape[axis] for axis in lines.axes)
    if isinstance(length, int) and length - 1 > np.iinfo(index).max:
        raise ValueError(
            f"{op} over {length} elements has indices too large for {index}; "
            "enable x64 with jax.config.update('jax_enable_x64', True)"
        )
    if op.startswith("arg"):
        return lines.reduce(op, x, index)
    values, indices = lines.results(op, x, x.dtype, index)
    return values, indices


def _mean(lines: Lines, x: Array, dtype: np.dtype) -> Array:
    if dtypes.is_inexact(dtype):
        return lines.reduce("mean", _as_float(x, dtype), dtype)
    return lax.div(*jnp.broadcast_arrays(_total(lines, "sum", x, dtype), lines.count(dtype)))


def mean(lines: Lines, *, dtype: DTypeLike | None) -> Array:
    return _mean(lines, lines.x, lines.result_dtype(dtype=dtype))


def choose_correction(ddof: Any, correction: Any) -> tuple[float, Any]:
    """The correction as a number that the kernel can take, or else as an operand."""
    if correction is None:
        correction = ddof
    elif not isinstance(ddof, int) or ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return (float(correction), None) if isinstance(correction, numbers.Real) else (0, correction)


def variance(
    lines: Lines,
    given_mean: Array | None,
    traced_correction: Array | None,
    *,
    dtype: DTypeLike | None,
    correction: float,
) -> Array:
    """var and std."""
    result_dtype = lines.result_dtype(dtype=dtype)
    named = dtypes.inexact(lines.x.dtype) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    work = dtypes.arithmetic(named)
    x = _as_float(lines.x, work)
    fused = given_mean is None and dtypes.is_float(work)
    # A negative correction gives even an empty line a variance, which the kernels do not.
    if fused and traced_correction is None and correction >= 0:
        rounds = lines.name == "var" and x.dtype == result_dtype
        result = lines.reduce("var", x, result_dtype if rounds else work, correction)
    else:
        if fused:
            count = lines.count(work)
            squares = jnp.where(count > 0, lines.reduce("var", x, work), 0) * count
        else:
            centre = _mean(lines.kept(), x, work) if given_mean is None else given_mean
            deviations = keep(
                lines.mask,
                lax.sub(lax.convert_element_type(x, work), lax.convert_element_type(centre, work)),
            )
            terms = jnp.real(deviations * jnp.conj(deviations))
            squares = _total(lines, "sum", terms, terms.dtype)
        offset = correction if traced_correction is None else traced_correction
        divisor = lines.count(squares.dtype) - jnp.asarray(offset).astype(squares.dtype)
        result = lax.div(*jnp.broadcast_arrays(squares, divisor))
        result = nan_unless(divisor > 0, result)
    return (jnp.sqrt(result) if lines.name == "std" else result).astype(result_dtype)


def logsumexp(lines: Lines, b: Array | None, *, return_sign: bool) -> Array | tuple[Array, Array]:
    x = lines.x
    dtype = dtypes.inexact(np.dtype(x.dtype if b is None else jnp.result_type(x, b)))
    if b is None and not return_sign and dtypes.is_float(dtype):
        return lines.reduce("logsumexp", x, dtype)

    work = dtypes.arithmetic(dtype)
    x = keep(lines.mask, widened(x).astype(work))
    weights = jnp.ones((), work) if b is None else b.astype(work)
    x = jnp.where(weights != 0, x, -np.inf)
    peak = lines.kept().reduce("max", lax.stop_gradient(x.real), x.real.dtype)
    shift = jnp.where(jnp.isfinite(peak), peak, 0).astype(work)
    terms = keep(lines.mask, jnp.exp(keep(lines.mask, as_stored(x, peak) - shift)) * weights)
    summed = lines.reduce("sum", terms, work)
    shift = shift if lines.keepdims else lax.squeeze(shift, lines.axes)
    if return_sign:
        magnitude = jnp.log(abs(summed)) + shift.real
        return magnitude.astype(jnp.finfo(dtype).dtype), jnp.sign(summed).astype(dtype)
    return (jnp.log(summed) + shift).astype(dtype)
