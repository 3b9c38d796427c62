"""The linear loss's pass over the tokens, a chunk at a time, as a primitive.

It is one so that each device can cut its own tokens into chunks, and add its part of the weight's
gradient to the others' once. `w` is (batch..., width, classes), and `x` is (batch..., tokens...,
width). The rest have one entry for each token. vmap makes the batch axes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_metal_ops._src import compat, dtypes
from jax_metal_ops._src.backends import Choice
from jax_metal_ops._src.core import partitioning, placement, shards
from jax_metal_ops._src.core.derivatives import differentiate_as_written
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.ops.loss.cross_entropy import of_classified
from jax_metal_ops._src.ops.loss.labels import IGNORED

# For x, w and the smoothing.
Flags = tuple[bool, ...]
NONE: Flags = (False, False, False)

_FEWEST_LOGITS = 2**24  # in a chunk, to keep a GPU busy
_ENOUGH_TOKENS = 2048
_SYMBOLIC_CHUNKS = 8
_LARGEST_F16_SLOPE = 2.0**14
# On an NVIDIA GPU, products with a misaligned number of classes take three times as long.
_ALIGNED, _PADDED_TO, _PADDED_FROM = 8, 64, 512


class Options(NamedTuple):
    implementation: Choice
    precision: Any  # JAX's default for matrix products, where the call was traced
    smooths: bool
    rescales: bool = True  # an f16 gradient, to the top of that dtype's range
    aligns: bool = False  # the classes, by padding them
    widens: bool = False  # the factors, to f32


# On a CPU, XLA multiplies halves in f32, so half logits would cost two conversions more.
_FOR_PLATFORM: dict[str | None, Any] = {"cuda": {"aligns": True}, "cpu": {"widens": True}, None: {}}


def chosen(flags: Flags, values: Sequence[Any]) -> list[Any]:
    return [value for flag, value in zip(flags, values, strict=True) if flag]


def _cut(tokens: Any, width: Any, classes: Any) -> tuple[int, Any]:
    """The number of chunks, and their size. Each adds to the whole of the weight's gradient, so it
    should have more tokens than that has rows."""
    if not partitioning.is_static((tokens, width, classes)):
        return _SYMBOLIC_CHUNKS, -(-tokens // _SYMBOLIC_CHUNKS)
    most = max(min(2 * width, _ENOUGH_TOKENS), width, _FEWEST_LOGITS // classes, 1)
    if tokens <= most:
        return 1, tokens
    count = -(-tokens // most)
    return count, -(-tokens // (16 * count)) * 16


def _product(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    contracted = (axes[:1], axes[1:]), ((), ())
    return lax.dot_general(a, b, contracted, preferred_element_type=dtypes.arithmetic(a.dtype))


def _padded(w: Array, options: Options) -> tuple[Array, Array | None]:
    """With the mask of its true classes, if it has gained any."""
    classes = w.shape[1]
    is_large = isinstance(classes, int) and classes >= _PADDED_FROM
    if not (options.aligns and is_large and classes % _ALIGNED):
        return w, None
    w = jnp.pad(w, ((0, 0), (0, -classes % _PADDED_TO)))
    return w, lax.broadcasted_iota(np.int32, (1, w.shape[1]), 1) < classes


def _one_chunk(
    w: Array, mask: Any, options: Options, wanted: Flags, w_sum: Any, chunk: Sequence[Array]
) -> tuple[Any, list[Array]]:
    x, smoothing, labels, weights = chunk
    counts = labels != IGNORED
    # A NaN in an ignored token would reach the weight's gradient.
    x = keep(counts[:, None], x).astype(w.dtype)

    def loss(logits: Array, amount: Array = smoothing) -> Array:
        amounts = amount if options.smooths else None
        return of_classified(logits, mask, labels, amounts, 1, options.implementation)

    if not any(wanted):
        return w_sum, [loss(x @ w)]
    scale: Any = 1
    if x.dtype == np.float16 and options.rescales:
        # Unscaled, most of a vocabulary's probabilities would be subnormal, or lost.
        largest = jnp.max(abs(weights), initial=2.0**-100, where=counts & jnp.isfinite(weights))
        scale = jnp.exp2(jnp.floor(jnp.log2(_LARGEST_F16_SLOPE / largest)))
    losses, pull_back = jax.vjp(loss, x @ w, *[smoothing] * wanted[2])
    slopes, *results = pull_back(weights * scale)
    if wanted[0]:
        results.insert(0, _product(slopes, w, (1, 1)))
    if wanted[1]:
        w_sum += _product(x, slopes, (0, 0)) / scale
    return w_sum, [losses, *(result / scale for result in results)]


def in_chunks(
    x: Array, w: Array, *per_token: Array, options: Options, wanted: Flags
) -> list[Array]:
    """Takes the smoothing, labels and weights too. Gives the losses, and then the wanted gradients
    of their weighted sum, in f32 at least."""
    if w.ndim > 2:
        each = functools.partial(in_chunks, options=options, wanted=wanted)
        return jax.vmap(each)(x, w, *per_token)
    leading, tokens = x.shape[:-1], math.prod(x.shape[:-1])
    count, size = _cut(tokens, *w.shape)

    # A chunk takes every count-th token, so that where XLA splits them, each device has a share.
    def cut(v: Array, padding: int) -> Array:
        own = v.shape[len(leading) :]
        widths = [(0, count * size - tokens, 0), *((0, 0, 0) for _ in own)]
        v = lax.pad(v.reshape(tokens, *own), v.dtype.type(padding), widths)
        return v.reshape(size, count, *own).swapaxes(0, 1)

    def joined(v: Array) -> Array:
        own = v.shape[2:]
        return v.swapaxes(0, 1).reshape(count * size, *own)[:tokens].reshape((*leading, *own))

    chunks = list(map(cut, (x, *per_token), (0, 0, IGNORED, 0)))
    w = w.astype(dtypes.arithmetic(w.dtype)) if options.widens else w
    classes, (w, mask) = w.shape[1], _padded(w, options)
    zeros, _ = compat.varying_alike(jnp.zeros(w.shape, dtypes.arithmetic(w.dtype)), w)
    with jax.default_matmul_precision(options.precision):
        step = functools.partial(_one_chunk, w, mask, options, wanted)
        w_sum, stacked = lax.scan(step, zeros if wanted[1] else None, chunks)
    results = list(map(joined, stacked))
    if w_sum is not None:
        results.insert(1 + wanted[0], w_sum[:, :classes])
    return results


def _types(x: Any, w: Any, smoothing: Any, *_: Any, wanted: Flags, **__: Any) -> list[Any]:
    types = [smoothing, *chosen(wanted, (x, w, smoothing))]
    types = [compat.on_the_mesh_of(aval, [x, w]) for aval in types]
    return [aval.update(dtype=smoothing.dtype, weak_type=False) for aval in types]


@functools.partial(jax.jit, static_argnames=("options", "wanted"), inline=compat.INLINE_EARLY)
def as_written(*operands: Array, **params: Any) -> list[Array]:
    """`in_chunks`, on any mesh."""
    types = [compat.typeof(x) for x in operands]
    function = functools.partial(in_chunks, **params)
    return placement.untyped(function, types, _types(*types, **params))(*operands)


@functools.partial(jax.jit, static_argnames=("options", "wanted"))
def _for_derivatives(*operands: Array, options: Options, **params: Any) -> list[Array]:
    """Nothing bounds a tangent, so a rescaled one could overflow."""
    return as_written(*operands, options=options._replace(rescales=False), **params)


def _by_shard(ctx: Any, **params: Any) -> shards.Call:
    x, w, per_token, *_ = ctx.avals_in
    tokens = shards.Part(per_token.shape, tuple(range(per_token.ndim)))
    inputs = shards.Part(x.shape, (*tokens.ties, None))
    weight = shards.Part(w.shape, (*range(w.ndim - 2), None, None), is_summed=True)
    return shards.Call(
        repr(("linear_cross_entropy", sorted(params.items()))),
        x,
        True,
        [inputs, weight, tokens, tokens, tokens],
        [tokens, *chosen(params["wanted"], (inputs, weight, tokens))],
        functools.partial(pass_p.bind, **params),
        lambda _, *operands: in_chunks(*operands, **params),
    )


def _lower(platform: str | None, ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    params["options"] = params["options"]._replace(**_FOR_PLATFORM[platform])
    if shards.can_split(ctx) and (results := shards.lower(ctx, operands, _by_shard(ctx, **params))):
        return results
    return mlir.lower_fun(functools.partial(as_written, **params))(ctx, *operands)


def with_batch_axis(
    operands: Sequence[Array], dims: Sequence[Any], weights: Sequence[int], is_shared: bool = True
) -> tuple[list[Array], int]:
    """For a batching rule. `weights` tells which operands are like `w`. If vmap maps none of those
    and `is_shared`, its entries become more tokens. Also gives where its axis is."""
    arrays = placement.all_mapped(operands, dims)
    if not is_shared or any(dims[i] is not None for i in weights):
        return arrays, 0
    axis = operands[weights[0]].ndim - 2
    moved = [
        operands[i] if i in weights else jnp.moveaxis(x, 0, axis) for i, x in enumerate(arrays)
    ]
    return moved, axis


def _batch(operands: Sequence[Array], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    arrays, axis = with_batch_axis(operands, dims, [1], is_shared=not params["wanted"][1])
    results = pass_p.bind(*arrays, **params)
    return results, [axis] * len(results)


pass_p = Primitive("jax_metal_ops_linear_cross_entropy_pass")
pass_p.multiple_results = True
pass_p.def_impl(as_written)
pass_p.def_abstract_eval(_types)
batching.primitive_batchers[pass_p] = _batch
differentiate_as_written(pass_p, _for_derivatives)
compat.register_for_shard_map(pass_p)
compat.register_by_platform(pass_p, shards.pinning_results(_lower))
