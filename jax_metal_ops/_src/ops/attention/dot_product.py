"""Checks those of attention's arguments that must be read before `assemble` is traced.

Other front ends, such as the one for Flax, call `attend`, which takes any number of batch axes.
"""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dispatch, dtypes, primitives
from jax_metal_ops._src.typing import Choice

from . import window
from .assembly import Extras, Given, assemble
from .family import AttentionParams, Operands
from .variants import Dropout, dropout, tracing

_NAME = "dot_product_attention"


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


def _residual_dtype(dtype: Given, query: Given) -> np.dtype:
    if dtype is None:
        return jnp.result_type(query)
    try:
        if dtypes.is_float(resolved := arguments.static_dtype(dtype, float)):
            return resolved
    except TypeError:
        pass
    raise TypeError(f"{_NAME}: residual_dtype must be a dtype of real floats; got {dtype!r}")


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


@arguments.allows_scalar_transfers
def dot_product_attention(implementation: Choice, **given: Given) -> Given:
    """Takes all the arguments of the public function, by name. It hands a call that names "cudnn"
    to JAX's own function, and any other to `attend`."""
    drawn = dropout.checked(given.pop("dropout_rate"), given.pop("dropout_key"))
    if not (isinstance(implementation, str) and implementation == "cudnn"):
        return attend(**given, drawn=drawn, implementation=implementation, batch_rank=1)
    names = "query_offset", "score_mod", "mask_mod", "sinks", "residual_dtype"
    for name, x in {"dropout_rate": drawn, **{name: given.pop(name) for name in names}}.items():
        if x is not None:
            raise ValueError(f"{_NAME}: implementation 'cudnn' does not take {name}")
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
    score_mod: Given = None,
    mask_mod: Given = None,
    sinks: Given = None,
    drawn: Dropout | None = None,
    residual_dtype: Given = None,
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
        _optional("sinks", sinks),
    )
    edges = window.edges(offset, *traced)
    exact = _asks_for_exact_products() if exact is None else bool(exact)
    traced_functions, captured = None, list[Array]()
    if score_mod is not None or mask_mod is not None:
        traced_functions, captured = tracing.trace(score_mod, mask_mod, query)
    extras = Extras(edges, window.as_int32(offset) if traced_functions else None, captured, drawn)
    is_plain = (
        not traced_functions
        and sinks is None
        and drawn is None
        and np.shape(value)[-1:] == np.shape(key)[-1:]
    )
    is_left_to_us = implementation is None and not return_residual and is_plain
    known_scale = _known_scale(scale, query) if is_left_to_us else None
    params = AttentionParams(
        implementation=implementation, left=left, right=right, exact=exact, known_scale=known_scale
    )
    residual = _residual_dtype(residual_dtype, query)
    return assemble(
        x, extras, traced_functions, rank, residual if return_residual else None, params
    )
