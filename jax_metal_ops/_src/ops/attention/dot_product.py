"""Checks attention's arguments, and turns them into the op's operands.

Other front ends, such as the one for Flax, call `attend`, which takes any number of batch axes.
"""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dispatch, dtypes, primitives
from jax_metal_ops._src.numerics import masked
from jax_metal_ops._src.primitives import bind
from jax_metal_ops._src.typing import Choice, Shape

from . import window, xla_form
from .family import KERNEL_DTYPES, AttentionParams, Operands
from .forward import ATTENTION
from .window import Edges

_NAME = "dot_product_attention"
Given = Any  # An argument as the user gives it: an array, a number, a list or None.


def _array(name: str, value: Given) -> Given:
    """Checks that an argument is an array. As in JAX's own function, a list will do."""
    if isinstance(value, list | tuple):
        is_traced = any(map(arguments.is_traced, jax.tree.leaves(value)))
        try:
            value = jnp.asarray(value) if is_traced else np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{_NAME}: {name} is a list that makes no array") from error
    elif jax.export.is_symbolic_dim(value):
        value = jnp.asarray(value)
    return arguments.array(f"{_NAME}'s {name}", value)


def _optional(name: str, value: Given) -> Given:
    return None if value is None else _array(name, value)


def _lengths(name: str, value: Given) -> Given:
    value = _optional(name, value)
    is_long = isinstance(value, np.ndarray) and value.dtype == np.int64
    return window.shifted(value) if is_long else value


def _offset(value: Given) -> Given:
    value = _optional("query_offset", value)
    if value is None or type(value) is int:
        return value
    if not jnp.issubdtype(dtype := jnp.result_type(value), jnp.integer):
        raise TypeError(f"{_NAME}: query_offset must be integers; got dtype {dtype}")
    return value


def _side(side: Given) -> Given:
    """Gives one side of the window as an integer or a tracer, or as None if it is open."""
    side = _array("local_window_size", side)
    if type(side) is int:
        return side
    if np.ndim(side) or dtypes.is_complex(jnp.result_type(side)):
        raise TypeError
    if arguments.is_traced(side):
        return side
    number = np.asarray(side).item()
    return None if number == math.inf else math.floor(number)


def _sides(size: Given) -> tuple[Given, Given]:
    if size is None:
        return None, None
    try:
        if not np.iterable(size):
            size = 2 * [size if arguments.is_traced(size) else operator.index(size)]
        left, right = map(_side, size)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"{_NAME}: local_window_size must be an integer, or a pair of them; got {size!r}"
        ) from None
    return left, right


def _asks_for_exact_products() -> bool:
    """Reads JAX's matmul precision. A preset such as BF16_BF16_F32_X6 counts as exact, since its
    several passes make up for what one would round."""
    precision = str(jax.default_matmul_precision.value)
    exact = "highest", "float32", "F32_F32_F32", "F64_F64_F64"
    return precision in exact or precision.endswith(("_X3", "_X6", "_X9"))


def _known_scale(scale: Given, query: Given) -> float | None:
    """Gives the scale as a constant, which cuDNN and jax-mps need, or gives None.

    Each new constant costs a compilation. So an eager call gets a constant only if its scale is 1
    or the default.
    """
    size = np.shape(query)[-1] if np.ndim(query) else 1
    if not isinstance(size, int):
        return None
    usual = max(size, 1) ** -0.5
    if scale is None:
        return usual
    if not isinstance(scale, float | np.floating):
        return None
    if np.float32(scale) in (1, np.float32(usual)):
        return float(np.float32(scale))
    # Under jit, even an operation on constants gives a tracer.
    is_staged = arguments.is_traced(lax.iota(np.int32, 1))
    return float(scale) if is_staged else None


def dot_product_attention(implementation: Choice, **given: Given) -> Given:
    """Takes all the arguments of the public function, by name. It hands a call that names "cudnn"
    to JAX's own function, and any other to `attend`."""
    if not (isinstance(implementation, str) and implementation == "cudnn"):
        return attend(**given, implementation=implementation, batch_rank=1)
    if given.pop("query_offset") is not None:
        raise ValueError(f"{_NAME}: implementation 'cudnn' does not take a query_offset")
    if not given["return_residual"]:
        del given["return_residual"]  # Older versions of JAX lack this argument.
    results = jax.nn.dot_product_attention(**given, implementation="cudnn")
    (output, *rest), tree = jax.tree.flatten(results)
    output = primitives.handed_over(output, _NAME, dispatch.NAMED, "cudnn")
    return jax.tree.unflatten(tree, [output, *rest])


@arguments.allows_scalar_transfers
def attend(
    query: Given,
    key: Given,
    value: Given,
    bias: Given = None,
    mask: Given = None,
    *,
    scale: Given = None,
    is_causal: bool = False,
    query_seq_lengths: Given = None,
    key_value_seq_lengths: Given = None,
    local_window_size: Given = None,
    return_residual: bool = False,
    query_offset: Given = None,
    implementation: Choice = None,
    exact: bool | None = None,
    batch_rank: int | None = None,
) -> Given:
    """Computes `dot_product_attention` with `batch_rank` batch axes.

    By default, all but the last three axes of the query are batch axes. `exact` forbids rounding
    f32 products to TF32, and by default follows JAX's matmul precision.
    """
    arguments.check_implementation(implementation)
    query, key, value = map(_array, Operands._fields, (query, key, value))
    offset, (left, right) = _offset(query_offset), _sides(local_window_size)
    traced = [side if arguments.is_traced(side) else None for side in (left, right)]
    left, right = (None if arguments.is_traced(side) else side for side in (left, right))
    if np.size(is_causal) != 1:
        raise ValueError(f"{_NAME}: is_causal must be one boolean; got {is_causal!r}")
    if compat.concrete_or_error(bool, is_causal, f"{_NAME}: is_causal must be known statically."):
        right = 0 if right is None else min(right, 0)
    rank = 3 + (max(np.ndim(query) - 3, 0) if batch_rank is None else batch_rank)
    batch = ((1,) * rank + np.shape(query))[-rank:-3]
    if np.shape(offset) not in ((), batch):
        raise ValueError(
            f"{_NAME}: query_offset must be a scalar or have shape {batch}; got {np.shape(offset)}"
        )
    offsets, left, right = window.for_kernels(offset, left, right)
    x = Operands(
        query,
        key,
        value,
        _optional("scale", arguments.real(scale)),
        _optional("bias", bias),
        _optional("mask", mask),
        _lengths("query_seq_lengths", query_seq_lengths),
        _lengths("key_value_seq_lengths", key_value_seq_lengths),
        offsets,
    )
    edges = window.edges(offset, *traced)
    exact = _asks_for_exact_products() if exact is None else bool(exact)
    is_left_to_us = implementation is None and not return_residual
    known_scale = _known_scale(scale, query) if is_left_to_us else None
    params = AttentionParams(
        implementation=implementation, left=left, right=right, exact=exact, known_scale=known_scale
    )
    return _attend(x, edges, rank, bool(return_residual), params)


def _with_rank(name: str, x: Given, rank: int) -> Given:
    if x is not None and np.ndim(x) > rank:
        raise ValueError(f"{_NAME}: {name} must have at most {rank} axes; got shape {x.shape}")
    return None if x is None else lax.broadcast_to_rank(jnp.asarray(x), rank)


def _check_heads(query: Array, key: Array, value: Array) -> None:
    if not dtypes.is_float(query.dtype):
        raise TypeError(f"{_NAME}: query must be real floats; got dtype {query.dtype}")
    for name, x in (("key", key), ("value", value)):
        if x.dtype != query.dtype:
            raise ValueError(f"{_NAME}: {name} has dtype {x.dtype}, but query has {query.dtype}")
    if value.shape != key.shape:
        raise ValueError(f"{_NAME}: value has shape {value.shape}, but key has {key.shape}")
    if (query.shape[:-3], query.shape[-1]) != (key.shape[:-3], key.shape[-1]):
        raise ValueError(
            f"{_NAME}: query and key must agree in their batch and head size; got shapes "
            f"{query.shape} and {key.shape}"
        )
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2] != 0:
        raise ValueError(
            f"{_NAME}: the number of query heads must be a multiple of the key and value heads; "
            f"got {query.shape[-2]} and {key.shape[-2]}"
        )


def _like_scores(name: str, x: Given, scores: Shape) -> Given:
    if x is not None and not arguments.broadcasts_to(np.shape(x), scores):
        raise ValueError(
            f"{_NAME}: {name} of shape {x.shape} does not broadcast to the scores, {scores}"
        )
    return _with_rank(name, x, len(scores))


def _mask(mask: Given, scores: Shape) -> Given:
    if mask is not None and mask.dtype != np.bool_:
        raise ValueError(f"{_NAME}: mask must be boolean; got dtype {mask.dtype}")
    return _like_scores("mask", mask, scores)


def _bias(bias: Given, scores: Shape, wide: np.dtype) -> Given:
    if (bias := _like_scores("bias", bias, scores)) is None:
        return None
    if dtypes.is_complex(bias.dtype):
        raise TypeError(f"{_NAME}: bias must be real; got dtype {bias.dtype}")
    return bias.astype(bias.dtype if bias.dtype in KERNEL_DTYPES else wide)


def _scale(scale: Given, query: Array, key: Array, scores: Shape) -> Array:
    wide, size = dtypes.arithmetic(query.dtype), query.shape[-1]
    if scale is None:
        scale = max(size, 1) ** -0.5 if isinstance(size, int) else jnp.asarray(size, wide) ** -0.5
    elif dtypes.is_complex(scale.dtype):
        raise ValueError(f"{_NAME}: scale must be real; got dtype {scale.dtype}")
    elif scale.size != 1:
        if scale.shape[-3:-2] == key.shape[-2:-1]:  # As in JAX, each key head may have one.
            scores = (*scores[:-3], key.shape[-2], *scores[-2:])
        return _like_scores("scale", scale.astype(wide), scores)
    return jnp.asarray(scale).astype(wide).reshape((1,) * query.ndim)


def _per_batch(x: Given, rank: int) -> Given:
    if x is None:
        return None
    return lax.broadcast_to_rank(jnp.expand_dims(x, (-3, -2, -1)).astype(np.int32), rank)


def _checked_lengths(name: str, x: Given, batch: Shape) -> Given:
    if x is not None and (x.dtype, x.shape) != (np.int32, batch):
        raise ValueError(f"{_NAME}: {name} must be int32 of shape {batch}; got {x.dtype} {x.shape}")
    return _per_batch(x, len(batch) + 3)


def _residual(statistics: Array, shift: Array | None, dtype: np.dtype) -> Array:
    """Gives each query's logsumexp, which is never -inf, so that residuals can merge several calls.
    A query with no key gets JAX's very low value, or the dtype's lowest if that is higher.

    `shift` is a bias that is the same for all of a query's keys. The statistics include its value
    but not its derivatives, so those are added here.
    """
    row_max, total = statistics[..., 0], statistics[..., 1]
    if shift is not None:
        shift = masked(jnp.isfinite(shift), shift)[..., 0].astype(row_max.dtype)
        row_max += shift - lax.stop_gradient(shift)
    has_keys, lowest = total != 0, float(jnp.finfo(dtype).min)
    very_low = -0.7 * float(jnp.finfo(row_max.dtype).max)
    residual = masked(has_keys, row_max, very_low) + jnp.log(masked(has_keys, total, 1))
    return jnp.swapaxes(masked(~(residual < lowest), residual, lowest), -1, -2).astype(dtype)


@compat.inlined_jit(static_argnums=(2, 3, 4))
def _attend(
    x: Operands[Array], edges: Edges, rank: int, return_residual: bool, params: AttentionParams
) -> Array | tuple[Array, Array]:
    x = jax.tree.map(jnp.asarray, x)
    query, key, value = (_with_rank(name, getattr(x, name), rank) for name in x._fields[:3])
    _check_heads(query, key, value)
    scores = x._replace(query=query, key=key).scores_shape()
    scale, mask = _scale(x.scale, query, key, scores), _mask(x.mask, scores)
    if any(edge is not None for edge in edges):
        mask = window.as_mask([_per_batch(edge, rank) for edge in edges], scores, mask)
    bias = _bias(x.bias, scores, scale.dtype)
    # A bias that is the same for all of a query's keys moves its residual, and nothing else.
    shift = bias if bias is not None and bias.shape[-1] == 1 else None
    operands = Operands(
        query,
        key,
        value,
        scale,
        bias if shift is None else lax.stop_gradient(bias),
        mask,
        _checked_lengths("query_seq_lengths", x.query_lengths, scores[:-3]),
        _checked_lengths("key_value_seq_lengths", x.key_lengths, scores[:-3]),
        _per_batch(x.offsets, rank),
    )
    if scale.size == 1:
        output, statistics = bind(ATTENTION, operands, params)
    else:
        marked = primitives.without_kernel(_NAME, params.implementation, "an array of scales")
        output, statistics = xla_form.attention(xla_form.cleaned(operands, params), params)
        output = marked(output)
    added = tuple(range(rank - x.query.ndim))
    if not return_residual:
        return lax.squeeze(output, added)
    residual = _residual(statistics, shift, output.dtype)
    return lax.squeeze(output, added), lax.squeeze(residual, added[: rank - 1])
