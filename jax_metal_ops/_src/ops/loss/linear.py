"""Computes the loss of `x @ w` without storing all the logits. chunks.py describes the operands."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_metal_ops._src import arguments, compat, dtypes, primitives, sharding
from jax_metal_ops._src.numerics import fenced_sum
from jax_metal_ops._src.typing import Array, ArrayLike, Aval, Choice, Dims, Tangent, Tangents

from . import chunks
from .chunks import Options, pass_p
from .labels import IGNORED, Targets, for_each_row

_NAME = "linear_cross_entropy"
_REDUCTIONS = "mean", "sum", "none"


def _ones_like(x: Array) -> Array:
    return compat.varying_alike(sharding.sharded_as(jnp.ones_like(x), compat.typeof(x)), x)[0]


def _total(v: Array, w: Array) -> Array:
    return fenced_sum(v, tuple(range(w.ndim - 2, v.ndim)))


def _loss(*operands: Array, options: Options, is_summed: bool) -> Array:
    [losses] = pass_p.bind(*operands, _ones_like(operands[2]), options=options)
    return _total(losses, operands[1]) if is_summed else losses


def _loss_type(
    x: Aval, w: Aval, smoothing: Aval, *_: Aval, is_summed: bool = False, **__: object
) -> Aval:
    return sharding.reduced_type(smoothing, range(w.ndim - 2, smoothing.ndim) if is_summed else ())


def _batch_loss(
    operands: Sequence[Array], dims: Dims, *, options: Options, is_summed: bool
) -> tuple[Array, int]:
    arrays, axis = chunks.with_batch_axis(operands, dims, [1])
    if dims[1] is not None or not is_summed:
        return _loss_p.bind(*arrays, options=options, is_summed=is_summed), axis
    # If one pass summed the losses, each entry of the batch would need its own gradient of `w`.
    losses = _loss_p.bind(*arrays, options=options, is_summed=False)
    return jnp.sum(losses, tuple(range(axis + 1, losses.ndim))), axis


def _loss_jvp(
    operands: Sequence[Array], tangents: Tangents, *, options: Options, is_summed: bool
) -> tuple[Array, Tangent]:
    wanting = options._replace(wanted=tuple(not isinstance(dot, ad.Zero) for dot in tangents[:3]))
    dots, w = [dot for dot in tangents[:3] if not isinstance(dot, ad.Zero)], operands[1]
    if not dots:
        loss = _loss_p.bind(*operands, options=options, is_summed=is_summed)
        return loss, primitives.zero_tangent(loss)
    if not is_summed:
        losses = _loss_p.bind(*operands, options=options, is_summed=False)
        return losses, _tangent_p.bind(*operands, *dots, options=wanting)
    # The cotangent can only scale the gradients, so they come from the same pass as the loss.
    losses, *gradients = pass_p.bind(*operands, _ones_like(operands[2]), options=wanting)
    terms = [_total(g * dot.astype(g.dtype), w) for g, dot in zip(gradients, dots, strict=True)]
    return _total(losses, w), sum(terms[1:], terms[0])


@functools.partial(jax.jit, static_argnames="options")
def _tangent(*operands: Array, options: Options) -> Array:
    """Takes the loss's operands, and then the tangents of those in `options.wanted`."""
    primals, dots = [*operands[:4], _ones_like(operands[2])], iter(operands[4:])
    tangents = [next(dots) if is_wanted else None for is_wanted in options.wanted]
    losses = functools.partial(chunks.in_chunks, options=options._replace(wanted=chunks.NONE))
    return primitives.tangents_by_jax(losses, primals, tangents, [compat.typeof(operands[2])])[0]


def _batch_tangent(operands: Sequence[Array], dims: Dims, *, options: Options) -> tuple[Array, int]:
    has_x_dot, has_w_dot, _ = options.wanted
    arrays, axis = chunks.with_batch_axis(operands, dims, [1, 4 + has_x_dot] if has_w_dot else [1])
    return _tangent_p.bind(*arrays, options=options), axis


def _transpose(cotangent: Tangent, *operands: Array, options: Options) -> list[Array | None]:
    """Computes the logits again, in a second pass."""
    primals, weights = operands[:4], ad.instantiate_zeros(cotangent)
    gradients = pass_p.bind(*primals, weights, options=options)[1:]
    triples = zip(gradients, chunks.chosen(options.wanted, primals[:3]), operands[4:], strict=True)
    pulled = (g.astype(x.dtype) if ad.is_undefined_primal(dot) else None for g, x, dot in triples)
    return [*(None for _ in primals), *pulled]


# Both primitives take `x`, `w`, and each token's smoothing and label.
_loss_p = primitives.define_primitive(_NAME, _loss, _loss_type, _batch_loss)
primitives.define_jvp(_loss_p, _loss_jvp)
_tangent_p = primitives.define_primitive(
    f"{_NAME}_tangent", _tangent, _loss_type, _batch_tangent, _transpose
)
primitives.differentiate_as_written(_tangent_p, _tangent)


@arguments.allows_scalar_transfers
def linear_cross_entropy(
    x: ArrayLike, w: ArrayLike, targets: Targets, reduction: str, implementation: Choice
) -> Array:
    arguments.check_implementation(implementation)
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"{_NAME}: reduction must be one of {_REDUCTIONS}; got {reduction!r}")
    x, w = arguments.array(f"{_NAME}'s x", x), arguments.array(f"{_NAME}'s w", w)
    return _linear_cross_entropy(x, w, targets.checked(), reduction, implementation)


def _factors(x: Array, w: Array) -> tuple[Array, Array]:
    """Checks `x` and `w`, and casts them to the dtype of their product."""
    for name, v in (("x", x), ("w", w)):
        if v.dtype == np.bool_ or dtypes.is_complex(v.dtype):
            raise TypeError(f"{_NAME}: {name} must hold real numbers; got dtype {v.dtype}")
    if w.ndim != 2 or w.shape[1] == 0:
        raise ValueError(f"{_NAME}: w must be (width, classes), with some classes; got {w.shape}")
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(f"{_NAME}: x of shape {x.shape} must end in w's width, {w.shape[0]}")
    dtype = dtypes.inexact(np.dtype(jnp.result_type(x, w)))
    dtype = dtype if dtype.itemsize > 1 else np.dtype(jnp.bfloat16)
    x, w = sharding.split_only(x, range(x.ndim - 1)), sharding.split_only(w, ())
    return x.astype(dtype), w.astype(dtype)


@compat.inlined_jit(static_argnums=(3, 4))
def _linear_cross_entropy(
    x: Array, w: Array, targets: Targets, reduction: str, implementation: Choice
) -> Array:
    x, w = _factors(jnp.asarray(x), jnp.asarray(w))
    tokens = targets.shape_of_losses("x", x.shape, x.shape[:-1])
    x = jnp.broadcast_to(x, (*tokens, x.shape[-1]))
    labels = targets.classified(w.shape[1])
    x, amount, labels = for_each_row(x, labels, targets.smoothing, x.ndim - 1)
    precision = jax.config.values["jax_default_matmul_precision"]
    options = Options(implementation, precision, smooths=targets.smoothing is not None)
    operands = compat.varying_alike(x, w, amount, labels)
    loss = _loss_p.bind(*operands, options=options, is_summed=reduction != "none")
    if reduction != "mean":
        return loss
    return loss / jnp.maximum(jnp.sum(labels != IGNORED), 1).astype(loss.dtype)
