"""Drop-ins for `jax.nn`, and a language model's loss and sampling."""

from collections.abc import Callable
from typing import Any, Literal

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_metal_ops._src.arguments import Axis
from jax_metal_ops._src.backends import Implementation
from jax_metal_ops._src.ops.attention import as_in_flax as _as_in_flax
from jax_metal_ops._src.ops.attention import dot_product as _dot_product
from jax_metal_ops._src.ops.loss import cross_entropy as _cross_entropy
from jax_metal_ops._src.ops.loss import linear as _linear
from jax_metal_ops._src.ops.reduce import normalizers as _normalizers
from jax_metal_ops._src.ops.sample import sampling as _sampling
from jax_metal_ops._src.ops.softmax import forward as _forward

__all__ = [
    "cross_entropy",
    "dot_product_attention",
    "flax_attention",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "sample",
    "softmax",
]


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    query_offset: ArrayLike | None = None,
    implementation: Implementation | Literal["cudnn"] | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, in one kernel that never stores the scores.

    A query that sees no key gives 0. Keys and values that the lengths, causality or the window hide
    from every query may hold anything, NaN included.

    Args:
      query: Floats of shape (B, T, N, H). A lower rank gets leading axes of size 1, here and below.
      key: (B, S, K, H), where K divides N. Query head n uses head `n // (N // K)`.
      value: As `key`.
      bias: Added to the scaled scores. It broadcasts to (B, N, T, S), and is differentiable. A
        bias of -inf hides its key, as a mask does.
      mask: Booleans that broadcast to (B, N, T, S), true where a query may see a key.
      scale: `1 / sqrt(H)` by default. It may be traced, and is differentiable. An array of scales
        broadcasts as a bias does, or has one for each key head, and takes no kernel.
      is_causal: Query i sees only the keys `j <= i`.
      query_seq_lengths: int32, (B,). Queries from there on are padding, and give 0.
      key_value_seq_lengths: int32, (B,). No query sees the keys from there on.
      local_window_size: With (left, right), query i sees only `i - left <= j <= i + right`. One
        integer stands for both.
      return_residual: Also return each query's logsumexp, (B, T, N). It is differentiable, and
        is very low but finite for a query that sees no key.
      query_offset: An integer, or (B,) of them, traced or not. For `is_causal` and the window,
        query i stands at `i + query_offset`. This is how to decode from a cache.
      implementation: One of `implementations()`, "cudnn" as in JAX, or None for the fastest.

    >>> import jax.numpy as jnp
    >>> query, cache = jnp.zeros((1, 1, 1)), jnp.array([1.0, 3.0, jnp.nan]).reshape(3, 1, 1)
    >>> print(dot_product_attention(query, cache, cache, is_causal=True, query_offset=1))
    [[[2.]]]
    """
    return _dot_product.dot_product_attention(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        return_residual=return_residual,
        query_offset=query_offset,
        implementation=implementation,
    )


def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    *,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """An `attention_fn` for the attention modules of Flax, both NNX and Linen.

    It takes the arguments of their two `dot_product_attention` functions, and gives their result.
    So any mask's nonzero entries count as true, and a query that sees no key gets the mean of the
    values. Dropout, sown weights and a caller's own products go to Flax's function.

    >>> import jax.numpy as jnp
    >>> x = jnp.array([1.0, 3.0]).reshape(2, 1, 1)
    >>> print(flax_attention(x, x, x, mask=jnp.array([[1.0, 0.0], [0.0, 0.0]])).ravel())
    [1. 2.]
    """
    # Linen passes only the keywords that it finds in this signature.
    options = _as_in_flax.Options(
        broadcast_dropout,
        dropout_rng,
        dropout_rate,
        deterministic,
        dtype,
        precision,
        module,
        promote_dtype,
        is_causal,
        force_fp32_for_softmax,
        einsum_dot_general,
        qk_attn_weights_einsum,
        attn_weights_value_einsum,
    )
    return _as_in_flax.attention(query, key, value, bias, mask, options, implementation)


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """`jax.nn.softmax` of `x * scale`, with the scale and the masks applied inside the kernel.

    Args:
      x: The logits. Integers are promoted to floats; f16 and bf16 are computed in f32.
      axis: The axis or axes that sum to 1, or None for all.
      where: Booleans that broadcast against `x`. Entries where it is false come out as 0.
      scale: A real scalar of any sign. It may be traced, and is differentiable.
      is_causal: Keep only the entries `[..., i, j]` with `j <= i`. Needs the last axis.
      implementation: One of `implementations()`, or None for the fastest that can run the call.

    >>> import jax.numpy as jnp
    >>> print(softmax(jnp.zeros((2, 2)), scale=0.125, is_causal=True))
    [[1.  0. ]
     [0.5 0.5]]
    """
    return _forward.SOFTMAX.apply(x, axis, where, scale, is_causal, implementation)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """`jax.nn.log_softmax`, with the arguments of `softmax`. Masked entries come out as -inf.

    >>> import jax.numpy as jnp
    >>> print(log_softmax(jnp.array([3.0, 5.0]), where=jnp.array([True, False])))
    [  0. -inf]
    """
    return _forward.LOG_SOFTMAX.apply(x, axis, where, scale, is_causal, implementation)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
) -> Any:
    """`jax.nn.logsumexp`: the logarithm of the sum of `b * exp(a)`, without overflow.

    Without `b` and `return_sign`, it reads `a` once. With `return_sign`, it returns the logarithm
    of the sum's magnitude, and the sum's sign.

    >>> import jax.numpy as jnp
    >>> print(logsumexp(jnp.array([1000.0, -jnp.inf])))
    1000.0
    """
    return _normalizers.LOGSUMEXP.apply(
        a, axis, None, keepdims, where, implementation, b, return_sign=bool(return_sign)
    )


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    implementation: Implementation | None = None,
) -> Array:
    """One loss for each row, as `optax.softmax_cross_entropy_with_integer_labels` gives it.

    It reads the logits once, and makes nothing of their size but the gradient.

    Args:
      logits: Pass half dtypes as they are. The loss is f32, or f64 for f64 logits.
      labels: Integers, with the shape of `logits` less `axis`, or one that broadcasts with it.
        A negative one counts from the end, and one that names no class gives NaN.
      axis: The axis of the classes.
      where: Booleans of the logits' rank, false for the classes to leave out of the softmax; or of
        the labels' shape, false for rows to leave out. A row with nothing left gives 0.
      ignore_index: A label that gives zero loss and zero gradient.
      label_smoothing: The share of the target, in [0, 1], that is spread over all classes.
      implementation: One of `implementations()`, or None for the fastest that can run the call.

    >>> import jax.numpy as jnp
    >>> print(cross_entropy(jnp.zeros((3, 2)), jnp.array([1, -100, 2]), ignore_index=-100).round(3))
    [0.693 0.      nan]
    """
    return _cross_entropy.cross_entropy(
        logits, labels, axis, where, ignore_index, label_smoothing, implementation
    )


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    implementation: Implementation | None = None,
) -> Array:
    """`cross_entropy(x @ w, labels)`, holding the logits of only a chunk of tokens at a time.

    Args:
      x: (..., width).
      w: (width, classes). Its gradient is summed in f32, whatever its dtype. If it is sharded,
        it is gathered.
      labels: Integers, with the shape of `x` less its last axis. A negative one counts from the
        end, and one that names no class gives NaN.
      ignore_index: A label that gives zero loss and zero gradient.
      label_smoothing: The share of the target, in [0, 1], that is spread over all classes.
      reduction: "mean" over the labels that are not ignored, or 0 if all are; "sum"; or "none" for
        each token's loss, whose gradient has to compute the logits again.
      implementation: One of `implementations()`, or None for the fastest that can run the call.

    >>> import jax.numpy as jnp
    >>> x, w, labels = jnp.ones((3, 8)), jnp.zeros((8, 2)), jnp.array([1, -100, 0])
    >>> print(f"{linear_cross_entropy(x, w, labels, ignore_index=-100):.3f}")
    0.693
    """
    return _linear.linear_cross_entropy(
        x, w, labels, ignore_index, label_smoothing, reduction, implementation
    )


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Draws one int32 index from each row of the last axis, with no sort.

    Temperature applies first, then top-k, top-p and min-p. Each may be traced, or one per row.
    Entries that tie at a cut-off are kept.

    Args:
      key: One key for all rows, each of which gets noise of its own. Or one key for each row, which
        then draws the same wherever it stands in a batch.
      logits: An entry of -inf is never drawn. A row with a NaN, or nothing to draw, gives -1.
      temperature: Divides the logits, and 0 gives the argmax.
      top_k: Keep only this many of the largest entries. 0 and -1 keep all.
      top_p: Keep the fewest largest entries whose mass reaches this share, in (0, 1].
      min_p: Keep the entries that are at least this share as likely as the likeliest, in [0, 1].
      implementation: One of `implementations()`, or None for the fastest that can run the call.

    >>> import jax, jax.numpy as jnp
    >>> print(sample(jax.random.key(0), jnp.log(jnp.array([0.1, 0.6, 0.3])), top_p=0.5))
    1
    """
    return _sampling.sample(key, logits, implementation, temperature, top_k, top_p, min_p)
