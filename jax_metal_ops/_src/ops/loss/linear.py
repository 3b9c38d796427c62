"""The loss of `x @ w`, which never holds all the logits. chunks.py describes the operands."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.backends import Choice, check_implementation
from jax_metal_ops._src.core import placement, sums, transfers
from jax_metal_ops._src.core.derivatives import (
    differentiate_as_written,
    is_zero,
    plain_jvp,
    primitive_for,
)
from jax_metal_ops._src.ops.loss import chunks
from jax_metal_ops._src.ops.loss import labels as labelling
from jax_metal_ops._src.ops.loss.chunks import Flags, Options, pass_p

_NAME = "linear_cross_entropy"
_REDUCTIONS = "mean", "sum", "none"


def _ones_like(x: Array) -> Array:
    return compat.varying_alike(placement.sharded_as(jnp.ones_like(x), compat.typeof(x)), x)[0]


def _total(v: Array, w: Array) -> Array:
    return sums.total(v, tuple(range(w.ndim - 2, v.ndim)))


def _loss(*operands: Array, options: Options, is_summed: bool) -> Array:
    [losses] = pass_p.bind(*operands, _ones_like(operands[2]), options=options, wanted=chunks.NONE)
    return _total(losses, operands[1]) if is_summed else losses


def _loss_type(x: Any, w: Any, smoothing: Any, *_: Any, is_summed: bool = False, **__: Any) -> Any:
    return placement.reduced(smoothing, range(w.ndim - 2, smoothing.ndim) if is_summed else ())


def _batch_loss(
    operands: Sequence[Array], dims: Sequence[Any], *, options: Options, is_summed: bool
) -> tuple[Array, int]:
    arrays, axis = chunks.with_batch_axis(operands, dims, [1])
    if dims[1] is not None or not is_summed:
        return _loss_p.bind(*arrays, options=options, is_summed=is_summed), axis
    # In one pass, each entry would need a gradient of the weight to itself.
    losses = _loss_p.bind(*arrays, options=options, is_summed=False)
    return jnp.sum(losses, tuple(range(axis + 1, losses.ndim))), axis


@transfers.of_numbers_allowed
def _loss_jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, options: Options, is_summed: bool
) -> tuple[Array, Any]:
    given = tuple(not is_zero(dot) for dot in tangents[:3])
    dots, w = chunks.chosen(given, tangents[:3]), operands[1]
    if not dots:
        loss = _loss_p.bind(*operands, options=options, is_summed=is_summed)
        return loss, ad.Zero(compat.typeof(loss).to_tangent_aval())
    if not is_summed:
        losses = _loss_p.bind(*operands, options=options, is_summed=False)
        return losses, _tangent_p.bind(*operands, *dots, options=options, given=given)
    # The cotangent can only scale the gradients, so they come from the same pass as the loss.
    ones = _ones_like(operands[2])
    losses, *gradients = pass_p.bind(*operands, ones, options=options, wanted=given)
    terms = [_total(g * dot.astype(g.dtype), w) for g, dot in zip(gradients, dots, strict=True)]
    return _total(losses, w), sum(terms[1:], terms[0])


@functools.partial(jax.jit, static_argnames=("options", "given"))
def _tangent(*operands: Array, options: Options, given: Flags) -> Array:
    """It takes the loss's operands, and then the tangents that are given."""
    primals, dots = [*operands[:4], _ones_like(operands[2])], iter(operands[4:])
    tangents = [next(dots) if is_given else None for is_given in given]
    losses = functools.partial(chunks.in_chunks, options=options, wanted=chunks.NONE)
    return plain_jvp(losses, primals, tangents, [compat.typeof(operands[2])])[0]


def _batch_tangent(
    operands: Sequence[Array], dims: Sequence[Any], *, options: Options, given: Flags
) -> tuple[Array, int]:
    arrays, axis = chunks.with_batch_axis(operands, dims, [1, 4 + given[0]][: 1 + given[1]])
    return _tangent_p.bind(*arrays, options=options, given=given), axis


@transfers.of_numbers_allowed
def _transpose(cotangent: Any, *operands: Any, options: Options, given: Flags) -> list[Any]:
    """It computes the logits again."""
    primals, weights = operands[:4], ad.instantiate_zeros(cotangent)
    gradients = pass_p.bind(*primals, weights, options=options, wanted=given)[1:]
    triples = zip(gradients, chunks.chosen(given, primals[:3]), operands[4:], strict=True)
    pulled = (g.astype(x.dtype) if ad.is_undefined_primal(dot) else None for g, x, dot in triples)
    return [*(None for _ in primals), *pulled]


# They take `x`, `w`, and each token's smoothing and label.
_loss_p = primitive_for(f"jax_metal_ops_{_NAME}", _loss, _loss_type, _batch_loss)
ad.primitive_jvps[_loss_p] = _loss_jvp
_tangent_p = primitive_for(
    f"jax_metal_ops_{_NAME}_tangent", _tangent, _loss_type, _batch_tangent, _transpose
)
differentiate_as_written(_tangent_p, _tangent)


@transfers.of_numbers_allowed
def linear_cross_entropy(
    x: Any,
    w: Any,
    labels: Any,
    ignore_index: Any,
    smoothing: Any,
    reduction: str,
    implementation: Choice,
) -> Array:
    check_implementation(implementation)
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"{_NAME}: reduction must be one of {_REDUCTIONS}; got {reduction!r}")
    return _linear_cross_entropy(
        arguments.array(f"{_NAME}'s x", x),
        arguments.array(f"{_NAME}'s w", w),
        labelling.checked_labels(_NAME, labels),
        labelling.checked_smoothing(_NAME, smoothing),
        labelling.checked_ignore_index(_NAME, ignore_index),
        reduction,
        implementation,
    )


def _factors(x: Array, w: Array) -> tuple[Array, Array]:
    """In the dtype of their product."""
    for name, v in (("x", x), ("w", w)):
        if v.dtype == np.bool_ or dtypes.is_complex(v.dtype):
            raise TypeError(f"{_NAME}: {name} must hold real numbers; got dtype {v.dtype}")
    if w.ndim != 2 or w.shape[1] == 0:
        raise ValueError(f"{_NAME}: w must be (width, classes), with some classes; got {w.shape}")
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(f"{_NAME}: x of shape {x.shape} must end in w's width, {w.shape[0]}")
    dtype = dtypes.inexact(np.dtype(jnp.result_type(x, w)))
    dtype = dtype if dtype.itemsize > 1 else np.dtype(jnp.bfloat16)
    x, w = placement.split_only(x, range(x.ndim - 1)), placement.split_only(w, ())
    return x.astype(dtype), w.astype(dtype)


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=compat.INLINE_EARLY)
def _linear_cross_entropy(x: Array, w: Array, labels: Array, smoothing: Any, *static: Any) -> Array:
    ignore_index, reduction, implementation = static
    x, w = _factors(jnp.asarray(x), jnp.asarray(w))
    labels = jnp.asarray(labels)
    tokens = labelling.shape_of_losses(_NAME, labels, "x", x.shape, x.shape[:-1])
    x = jnp.broadcast_to(x, (*tokens, x.shape[-1]))
    labels = labelling.classified(_NAME, labels, w.shape[1], ignore_index)
    x, amount, labels = labelling.for_each_row(x, labels, smoothing, x.ndim - 1)
    options = Options(
        implementation, jax.config.values["jax_default_matmul_precision"], smoothing is not None
    )
    operands = compat.varying_alike(x, w, amount, labels)
    loss = _loss_p.bind(*operands, options=options, is_summed=reduction != "none")
    if reduction != "mean":
        return loss
    return loss / jnp.maximum(jnp.sum(labels != labelling.IGNORED), 1).astype(loss.dtype)
