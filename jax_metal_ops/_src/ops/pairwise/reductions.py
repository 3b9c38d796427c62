"""The public reductions of a pairwise array. Each gives what it would for the stored array."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes, formulas, numerics, sharding
from jax_metal_ops._src.ops import reduce
from jax_metal_ops._src.ops import top_k as stored_top_k
from jax_metal_ops._src.typing import ArrayLike, Axis, Choice, Size

from . import normalizers
from .array import PairwiseArray
from .lines import Lines, checked
from .ops import Max, TopK


def _dtype_from(function: Callable[..., Array], lines: Lines, **options: object) -> np.dtype:
    stand_in = jax.ShapeDtypeStruct((1,), lines.array.dtype)
    return jax.eval_shape(functools.partial(function, **options), stand_in).dtype


def _total(lines: Lines, dtype: np.dtype) -> Array:
    """Sums the entries as values of `dtype`, but gives f32 for half precision."""
    wide = dtypes.arithmetic(dtype)
    sums = lines.map(lambda x: x.astype(wide)).filled(0).partial_sums()
    return numerics.fenced(jnp.sum(sums, lines.other_axes, wide, keepdims=True))


def _sum(lines: Lines, initial: Array | None, **options: object) -> Array:
    dtype = _dtype_from(jnp.sum, lines, **options)
    total = _any_or_all(lines, least=False) if dtype == np.bool_ else _total(lines, dtype)
    return reduce.with_initial(total, initial, jnp.add).astype(dtype)


def _mean(lines: Lines, **options: object) -> Array:
    dtype = _dtype_from(jnp.mean, lines, **options)
    wide = dtypes.arithmetic(dtypes.inexact(dtype))
    length = float(lines.length) if isinstance(lines.length, int) else lines.length
    count = jnp.asarray(length, wide) if lines.mask is None else _total(lines.of_mask(wide), wide)
    return (_total(lines, wide) / count).astype(dtype)


def _any_or_all(lines: Lines, *, least: bool) -> Array:
    """Counts the entries that decide the result. A float cannot wrap around to 0."""
    deciding = lines.map(lambda x: (x == 0) if least else (x != 0))
    found = _total(deciding, np.dtype(np.float32)) > 0
    return ~found if least else found


def _as_keys(x: Array, dtype: np.dtype, least: bool) -> Array:
    """Gives floats or signed integers, whose largest stands for the entry that is sought.

    Half precision is rounded here, because that decides which entries tie.
    """
    if dtypes.is_float(dtype):
        x = x if x.dtype == dtype else formulas.rounded_to(x, dtype)
        return -x if least else x
    if dtypes.is_complex(dtype):
        raise TypeError(f"the entries of a pairwise array of {dtype} have no order")
    signed = np.dtype(f"i{max(dtype.itemsize, 4)}")
    x = x.astype(signed) ^ _sign_flip(dtype, signed)
    return ~x if least else x


def _from_keys(keys: Array, dtype: np.dtype, least: bool) -> Array:
    if dtypes.is_float(dtype):
        return (-keys if least else keys).astype(dtype)
    return ((~keys if least else keys) ^ _sign_flip(dtype, keys.dtype)).astype(dtype)


def _sign_flip(dtype: np.dtype, signed: np.dtype) -> np.ndarray:
    is_too_wide = dtype.kind == "u" and dtype.itemsize == signed.itemsize
    return np.array(np.iinfo(signed).min if is_too_wide else 0, signed)


def _best_keys(lines: Lines, least: bool) -> tuple[Array, Array]:
    """Runs the kernel, with the worst value of the dtype in place of each hidden entry."""
    dtype = lines.array.dtype
    filled = lines.filled(dtypes.extreme(dtype, highest=least))
    keys, positions = filled.map(lambda x: _as_keys(x, dtype, least)).run(Max())
    return keys, positions


def _extremum(lines: Lines, initial: Array | None, *, least: bool) -> Array:
    dtype, name = lines.array.dtype, "min" if least else "max"
    reduce.check_has_identity(name, initial, lines.mask is not None, lines.length == 0)
    if lines.length == 0:
        best = jnp.full(lines.kept_shape, dtypes.extreme(dtype, highest=least))
    else:
        keys, _ = _best_keys(lines, least)
        best = _from_keys(numerics.best(keys, None, lines.other_axes), dtype, least)
    return reduce.with_initial(best, initial, lax.min if least else lax.max)


def _with_index(lines: Lines, *, least: bool, name: str) -> tuple[Array, Array]:
    dtype, shape = lines.array.dtype, lines.array.shape
    index_dtype = reduce.index_dtype(name, dtype, lines.length)
    keys, positions = _best_keys(lines, least)
    if lines.mask is not None:
        # If a line's best value is the worst there is, its first live entry wins.
        is_live, first = lines.of_mask(np.dtype(np.float32)).run(Max())
        is_worst = _from_keys(keys, dtype, least) == dtypes.extreme(dtype, highest=least)
        positions = jnp.where(is_worst, numerics.masked(is_live > 0, first, -1), positions)
    positions = positions.astype(index_dtype)
    if not lines.other_axes:
        return _from_keys(keys, dtype, least), positions

    flat = jnp.zeros_like(positions)
    for axis in lines.axes:
        place = (
            positions if axis == lines.axis else lax.broadcasted_iota(index_dtype, keys.shape, axis)
        )
        flat = flat * shape[axis] + place
    best = numerics.best(keys, None, lines.other_axes)
    wins = ((keys == best) | (keys != keys)) & (positions >= 0)
    # Read as unsigned, -1 comes after every real index.
    first = jnp.min(
        dtypes.bits_of(numerics.masked(wins, flat, -1)), lines.other_axes, keepdims=True
    )
    return _from_keys(best, dtype, least), first.view(index_dtype)


def _position(lines: Lines, *, least: bool, name: str) -> Array:
    return _with_index(lines, least=least, name=name)[1]


_FUNCTIONS: dict[reduce.Reduction, Callable[..., Any]] = {
    reduce.SUM: _sum,
    reduce.MEAN: _mean,
    reduce.LOGSUMEXP: normalizers.logsumexp,
    reduce.ANY: functools.partial(_any_or_all, least=False),
    reduce.ALL: functools.partial(_any_or_all, least=True),
    reduce.MAX: functools.partial(_extremum, least=False),
    reduce.MIN: functools.partial(_extremum, least=True),
    reduce.ARGMAX: functools.partial(_position, least=False, name="argmax"),
    reduce.ARGMIN: functools.partial(_position, least=True, name="argmin"),
    reduce.MAX_WITH_INDEX: functools.partial(_with_index, least=False, name="max_with_index"),
    reduce.MIN_WITH_INDEX: functools.partial(_with_index, least=True, name="min_with_index"),
}


@dataclasses.dataclass(frozen=True)
class _OfPairs:
    """Stands in for an ordinary reduction, whose `apply` has the same arguments."""

    stored: reduce.Reduction

    def apply(
        self,
        a: Any,
        axis: Axis,
        out: None,
        keepdims: bool | None,
        where: ArrayLike | PairwiseArray | None,
        implementation: Choice,
        *operands: ArrayLike | None,
        out_sharding: sharding.OutSharding = None,
        reduction_order: object = None,
        **options: object,
    ) -> Any:
        name = self.stored.name
        if out is not None or reduction_order is not None or compat.partial_axes(out_sharding):
            raise NotImplementedError(
                f"{name} of a pairwise array takes no out, reduction_order or unreduced result"
            )
        arguments.check_implementation(implementation)
        axes = arguments.resolve_axes(arguments.static_axis(axis), a.ndim, self.stored.axis_error)
        static = axes, bool(keepdims), implementation, *options.items()
        arrays = [checked(name, x) for x in (where, *operands)]
        return sharding.placed(self._apply(static, a, *arrays), out_sharding)

    @compat.inlined_jit(static_argnums=(0, 1))
    def _apply(self, static: tuple[Any, ...], *arrays: object) -> Any:
        axes, keepdims, implementation, *options = static
        a, where, *operands = jax.tree.map(jnp.asarray, arrays)
        lines = Lines.of(self.stored.name, a, axes, where, implementation)
        results = _FUNCTIONS[self.stored](lines, *operands, **dict(options))
        return jax.tree.map(lambda x: lines.finished(x, keepdims), results)


def suiting(reduction: reduce.Reduction, a: object) -> Any:
    """Gives the reduction itself, or its stand-in if `a` is a pairwise array."""
    return _OfPairs(reduction) if isinstance(a, PairwiseArray) else reduction


def top_k(
    operand: PairwiseArray, k: Size, axis: int, implementation: Choice
) -> tuple[Array, Array]:
    arguments.check_implementation(implementation)
    k = k if jax.export.is_symbolic_dim(k) else arguments.static_integer("top_k: k", k)
    axis = arguments.static_integer("top_k: axis", axis)
    return _top_k(operand, k, *arguments.resolve_axes((axis,), operand.ndim), implementation)


@compat.inlined_jit(static_argnums=(1, 2, 3))
def _top_k(x: PairwiseArray, k: Size, axis: int, implementation: Choice) -> tuple[Array, Array]:
    lines = Lines.of("top_k", x, (axis,), None, implementation)
    stored_top_k.check_k(k, x.shape[axis])
    keys, positions = lines.map(lambda entry: _as_keys(entry, x.dtype, False)).run(TopK(k))
    return _from_keys(keys, x.dtype, False), positions
