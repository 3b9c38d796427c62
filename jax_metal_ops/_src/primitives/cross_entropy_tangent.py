"""The loss's tangent, as a linear primitive whose transpose is the gradient kernel.

Left to itself, JAX would keep the probabilities for the backward pass. This keeps only the logits
and a few numbers for each row.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_metal_ops._src.core import compat, placement, transfers
from jax_metal_ops._src.core.rounding import less_peak
from jax_metal_ops._src.lowering import portable_fill
from jax_metal_ops._src.primitives.fill_primitive import differentiated_as, fill
from jax_metal_ops._src.sides import keep, nan_unless

# Labels that name no class.
IGNORED, INVALID = -1, -2


def _is_label(x: Array, labels: Array, axis: int) -> Array:
    classes = jnp.expand_dims(
        lax.iota(labels.dtype, x.shape[axis]), [i for i in range(x.ndim) if i != axis]
    )
    return classes == labels


def _slopes(x: Array, smoothing: Array, labels: Array, peak: Array, axis: int) -> Array:
    """The probabilities less the targets. It has the right derivatives with any constant peak."""
    smoothing, labels, peak = (jnp.expand_dims(v, axis) for v in (smoothing, labels, peak))
    counted = labels != IGNORED
    terms = jnp.exp(keep(counted, less_peak(x, peak)))
    targets = smoothing / x.shape[axis] + keep(_is_label(x, labels, axis), 1 - smoothing)
    slopes = terms / jnp.sum(terms, axis, keepdims=True) - targets
    return keep(counted, nan_unless(labels != INVALID, slopes))


def _plain_tangent(
    x: Array,
    smoothing: Array,
    labels: Array,
    peak: Array,
    _: Array,
    x_dot: Array,
    *,
    axis: int,
    **__: Any,
) -> Array:
    x_dot = keep(jnp.expand_dims(labels != IGNORED, axis), x_dot.astype(peak.dtype))
    return jnp.sum(_slopes(x, smoothing, labels, peak, axis) * x_dot, axis)


def _plain_gradient(
    x: Array, smoothing: Array, labels: Array, peak: Array, _: Array, weight: Array, *, axis: int
) -> Array:
    return (_slopes(x, smoothing, labels, peak, axis) * jnp.expand_dims(weight, axis)).astype(
        x.dtype
    )


@functools.partial(jax.jit, static_argnames=("axis", "implementation"), inline=True)
def _kernel_gradient(*operands: Array, axis: int, implementation: str | None) -> Array:
    x = operands[0]
    smoothing, labels, peak, total, weight = (jnp.expand_dims(v, axis) for v in operands[1:])
    counts = (labels != IGNORED) & (weight != 0)
    scale = nan_unless(~counts | (labels != INVALID), keep(counts, weight / total))
    miss = weight * (smoothing / x.shape[axis])
    terms = [peak, scale, miss, miss + weight * (1 - smoothing)]
    if axis != x.ndim - 1:
        # The kernel takes its settings a row at a time.
        return portable_fill.cross_entropy_gradient(x, _is_label(x, labels, axis), *terms)
    settings: list[Any] = [0, labels, *terms]
    return fill(
        "cross_entropy_gradient", x.shape, x.dtype, settings, implementation, x=x, counted_from=axis
    )


@transfers.of_numbers_allowed
def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    plain = functools.partial(_plain_tangent, **params)
    _, dot = jax.jvp(plain, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))
    return tangent_p.bind(*primals, **params), dot


@transfers.of_numbers_allowed
def _transpose(cotangent: Any, *operands: Any, axis: int, implementation: str | None) -> list[Any]:
    gradient = differentiated_as(
        functools.partial(_plain_gradient, axis=axis),
        functools.partial(_kernel_gradient, axis=axis, implementation=implementation),
    )
    *given, _ = operands
    return [*(None for _ in given), gradient(*given, ad.instantiate_zeros(cotangent))]


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, axis: int, **params: Any
) -> tuple[Array, int]:
    pairs = list(zip(operands, dims, strict=True))
    mapped = next(jnp.moveaxis(x, d, 0) for x, d in pairs if d is not None)
    operands = [
        placement.repeated(x, mapped) if d is None else jnp.moveaxis(x, d, 0) for x, d in pairs
    ]
    return tangent_p.bind(*operands, axis=axis + 1, **params), 0


tangent_p = Primitive("jax_metal_ops_cross_entropy_tangent")
compat.register_for_shard_map(tangent_p)
tangent_p.def_impl(_plain_tangent)
tangent_p.def_abstract_eval(lambda x, smoothing, labels, peak, *_, **__: peak)
mlir.register_lowering(tangent_p, mlir.lower_fun(_plain_tangent, multiple_results=False))
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _batch


def tangent(
    x: Array,
    smoothing: Array,
    labels: Array,
    peak: Array,
    total: Array,
    x_dot: Array,
    axis: int,
    implementation: str | None,
) -> Array:
    """All but `x` and `x_dot` have one entry for each row."""
    operands = x, smoothing, labels, peak, total, x_dot
    return tangent_p.bind(*operands, axis=axis, implementation=implementation)
