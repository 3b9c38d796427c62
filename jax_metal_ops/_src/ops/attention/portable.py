"""Attention and its derivatives in plain JAX, with the meaning that docs/ffi.md gives."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.core import sums
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.core.rounding import less_peak
from jax_metal_ops._src.dtypes import arithmetic
from jax_metal_ops._src.ops.attention.window import LONGEST, OPEN, shifted


class Operands(NamedTuple):
    """Those that both targets start with: arrays, their types or their tangents."""

    query: Any
    key: Any
    value: Any
    scale: Any
    bias: Any = None
    mask: Any = None
    query_lengths: Any = None
    key_lengths: Any = None
    offsets: Any = None

    def scores_shape(self) -> tuple[Any, ...]:
        *batch, queries, heads, _ = self.query.shape
        return (*batch, heads, queries, self.key.shape[-3])


def _all_of(*conditions: Array | None) -> Array | None:
    given = [condition for condition in conditions if condition is not None]
    return functools.reduce(operator.and_, given) if given else None


def hides_no_row(x: Operands, left: int, right: int) -> bool:
    """Whether it is known that, but for the mask, each query and each key is in a live pair."""
    if any(each is not None for each in (x.query_lengths, x.key_lengths, x.offsets)):
        return False
    queries, keys = x.scores_shape()[-2:]
    excess = keys - queries
    if not isinstance(excess, int) or 0 in (queries, keys):
        return left == right == OPEN
    return left >= max(0, -excess) and right >= max(0, excess)


class Visibility:
    """What the lengths and the window hide. Each answer is None if they are known to hide nothing.

    Until they are returned, its arrays broadcast against the scores.
    """

    def __init__(self, x: Operands, left: int, right: int):
        shape = x.scores_shape()
        self.x, self.left, self.right = x, left, right
        self.queries, self.keys = shape[-2:]
        self.i = lax.broadcast_to_rank(lax.iota(np.int32, self.queries)[:, None], len(shape))
        self.j = lax.broadcast_to_rank(lax.iota(np.int32, self.keys), len(shape))

    def _reaches(self, least: Any, most: Any) -> Array | None:
        """Whether the window holds any `j - i` from `least` to `most`."""
        offsets = np.int32(0) if self.x.offsets is None else self.x.offsets
        return _all_of(
            None if self.left == OPEN else most >= shifted(offsets, -self.left),
            None if self.right == OPEN else least <= shifted(offsets, self.right),
        )

    def pairs(self) -> Array | None:
        x = self.x
        return _all_of(
            self._reaches(self.j - self.i, self.j - self.i),
            None if x.query_lengths is None else self.i < x.query_lengths,
            None if x.key_lengths is None else self.j < x.key_lengths,
        )

    def rows(self) -> tuple[Array | None, Array | None]:
        """The queries that see a key, and the keys that a query sees, each shaped to suit those."""
        if hides_no_row(self.x, self.left, self.right):
            return None, None
        queries, keys = (
            jnp.asarray(size, np.int32) if lengths is None else jnp.clip(lengths, 0, size)
            for size, lengths in (
                (self.queries, self.x.query_lengths),
                (self.keys, self.x.key_lengths),
            )
        )
        some = (queries > 0) & (keys > 0) & (self.left + self.right >= 0)
        seeing: Any = _all_of(some, self.i < queries, self._reaches(-self.i, keys - 1 - self.i))
        seen: Any = _all_of(some, self.j < keys, self._reaches(self.j - queries + 1, self.j))
        return jnp.swapaxes(seeing, -2, -3), jnp.swapaxes(seen, -1, -3)


def unread_pairs(x: Operands) -> Array:
    """Stands in for the statistics or the query sums, where nothing will read them."""
    return jnp.zeros((*x.scores_shape()[:-1], 2), np.float32)


def cleaned(x: Operands, *, left: int, right: int, **_: Any) -> Operands:
    """With zeros in the hidden queries, keys and values, where 0 times NaN would spread."""
    seeing, seen = Visibility(x, left, right).rows()
    return x._replace(query=keep(seeing, x.query), key=keep(seen, x.key), value=keep(seen, x.value))


class Groups(NamedTuple):
    """Lays the scores out as (batch..., key heads, queries, group, keys). XLA's products then need
    no transpose of them, and no key head is repeated."""

    key_heads: Any
    exact: bool

    def _split(self, x: Array, axis: int) -> Array:
        sizes = (1, 1) if x.shape[axis] == 1 else (self.key_heads, x.shape[axis] // self.key_heads)
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])

    def of_scores(self, x: Any) -> Any:
        """From (batch..., heads, queries, keys)."""
        return None if x is None else jnp.swapaxes(self._split(x, -3), -2, -3)

    def as_scores(self, x: Array) -> Array:
        return lax.collapse(jnp.swapaxes(x, -2, -3), x.ndim - 4, x.ndim - 2)

    def as_queries(self, x: Array) -> Array:
        return lax.collapse(jnp.swapaxes(x, -3, -4), x.ndim - 3, x.ndim - 1)

    def _product(self, formula: str, a: Array, b: Array) -> Array:
        precision = lax.Precision.HIGHEST if self.exact else lax.Precision.DEFAULT
        dtype = b.dtype if b.dtype.itemsize > 1 else arithmetic(b.dtype)
        a, b, wide = a.astype(dtype), b.astype(dtype), arithmetic(dtype)
        return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=wide)

    def scores(self, queries: Array, keys: Array) -> Array:
        return self._product("...tkgh,...skh->...ktgs", self._split(queries, -2), keys)

    def over_keys(self, scores: Array, keys: Array) -> Array:
        return self._product("...ktgs,...skh->...ktgh", scores, keys)

    def over_queries(self, scores: Array, queries: Array) -> Array:
        return self._product("...ktgs,...tkgh->...skh", scores, self._split(queries, -2))


def weight_unit(key: Array) -> float:
    """The factor that keeps a weighted sum of values finite: a power of two that is at most one
    over the number of keys. It is 1 for f16 and narrower floats, whose weights would underflow."""
    if key.dtype not in (np.float32, np.float64, jnp.bfloat16):
        return 1.0
    keys = key.shape[-3] if isinstance(key.shape[-3], int) else LONGEST
    return 2.0 ** -max(keys - 1, 0).bit_length()


class Softmax:
    """Of the scores, in their `groups`. The probabilities are `terms / divisor`.

    As in the kernels, the terms are scaled down by `unit`, so that their weighted sum of finite
    values cannot overflow before it is divided.
    """

    def __init__(self, x: Operands, *, left: int, right: int, exact: bool, **_: Any):
        groups = self.groups = Groups(x.key.shape[-2], exact)
        shown = None if x.bias is None else x.bias != -np.inf
        self.live = groups.of_scores(_all_of(x.mask, shown, Visibility(x, left, right).pairs()))
        z = groups.scores(x.query, x.key) * groups.of_scores(x.scale)
        if x.bias is not None:
            z += groups.of_scores(keep(shown, x.bias)).astype(z.dtype)
        # With -inf in its place, jax_debug_infs would stop at a derivative.
        lowest = jnp.finfo(z.dtype).min
        z = keep(self.live, z, lowest)
        self.peak = jnp.max(lax.stop_gradient(z), -1, keepdims=True, initial=lowest)
        self.unit = weight_unit(x.key)
        self.terms = keep(self.live, jnp.exp(less_peak(z, self.peak)) * self.unit)
        self.total = sums.total(self.terms, -1, keepdims=True)
        self.has_keys = self.total != 0
        self.divisor = keep(self.has_keys, self.total, 1)

    def weighted(self, value: Array) -> Array:
        summed = self.groups.over_keys(self.terms, value)
        mean = summed / sums.spread(self.divisor, summed)
        return self.groups.as_queries(keep(self.has_keys, mean)).astype(value.dtype)


def attention(x: Operands, **params: Any) -> list[Array]:
    softmax = Softmax(x, **params)
    peak = keep(softmax.has_keys, softmax.peak, -np.inf)
    pairs = jnp.concatenate([peak, softmax.total / softmax.unit], -1)
    return [softmax.weighted(cleaned(x, **params).value), softmax.groups.as_scores(pairs)]


def differentiable(x: Operands, **params: Any) -> list[Array]:
    """The output, and an array with the derivatives of each query's logsumexp, (..., N, T, 1)."""
    x = cleaned(x, **params)
    softmax = Softmax(x, **params)
    return [softmax.weighted(x.value), softmax.groups.as_scores(jnp.log(softmax.divisor))]


def gradient(
    x: Operands,
    cotangent: Array,
    residual_cotangent: Array | None,
    *,
    has_bias_gradient: bool,
    summed: Sequence[int],
    **params: Any,
) -> list[Array]:
    """It finds the softmax anew, and XLA shares that with the forward pass where it can. To
    differentiate this, pass it `cleaned` operands."""
    softmax = Softmax(x, **params)
    seeing, seen = Visibility(x, params["left"], params["right"]).rows()
    groups, dtype, wide = softmax.groups, x.query.dtype, x.scale.dtype
    # The probabilities of many keys, and their gradients, are too small for f16.
    query, key, value, cotangent = (
        each.astype(wide if dtype == np.float16 else dtype)
        for each in (*cleaned(x, **params)[:3], keep(seeing, cotangent))
    )
    p = softmax.terms / sums.spread(softmax.divisor, softmax.terms)
    dp = groups.scores(cotangent, value)
    d = sums.total(p * dp, -1, keepdims=True)
    if residual_cotangent is not None:
        d -= groups.of_scores(residual_cotangent)
    d = keep(softmax.has_keys, d)
    dz = keep(softmax.live, p * (dp - sums.spread(d, dp)))
    unscaled = groups.as_queries(keep(softmax.has_keys, groups.over_keys(dz, key)))
    term = sums.total(unscaled * query.astype(wide), -1, keepdims=True)
    results = [
        (unscaled * x.scale).astype(dtype),
        keep(seen, groups.over_queries(dz, query) * x.scale).astype(dtype),
        keep(seen, groups.over_queries(p, cotangent)).astype(dtype),
        jnp.concatenate([groups.as_scores(d), jnp.swapaxes(term, -2, -3)], -1),
    ]
    if has_bias_gradient:
        results.append(jnp.sum(groups.as_scores(dz), summed, keepdims=True).astype(x.bias.dtype))
    return results
