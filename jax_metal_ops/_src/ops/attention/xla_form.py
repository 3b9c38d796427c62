"""Attention and its derivatives in plain JAX, with the meaning that docs/ffi.md gives."""

import functools
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.numerics import fenced_sum, masked, minus_max, spread
from jax_metal_ops._src.typing import Size

from .family import AttentionParams, GradientOperands, GradientParams, Operands, T
from .window import LONGEST, OPEN, shifted


def _all_of(*conditions: Array | None) -> Array | None:
    given = [condition for condition in conditions if condition is not None]
    return functools.reduce(operator.and_, given) if given else None


def hides_no_row(x: Operands[T], params: AttentionParams) -> bool:
    """Tells whether each query is sure to see a key, and each key to be seen, ignoring the mask."""
    left, right = params.left, params.right
    if any(each is not None for each in (x.query_lengths, x.key_lengths, x.offsets)):
        return False
    queries, keys = x.scores_shape()[-2:]
    excess = keys - queries
    if not isinstance(excess, int) or 0 in (queries, keys):
        return left == right == OPEN
    return left >= max(0, -excess) and right >= max(0, excess)


def _filled(size: Size, lengths: Array | None) -> Array:
    """Counts the positions along an axis that are not padding."""
    return jnp.asarray(size, np.int32) if lengths is None else jnp.clip(lengths, 0, size)


class Visibility:
    """Finds what the lengths and the window hide.

    An answer is None if they are sure to hide nothing. The query positions `i` and the key
    positions `j` broadcast against the scores.
    """

    def __init__(self, x: Operands[Array], params: AttentionParams):
        shape = x.scores_shape()
        self.x, self.params, self.left, self.right = x, params, params.left, params.right
        self.queries, self.keys = shape[-2:]
        self.i = lax.broadcast_to_rank(lax.iota(np.int32, self.queries)[:, None], len(shape))
        self.j = lax.broadcast_to_rank(lax.iota(np.int32, self.keys), len(shape))

    def _reaches(self, least: Array, most: Array) -> Array | None:
        """Tells whether the window holds any `j - i` from `least` to `most`."""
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
        """Gives masks of the queries that see some key, and of the keys that some query sees."""
        if hides_no_row(self.x, self.params):
            return None, None
        queries = _filled(self.queries, self.x.query_lengths)
        keys = _filled(self.keys, self.x.key_lengths)
        some = (queries > 0) & (keys > 0) & (self.left + self.right >= 0)
        seeing: Any = _all_of(some, self.i < queries, self._reaches(-self.i, keys - 1 - self.i))
        seen: Any = _all_of(some, self.j < keys, self._reaches(self.j - queries + 1, self.j))
        return jnp.swapaxes(seeing, -2, -3), jnp.swapaxes(seen, -1, -3)


def unread_pairs(x: Operands[Array]) -> Array:
    """Stands in for the statistics or the query sums, where nothing will read them."""
    return jnp.zeros((*x.scores_shape()[:-1], 2), np.float32)


def cleaned(x: Operands[Array], params: AttentionParams) -> Operands[Array]:
    """Zeroes the hidden queries, keys and values. A NaN in one would survive a weight of zero."""
    seeing, seen = Visibility(x, params).rows()
    return x._replace(
        query=masked(seeing, x.query), key=masked(seen, x.key), value=masked(seen, x.value)
    )


class Groups(NamedTuple):
    """Lays the scores out as (batch..., key heads, queries, group, keys). XLA's products then need
    no transpose of them, and no key head is repeated."""

    key_heads: Size
    exact: bool

    def _split(self, x: Array, axis: int) -> Array:
        sizes = (1, 1) if x.shape[axis] == 1 else (self.key_heads, x.shape[axis] // self.key_heads)
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])

    def of_scores(self, x: Array) -> Array:
        """Converts an array from the layout (batch..., heads, queries, keys)."""
        return jnp.swapaxes(self._split(x, -3), -2, -3)

    def as_scores(self, x: Array) -> Array:
        return lax.collapse(jnp.swapaxes(x, -2, -3), x.ndim - 4, x.ndim - 2)

    def as_queries(self, x: Array) -> Array:
        return lax.collapse(jnp.swapaxes(x, -3, -4), x.ndim - 3, x.ndim - 1)

    def _product(self, formula: str, a: Array, b: Array) -> Array:
        precision = lax.Precision.HIGHEST if self.exact else lax.Precision.DEFAULT
        dtype = b.dtype if b.dtype.itemsize > 1 else dtypes.arithmetic(b.dtype)
        a, b, wide = a.astype(dtype), b.astype(dtype), dtypes.arithmetic(dtype)
        return jnp.einsum(formula, a, b, precision=precision, preferred_element_type=wide)

    def scores(self, queries: Array, keys: Array) -> Array:
        return self._product("...tkgh,...skh->...ktgs", self._split(queries, -2), keys)

    def over_keys(self, scores: Array, keys: Array) -> Array:
        return self._product("...ktgs,...skh->...ktgh", scores, keys)

    def over_queries(self, scores: Array, queries: Array) -> Array:
        return self._product("...ktgs,...tkgh->...skh", scores, self._split(queries, -2))


def weight_unit(key: Array) -> float:
    """Gives the factor that keeps a weighted sum of values finite: a power of two that is at most
    one over the number of keys. It is 1 for f16 and narrower floats, whose weights would
    underflow."""
    if key.dtype not in (np.float32, np.float64, jnp.bfloat16):
        return 1.0
    keys = key.shape[-3] if isinstance(key.shape[-3], int) else LONGEST
    return 2.0 ** -max(keys - 1, 0).bit_length()


class Softmax:
    """The softmax of the scores, in the layout of `Groups`.

    The probabilities are `terms / divisor`. As in the kernels, the terms are scaled down by `unit`,
    so that their weighted sum of finite values cannot overflow before it is divided.
    """

    def __init__(self, x: Operands[Array], params: AttentionParams):
        groups = self.groups = Groups(x.key.shape[-2], params.exact)
        shown = None if x.bias is None else x.bias != -np.inf
        live = _all_of(x.mask, shown, Visibility(x, params).pairs())
        self.live = None if live is None else groups.of_scores(live)
        z = groups.scores(x.query, x.key) * groups.of_scores(x.scale)
        if x.bias is not None:
            z += groups.of_scores(masked(shown, x.bias)).astype(z.dtype)
        # With -inf in place of this, jax_debug_infs would stop at a derivative.
        lowest = jnp.finfo(z.dtype).min
        z = masked(self.live, z, lowest)
        self.row_max = jnp.max(lax.stop_gradient(z), -1, keepdims=True, initial=lowest)
        self.unit = weight_unit(x.key)
        self.terms = masked(self.live, jnp.exp(minus_max(z, self.row_max)) * self.unit)
        self.total = fenced_sum(self.terms, -1, keepdims=True)
        self.has_keys = self.total != 0
        self.divisor = masked(self.has_keys, self.total, 1)

    def weighted(self, value: Array) -> Array:
        summed = self.groups.over_keys(self.terms, value)
        mean = summed / spread(self.divisor, summed)
        return self.groups.as_queries(masked(self.has_keys, mean)).astype(value.dtype)


def attention(x: Operands[Array], params: AttentionParams) -> list[Array]:
    softmax = Softmax(x, params)
    row_max = masked(softmax.has_keys, softmax.row_max, -np.inf)
    pairs = jnp.concatenate([row_max, softmax.total / softmax.unit], -1)
    return [softmax.weighted(cleaned(x, params).value), softmax.groups.as_scores(pairs)]


def differentiable(x: Operands[Array], params: AttentionParams) -> list[Array]:
    """Gives the output, and an array with the derivatives of each query's logsumexp."""
    x = cleaned(x, params)
    softmax = Softmax(x, params)
    return [softmax.weighted(x.value), softmax.groups.as_scores(jnp.log(softmax.divisor))]


def gradient(operands: GradientOperands[Array], params: GradientParams) -> list[Array]:
    """Computes the softmax again, and XLA shares that with the forward pass where it can.

    To differentiate this function, pass it `cleaned` operands.
    """
    x, _, _, cotangent, residual_cotangent = operands
    softmax = Softmax(x, params)
    seeing, seen = Visibility(x, params).rows()
    groups, dtype, wide = softmax.groups, x.query.dtype, x.scale.dtype
    # The probabilities of many keys, and their gradients, are too small for f16.
    query, key, value, cotangent = (
        each.astype(wide if dtype == np.float16 else dtype)
        for each in (*cleaned(x, params)[:3], masked(seeing, cotangent))
    )
    p = softmax.terms / spread(softmax.divisor, softmax.terms)
    dp = groups.scores(cotangent, value)
    d = fenced_sum(p * dp, -1, keepdims=True)
    if residual_cotangent is not None:
        d -= groups.of_scores(residual_cotangent)
    d = masked(softmax.has_keys, d)
    dz = masked(softmax.live, p * (dp - spread(d, dp)))
    unscaled = groups.as_queries(masked(softmax.has_keys, groups.over_keys(dz, key)))
    term = fenced_sum(unscaled * query.astype(wide), -1, keepdims=True)
    results = [
        (unscaled * x.scale).astype(dtype),
        masked(seen, groups.over_queries(dz, query) * x.scale).astype(dtype),
        masked(seen, groups.over_queries(p, cotangent)).astype(dtype),
        jnp.concatenate([groups.as_scores(d), jnp.swapaxes(term, -2, -3)], -1),
    ]
    if x.bias is not None and params.bias_summed_along is not None:
        summed = jnp.sum(groups.as_scores(dz), params.bias_summed_along, keepdims=True)
        results.append(summed.astype(x.bias.dtype))
    return results
