"""Attention's scores and their softmax, in a layout that suits XLA's matrix products."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.numerics import broadcastable, fenced_sum, masked, minus_max, spread
from jax_metal_ops._src.ops.attention.family import (
    AttentionParams,
    Operands,
)
from jax_metal_ops._src.ops.attention.variants import GROUPS, OF_KEY, POSITIONS, Fields, dropout
from jax_metal_ops._src.ops.attention.window import LONGEST
from jax_metal_ops._src.typing import Size

from .visibility import Visibility, all_of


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

    def of_fields(self, x: Operands[Array]) -> Fields:
        """Gives the functions' operands the axes of the scores, before that of their words."""
        given = {name: getattr(x, name) for names in GROUPS for name in names}
        return {
            name: each[..., None, None, :, :]
            if name in GROUPS[OF_KEY]
            else self.of_scores(each)[..., None, :]
            for name, each in given.items()
            if each is not None
        }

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
    """The softmax of the scores of the queries from `first` on, in the layout of `Groups`.

    The probabilities are `terms / divisor`. As in the kernels, the terms are scaled down by `unit`,
    so that their weighted sum of finite values cannot overflow before it is divided.
    """

    def __init__(self, x: Operands[Array], params: AttentionParams, first: Any):
        groups = self.groups = Groups(x.key.shape[-2], params.exact)
        visibility = Visibility(x, params, first)
        z = groups.scores(x.query, x.key) * groups.of_scores(x.scale)
        shown = None if x.bias is None else x.bias != -np.inf
        if x.bias is not None:
            z += groups.of_scores(masked(shown, x.bias)).astype(z.dtype)
        live = all_of(x.mask, shown, visibility.pairs())
        fields = groups.of_fields(x) | {
            name: groups.of_scores(position)[..., None]
            for name, position in zip(POSITIONS, (visibility.i, visibility.j), strict=True)
            if params.functions.width(name)
        }
        self.live = all_of(
            None if live is None else groups.of_scores(live), params.functions.kept(fields, z.shape)
        )
        if params.functions.score:
            z = self._modified(z, fields, params)
            self.live = all_of(self.live, z != -np.inf)
        self._normalize(
            z, None if x.sinks is None else groups.of_scores(x.sinks), weight_unit(x.key)
        )
        self.factors = None
        if x.dropout is not None:
            drawn = dropout.factors(
                x.dropout, x.dropout_starts, visibility.i, visibility.keys, params.dropout_bits
            )
            self.factors = groups.of_scores(drawn).astype(z.dtype)

    def _modified(self, z: Array, fields: Fields, params: AttentionParams) -> Array:
        """Applies the score function. For a gradient it also sets `self.pull_back`, which gives the
        cotangents of the scores and of any of the queries' floats that are summed."""
        live = self.live

        def modified(z: Array, floats: Fields) -> Array:
            return params.functions.modified(z, live, fields | floats)

        if not params.query_sums:
            return modified(z, {})
        floats = {}
        if params.query_sums > 2:
            zeros = jnp.zeros_like(z, fields["query_floats"].dtype, (*z.shape[:-1], 1, 1))
            floats["query_floats"] = broadcastable(fields["query_floats"] + zeros)
        z, self.pull_back = jax.vjp(modified, z, floats)
        return z

    def _normalize(self, z: Array, sinks: Array | None, unit: float) -> None:
        # With -inf in place of this, jax_debug_infs would stop at a derivative.
        lowest = jnp.finfo(z.dtype).min
        z = masked(self.live, z, lowest)
        self.row_max = jnp.max(lax.stop_gradient(z), -1, keepdims=True, initial=lowest)
        if sinks is not None:
            self.row_max = jnp.maximum(self.row_max, lax.stop_gradient(sinks))
        self.unit = unit
        self.terms = masked(self.live, jnp.exp(minus_max(z, self.row_max)) * unit)
        self.total = fenced_sum(self.terms, -1, keepdims=True)
        self.has_keys = self.total != 0
        if sinks is not None:
            self.total += jnp.exp(spread(sinks, self.total) - self.row_max) * unit
        self.has_total = self.total != 0
        self.divisor = masked(self.has_total, self.total, 1)

    def dropped(self, x: Array) -> Array:
        return x if self.factors is None else x * self.factors

    def weighted(self, value: Array) -> Array:
        summed = self.groups.over_keys(self.dropped(self.terms), value)
        mean = summed / spread(self.divisor, summed)
        return self.groups.as_queries(masked(self.has_keys, mean)).astype(value.dtype)
