"""Drop-ins for `jax.nn`, and a language model's loss and sampling."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jax_metal_ops._src.core.arguments import Axis
from jax_metal_ops._src.core.implementations import Implementation
from jax_metal_ops._src.ops.loss import cross_entropy as _cross_entropy
from jax_metal_ops._src.ops.reduce import normalizers as _normalizers
from jax_metal_ops._src.ops.sample import sampling as _sampling
from jax_metal_ops._src.ops.softmax import forward as _forward

__all__ = ["cross_entropy", "log_softmax", "logsumexp", "sample", "softmax"]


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
    *,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    implementation: Implementation | None = None,
) -> Array:
    """One loss for each row, as `optax.softmax_cross_entropy_with_integer_labels` gives it.

    It reads the logits once, and makes nothing of their size but the gradient.

    Args:
      logits: Pass half dtypes as they are. The loss is f32, or f64 for f64 logits.
      labels: Integers, with the shape of `logits` less `axis`. One that names no class gives NaN.
      axis: The axis of the classes.
      ignore_index: A label that gives zero loss and zero gradient.
      label_smoothing: The share of the target, in [0, 1], that is spread over all classes.
      implementation: One of `implementations()`, or None for the fastest that can run the call.

    >>> import jax.numpy as jnp
    >>> print(cross_entropy(jnp.zeros((3, 2)), jnp.array([1, -100, 2]), ignore_index=-100).round(3))
    [0.693 0.      nan]
    """
    return _cross_entropy.cross_entropy(
        logits, labels, axis, ignore_index, label_smoothing, implementation
    )


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Draws one int32 index from each row of the last axis, with no sort.

    Temperature applies first, then top-k, then top-p. Entries that tie at a cut-off are kept.

    Args:
      key: One key for all rows. Each row has noise of its own.
      logits: An entry of -inf is never drawn. A row with a NaN, or nothing to draw, gives -1.
      temperature: Divides the logits, and 0 gives the argmax. It may be traced, or one per row.
      top_k: Keep only this many of the largest entries.
      top_p: Keep the fewest largest entries whose mass reaches this share, in (0, 1]. It may be
        traced, or one per row.
      implementation: One of `implementations()`, or None for the fastest that can run the call.

    >>> import jax, jax.numpy as jnp
    >>> print(sample(jax.random.key(0), jnp.log(jnp.array([0.1, 0.6, 0.3])), top_p=0.5))
    1
    """
    return _sampling.sample(key, logits, temperature, top_k, top_p, implementation)
