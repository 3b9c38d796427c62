"""Checks attention's arguments, and turns them into the op's operands.

`attend` is the way in for other front ends. It takes any number of batch axes, and `exact`.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.backends import Choice, check_implementation, refuse_kernels
from jax_metal_ops._src.core import journal, transfers
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.ops.attention import portable, window
from jax_metal_ops._src.ops.attention.family import KERNEL_DTYPES
from jax_metal_ops._src.ops.attention.forward import ATTENTION
from jax_metal_ops._src.ops.attention.portable import Operands

_NAME = "dot_product_attention"


def _array(name: str, value: Any) -> Any:
    """As in JAX, a list will do."""
    if isinstance(value, list | tuple):
        is_traced = any(map(arguments.is_traced, jax.tree.leaves(value)))
        try:
            value = jnp.asarray(value) if is_traced else np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{_NAME}: {name} is a list that makes no array") from error
    elif jax.export.is_symbolic_dim(value):
        value = jnp.asarray(value)
    return arguments.array(f"{_NAME}'s {name}", value)


def _optional(name: str, value: Any) -> Any:
    return None if value is None else _array(name, value)


def _lengths(name: str, value: Any) -> Any:
    value = _optional(name, value)
    is_long = isinstance(value, np.ndarray) and value.dtype == np.int64
    return window.shifted(value) if is_long else value


def _offset(value: Any) -> Any:
    value = _optional("query_offset", value)
    if value is None or type(value) is int:
        return value
    if not jnp.issubdtype(dtype := jnp.result_type(value), jnp.integer):
        raise TypeError(f"{_NAME}: query_offset must be integers; got dtype {dtype}")
    return value


def _side(side: Any) -> Any:
    """An integer, None if it is open, or a tracer."""
    side = _array("local_window_size", side)
    if type(side) is int:
        return side
    if np.ndim(side) or dtypes.is_complex(jnp.result_type(side)):
        raise TypeError
    if arguments.is_traced(side):
        return side
    number = np.asarray(side).item()
    return None if number == math.inf else math.floor(number)


def _sides(size: Any) -> tuple[Any, Any]:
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
    """A preset that ends in a count of passes makes up for what one pass would round."""
    precision = str(jax.default_matmul_precision.value)
    exact = "highest", "float32", "F32_F32_F32", "F64_F64_F64"
    return precision in exact or precision.endswith(("_X3", "_X6", "_X9"))


def _known_scale(scale: Any, query: Any) -> float | None:
    """The scale as a constant, which cuDNN and jax-mps need, or None. Each new constant costs a
    compilation, so an eager call has one only if its scale is the default or 1."""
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


def dot_product_attention(
    *arrays: Any, query_offset: Any, implementation: Choice, **options: Any
) -> Any:
    if not (isinstance(implementation, str) and implementation == "cudnn"):
        options |= {"query_offset": query_offset, "implementation": implementation}
        return attend(*arrays, **options, batch_rank=1)
    if query_offset is not None:
        raise ValueError(f"{_NAME}: implementation 'cudnn' does not take a query_offset")
    if not options["return_residual"]:
        del options["return_residual"]  # older versions of JAX lack it
    results = jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn")
    (output, *rest), tree = jax.tree.flatten(results)
    return jax.tree.unflatten(
        tree, [journal.noted(output, _NAME, "the call names it", "cudnn"), *rest]
    )


@transfers.of_numbers_allowed
def attend(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    return_residual: bool = False,
    query_offset: Any = None,
    implementation: Choice = None,
    exact: bool | None = None,
    batch_rank: int | None = None,
) -> Any:
    """`dot_product_attention` with `batch_rank` axes for its B: by default, all the query's but
    three. `exact` keeps f32 products from TF32, and by default follows JAX's matmul precision."""
    check_implementation(implementation)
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
    edges = None if all(side is None for side in traced) else window.edges(offset, *traced)
    exact = _asks_for_exact_products() if exact is None else bool(exact)
    is_left_to_us = implementation is None and not return_residual
    known_scale = _known_scale(scale, query) if is_left_to_us else None
    static = left, right, exact, bool(return_residual), known_scale, implementation
    return _attend(x, edges, rank, *static)


def _with_rank(name: str, x: Any, rank: int) -> Any:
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


def _like_scores(name: str, x: Any, scores: arguments.Shape) -> Any:
    if x is not None and not arguments.broadcasts_to(np.shape(x), scores):
        raise ValueError(
            f"{_NAME}: {name} of shape {x.shape} does not broadcast to the scores, {scores}"
        )
    return _with_rank(name, x, len(scores))


def _mask(mask: Any, scores: arguments.Shape) -> Any:
    if mask is not None and mask.dtype != np.bool_:
        raise ValueError(f"{_NAME}: mask must be boolean; got dtype {mask.dtype}")
    return _like_scores("mask", mask, scores)


def _bias(bias: Any, scores: arguments.Shape, wide: np.dtype) -> Any:
    if (bias := _like_scores("bias", bias, scores)) is None:
        return None
    if dtypes.is_complex(bias.dtype):
        raise TypeError(f"{_NAME}: bias must be real; got dtype {bias.dtype}")
    return bias.astype(bias.dtype if bias.dtype in KERNEL_DTYPES else wide)


def _scale(scale: Any, query: Array, key: Array, scores: arguments.Shape) -> Array:
    wide, size = dtypes.arithmetic(query.dtype), query.shape[-1]
    if scale is None:
        scale = max(size, 1) ** -0.5 if isinstance(size, int) else jnp.asarray(size, wide) ** -0.5
    elif dtypes.is_complex(scale.dtype):
        raise ValueError(f"{_NAME}: scale must be real; got dtype {scale.dtype}")
    elif scale.size != 1:
        if scale.shape[-3:-2] == key.shape[-2:-1]:  # as in JAX, one for each key head
            scores = (*scores[:-3], key.shape[-2], *scores[-2:])
        return _like_scores("scale", scale.astype(wide), scores)
    return jnp.asarray(scale).astype(wide).reshape((1,) * query.ndim)


def _per_batch(x: Any, rank: int) -> Any:
    if x is None:
        return None
    return lax.broadcast_to_rank(jnp.expand_dims(x, (-3, -2, -1)).astype(np.int32), rank)


def _checked_lengths(name: str, x: Any, batch: arguments.Shape) -> Any:
    if x is not None and (x.dtype, x.shape) != (np.int32, batch):
        raise ValueError(f"{_NAME}: {name} must be int32 of shape {batch}; got {x.dtype} {x.shape}")
    return _per_batch(x, len(batch) + 3)


def _residual(statistics: Array, shift: Array | None, dtype: np.dtype) -> Array:
    """Each query's logsumexp. It is never -inf, so a softmax of residuals can merge several calls.
    A query with no key gets JAX's very low value, or the dtype's lowest if that is higher.

    `shift` is a bias that is the same for all of a query's keys. The statistics include its value
    but not its derivatives, so those are added here.
    """
    peak, total = statistics[..., 0], statistics[..., 1]
    if shift is not None:
        shift = keep(jnp.isfinite(shift), shift)[..., 0].astype(peak.dtype)
        peak += shift - lax.stop_gradient(shift)
    has_keys, lowest = total != 0, float(jnp.finfo(dtype).min)
    very_low = -0.7 * float(jnp.finfo(peak.dtype).max)
    residual = keep(has_keys, peak, very_low) + jnp.log(keep(has_keys, total, 1))
    return jnp.swapaxes(keep(~(residual < lowest), residual, lowest), -1, -2).astype(dtype)


@functools.partial(jax.jit, static_argnums=range(2, 9), inline=compat.INLINE_EARLY)
def _attend(x: Operands, edges: Any, rank: int, *static: Any) -> Any:
    left, right, exact, return_residual, known_scale, implementation = static
    x = jax.tree.map(jnp.asarray, x)
    query, key, value = (_with_rank(name, getattr(x, name), rank) for name in x._fields[:3])
    _check_heads(query, key, value)
    scores = x._replace(query=query, key=key).scores_shape()
    scale, mask = _scale(x.scale, query, key, scores), _mask(x.mask, scores)
    if edges is not None:
        mask = window.as_mask([_per_batch(edge, rank) for edge in edges], scores, mask)
    if lacking := ATTENTION.obstacle(False, query, key):
        refuse_kernels(implementation, lacking)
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
    params = {"left": left, "right": right, "exact": exact}
    if scale.size == 1:
        params |= {"known_scale": known_scale, "implementation": implementation}
        output, statistics = bind(ATTENTION, *operands, **params)
    else:
        refuse_kernels(implementation, "an array of scales")
        output, statistics = portable.attention(portable.cleaned(operands, **params), **params)
        output = journal.noted(output, _NAME, "there is no kernel for an array of scales")
    added = tuple(range(rank - x.query.ndim))
    if not return_residual:
        return lax.squeeze(output, added)
    residual = _residual(statistics, shift, output.dtype)
    return lax.squeeze(output, added), lax.squeeze(residual, added[: rank - 1])
