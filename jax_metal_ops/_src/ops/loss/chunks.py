"""The pass of `linear_cross_entropy` over the tokens, a chunk at a time.

The pass is a primitive, so that each device can cut its own tokens into chunks, and the devices add
up the weight's gradient only once. `w` has the shape (batch..., width, classes), and `x` has the
shape (batch..., tokens..., width). The other operands have one entry for each token. Only vmap
makes batch axes.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

from jax_metal_ops._src import arguments, compat, dtypes, primitives, sharding
from jax_metal_ops._src.numerics import masked
from jax_metal_ops._src.ops.reduce import Lines
from jax_metal_ops._src.typing import Aval, Choice, Context, Dims, Size, T, Value, Values

from .cross_entropy import of_classified
from .labels import IGNORED

# There is one flag each for x, w and the smoothing.
Flags = tuple[bool, ...]
NONE: Flags = (False, False, False)

_FEWEST_LOGITS = 2**24  # A chunk needs this many to keep a GPU busy.
_ENOUGH_TOKENS = 2048
_SYMBOLIC_CHUNKS = 8
_LARGEST_F16_SLOPE = 2.0**14
# On an NVIDIA GPU, products with a misaligned number of classes take three times as long.
_ALIGNED, _PADDED_TO, _PADDED_FROM = 8, 64, 512
# On a CPU, XLA multiplies half precision in f32, so narrow logits would cost two more casts.
_WIDENS_ON = ("cpu",)


class Options(NamedTuple):
    implementation: Choice
    precision: str | None  # JAX's default precision for matrix products, when the call was traced.
    smooths: bool
    wanted: Flags = NONE  # The pass gives these gradients.
    rescales: bool = True  # It scales an f16 gradient up to the top of that dtype's range.
    aligns: bool = False  # It pads the number of classes.
    widens: bool = False  # It casts the factors to f32.


def chosen(flags: Flags, values: Sequence[T]) -> list[T]:
    return [value for flag, value in zip(flags, values, strict=True) if flag]


def _cut(tokens: Size, width: Size, classes: Size) -> tuple[int, Size]:
    """Chooses the number of chunks, and their size. Each chunk adds to the whole of the weight's
    gradient, so it should have more tokens than the weight has rows."""
    if not arguments.is_static((tokens, width, classes)):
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
    """Pads the classes if that is faster, and then also gives a mask of the real ones."""
    classes = w.shape[1]
    is_large = isinstance(classes, int) and classes >= _PADDED_FROM
    if not (options.aligns and is_large and classes % _ALIGNED):
        return w, None
    w = jnp.pad(w, ((0, 0), (0, -classes % _PADDED_TO)))
    return w, lax.broadcasted_iota(np.int32, (1, w.shape[1]), 1) < classes


def _one_chunk(
    w: Array, mask: Array | None, options: Options, w_sum: Array, chunk: Sequence[Array]
) -> tuple[Array, list[Array]]:
    x, smoothing, labels, weights = chunk
    wants_x, wants_w, wants_smoothing = options.wanted
    counts = labels != IGNORED
    # A NaN in an ignored token would reach the weight's gradient.
    x = masked(counts[:, None], x).astype(w.dtype)

    def loss(logits: Array, amount: Array = smoothing) -> Array:
        lines = Lines(logits, mask, (1,), options.implementation)
        return of_classified(lines, labels, amount if options.smooths else None)

    if not any(options.wanted):
        return w_sum, [loss(x @ w)]
    scale: Array | int = 1
    if x.dtype == np.float16 and options.rescales:
        # Without a scale, most of a vocabulary's probabilities would be subnormal, or lost.
        largest = jnp.max(abs(weights), initial=2.0**-100, where=counts & jnp.isfinite(weights))
        scale = jnp.exp2(jnp.floor(jnp.log2(_LARGEST_F16_SLOPE / largest)))
    losses, pull_back = jax.vjp(loss, x @ w, *[smoothing] * wants_smoothing)
    slopes, *results = pull_back(weights * scale)
    if wants_x:
        results.insert(0, _product(slopes, w, (1, 1)))
    if wants_w:
        w_sum += _product(x, slopes, (0, 0)) / scale
    return w_sum, [losses, *(result / scale for result in results)]


def in_chunks(x: Array, w: Array, *per_token: Array, options: Options) -> list[Array]:
    """Gives the losses, and then the wanted gradients of their weighted sum, in f32 at least.

    `per_token` holds the smoothing, the labels and the weights.
    """
    if w.ndim > 2:
        return jax.vmap(functools.partial(in_chunks, options=options))(x, w, *per_token)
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
        step = functools.partial(_one_chunk, w, mask, options)
        w_sum, stacked = lax.scan(step, zeros if options.wanted[1] else None, chunks)
    results = list(map(joined, stacked))
    if w_sum is not None:
        results.insert(1 + options.wanted[0], w_sum[:, :classes])
    return results


def _types(x: Aval, w: Aval, smoothing: Aval, *_: Aval, options: Options) -> list[Aval]:
    types = [smoothing, *chosen(options.wanted, (x, w, smoothing))]
    types = [compat.on_the_mesh_of(aval, [x, w]) for aval in types]
    return [aval.update(dtype=smoothing.dtype, weak_type=False) for aval in types]


@compat.inlined_jit(static_argnames="options")
def as_written(*operands: Array, options: Options) -> list[Array]:
    """Calls `in_chunks`, on any mesh."""
    types = [compat.typeof(x) for x in operands]
    function = functools.partial(in_chunks, options=options)
    return sharding.with_auto_sharding(function, types, _types(*types, options=options))(*operands)


@functools.partial(jax.jit, static_argnames="options")
def _for_derivatives(*operands: Array, options: Options) -> list[Array]:
    """Nothing bounds a tangent, so a rescaled one could overflow."""
    return as_written(*operands, options=options._replace(rescales=False))


def _shardable(types: Sequence[Aval], options: Options) -> sharding.ShardableCall:
    x, w, per_token, *_ = types
    labels = tuple(f"tokens.{axis}" for axis in range(per_token.ndim))
    tokens = sharding.LabelledArray(per_token, labels)
    inputs = sharding.LabelledArray(x, (*labels, None))
    weight = sharding.LabelledArray(w, (*labels[: w.ndim - 2], None, None), is_summed=True)
    return sharding.ShardableCall(
        repr(("linear_cross_entropy", options)),
        [inputs, weight, tokens, tokens, tokens],
        [tokens, *chosen(options.wanted, (inputs, weight, tokens))],
        0,
        functools.partial(pass_p.bind, options=options),
        lambda _, *operands: in_chunks(*operands, options=options),
    )


def _lower(ctx: Context, *operands: Value, options: Options) -> Values:
    platforms = compat.platforms_of(ctx)
    options = options._replace(aligns=platforms == ("cuda",), widens=platforms == _WIDENS_ON)
    describe = functools.partial(_shardable, compat.operand_types(ctx), options)
    whole = mlir.lower_fun(functools.partial(as_written, options=options))
    lower = sharding.lowering_by_shard(ctx, describe) or functools.partial(whole, ctx)
    return sharding.pinned(ctx, lower(*operands))


def with_batch_axis(
    operands: Sequence[Array], dims: Dims, weights: Sequence[int], is_shared: bool = True
) -> tuple[list[Array], int]:
    """Gives all the operands vmap's axis, for a batching rule, and tells where that axis is.

    `weights` lists the operands that are shaped like `w`. If vmap maps none of them and `is_shared`
    is true, they stay as they are, and vmap's axis becomes another axis of tokens.
    """
    arrays = sharding.all_mapped(operands, dims)
    if not is_shared or any(dims[i] is not None for i in weights):
        return arrays, 0
    axis = operands[weights[0]].ndim - 2
    for i, x in enumerate(arrays):
        arrays[i] = operands[i] if i in weights else jnp.moveaxis(x, 0, axis)
    return arrays, axis


def _batch(
    operands: Sequence[Array], dims: Dims, *, options: Options
) -> tuple[list[Array], list[int]]:
    arrays, axis = with_batch_axis(operands, dims, [1], is_shared=not options.wanted[1])
    results = pass_p.bind(*arrays, options=options)
    return results, [axis] * len(results)


pass_p = primitives.define_primitive(
    "linear_cross_entropy_pass", as_written, _types, _batch, lower=_lower, multiple_results=True
)
primitives.differentiate_as_written(pass_p, _for_derivatives)
