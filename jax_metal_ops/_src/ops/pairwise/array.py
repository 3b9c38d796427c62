"""The array that `pairwise` gives, and its matrix products."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes, formulas, sharding
from jax_metal_ops._src.formulas import Type, Varies, shared
from jax_metal_ops._src.typing import ArrayLike, Choice, Shape

from . import primitive
from .grid import COLUMN, ROW, Pairs, combined, scores_in
from .lowering import Origin

MOST_RESULTS = 1024  # A formula may return an array of up to this many elements.
_MOST_WEIGHTS = 128  # A softmax multiplies at most this many columns of a matrix in one call.


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PairwiseArray:
    """An array with an entry for each pair of points, which is computed only as it is reduced.

    `pairwise` makes one. It is a pytree, so it passes through `jit` and `scan`. It never becomes an
    ordinary array, except through `to_array`.
    """

    _pairs: Pairs  # Half precision is widened to f32 in here.
    _shapes: tuple[Shape, ...]  # The operands must still have these shapes when they are used.
    dtype: np.dtype
    implementation: Choice

    is_pairwise = True
    __array_ufunc__ = None  # NumPy then leaves `u @ pairs` to this class.

    @property
    def shape(self) -> Shape:
        return (*self._pairs.grid, *self._pairs.entry.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "PairwiseArray":
        """The same array with its first two axes swapped. Any further axes stay where they are."""
        return wrapped(pairs_in(self).transposed(), self.dtype, self.implementation)

    def to_array(self) -> Array:
        """Computes and stores every entry, in plain JAX."""
        arguments.static_shape(self.shape)  # This refuses an array that is too large.
        return _to_array(self)

    def __matmul__(self, other: ArrayLike) -> Array:
        return _product(self, arguments.array("the operator @", other), False)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return _product(self, arguments.array("the operator @", other), True)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a pairwise array is not stored; its to_array() stores every pair")

    def __bool__(self) -> NoReturn:
        raise TypeError("a pairwise array has no truth value; reduce it with any() or all()")

    def __repr__(self) -> str:
        return f"PairwiseArray({self.dtype}[{', '.join(map(str, self.shape))}])"

    def tree_flatten(self) -> tuple[Sequence[Array], tuple[Any, ...]]:
        formula, operands, grid = self._pairs
        return operands, (formula, grid, self._shapes, self.dtype, self.implementation)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], operands: Sequence[Array]) -> "PairwiseArray":
        formula, grid, *rest = static
        return cls(Pairs(formula, tuple(operands), grid), *rest)


def wrapped(pairs: Pairs, dtype: np.dtype, implementation: Choice) -> PairwiseArray:
    return PairwiseArray(pairs, tuple(x.shape for x in pairs.operands), dtype, implementation)


def pairs_in(array: PairwiseArray) -> Pairs:
    if tuple(map(jnp.shape, array._pairs.operands)) != array._shapes:
        raise ValueError(
            "this pairwise array has been stacked or split, as by vmap, scan or shard_map; reduce "
            "it inside the function that makes it"
        )
    return array._pairs


def places(grid: Shape) -> list[Array]:
    """Gives two operands that number the rows and the columns."""
    rows, columns = grid
    return [lax.iota(np.int32, rows)[:, None], lax.iota(np.int32, columns)[None]]


def beside(name: str, x: Array | PairwiseArray, array: PairwiseArray) -> Pairs | Array:
    """Turns an argument that broadcasts against a pairwise array into a part for `combined`."""
    if not arguments.broadcasts_to(x.shape, array.shape):
        raise ValueError(f"{name} of shape {x.shape} must broadcast to the shape {array.shape}")
    grid, extra = array.shape[:2], (1,) * (array.ndim - x.ndim)
    if isinstance(x, PairwiseArray):
        if x.shape != array.shape:
            raise ValueError(f"{name} is a pairwise array, so it must have the shape {array.shape}")
        return pairs_in(x)
    x = jnp.reshape(x, (*extra, *x.shape))
    if 1 in x.shape[:2] or 0 in x.shape:
        return x
    return Pairs.of(lambda i, j: [x.at[i, j].get(mode="clip")], places(grid), grid)


def _points(name: str, tree: object) -> tuple[list[Array], Any]:
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, PairwiseArray))
    arrays = [jnp.asarray(arguments.array(f"pairwise's {name}", x)) for x in leaves]
    shapes = [x.shape for x in arrays]
    if not arrays or not all(shapes):
        raise ValueError(f"pairwise: {name} must hold arrays with a leading axis; got {shapes}")
    if any(shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(f"pairwise: the leading axes of {name} disagree: its shapes are {shapes}")
    if isinstance(count := shapes[0][0], int) and count >= 2**31:
        raise ValueError(f"pairwise: {name} has {count} points, and the limit is 2^31 - 1")
    return [sharding.split_only(x, [0]) for x in arrays], structure


def _result(value: object) -> Array:
    if not isinstance(value, Array | np.ndarray | np.generic | bool | int | float | complex):
        raise TypeError(f"pairwise: f must return one scalar or array; got {type(value).__name__}")
    result = jnp.asarray(value)
    if isinstance(size := math.prod(result.shape), int) and size > MOST_RESULTS:
        raise ValueError(
            f"pairwise: f's result of shape {result.shape} is too large; it may have up to "
            f"{MOST_RESULTS} elements"
        )
    return result


@arguments.allows_scalar_transfers
def pairwise(
    f: Callable[[Any, Any], ArrayLike], x: object, y: object, implementation: Choice
) -> PairwiseArray:
    arguments.check_implementation(implementation)
    if not callable(f):
        raise TypeError(f"pairwise: f must be a function of two points; got {type(f).__name__}")
    (xs, x_tree), (ys, y_tree) = _points("x", x), _points("y", y)

    def flat(*entries: Array) -> list[Array]:
        # In a shard_map, a point must have the varying axes of its set, as it would under vmap.
        typed = [compat.varying_alike(*pair)[0] for pair in zip(entries, (*xs, *ys), strict=True)]
        a, b = x_tree.unflatten(typed[: len(xs)]), y_tree.unflatten(typed[len(xs) :])
        return [_result(f(a, b))]

    formula, captured = formulas.traced(flat, [Type.of(each, 1) for each in (*xs, *ys)])
    return _on_grid(formula, implementation, xs, ys, captured)


@compat.inlined_jit(static_argnums=(0, 1))
def _on_grid(
    formula: formulas.Formula,
    implementation: Choice,
    xs: Sequence[Array],
    ys: Sequence[Array],
    captured: Sequence[ArrayLike],
) -> PairwiseArray:
    """Lays the points along the rows and the columns, and hoists what depends on one side alone."""
    dtype, grid = formula.output_types[0].dtype, (xs[0].shape[0], ys[0].shape[0])
    operands = [*(each[:, None] for each in xs), *(each[None] for each in ys)]
    operands += (shared(sharding.split_only(jnp.asarray(each), ()), 2) for each in captured)
    formula, operands = formulas.without_half_precision(formula, operands, 2)
    sides: list[Varies] = [frozenset({ROW})] * len(xs) + [frozenset({COLUMN})] * len(ys)
    sides += [frozenset()] * (len(operands) - len(sides))
    pairs = Pairs(formula, operands, grid).hoisted(sides)
    if formulas.is_half(pairs.entry.dtype):
        pairs = combined(formulas.widened, pairs)
    return wrapped(pairs, dtype, implementation)


@compat.inlined_jit()
def _to_array(array: PairwiseArray) -> Array:
    return pairs_in(array).to_array().astype(array.dtype)


@compat.inlined_jit(static_argnums=2)
def _product(array: PairwiseArray, other: ArrayLike, is_on_left: bool) -> Array:
    v, pairs = jnp.asarray(other), pairs_in(array)
    shapes = (v.shape, array.shape) if is_on_left else (array.shape, v.shape)
    if array.ndim != 2 or v.ndim not in (1, 2) or shapes[0][-1] != shapes[1][0]:
        raise ValueError(
            "the operator @ needs a pairwise array of scalars, and a vector or a matrix whose size "
            f"fits it; got shapes {shapes[0]} and {shapes[1]}"
        )
    if is_on_left:
        v, pairs = v.T, pairs.transposed()
    dtype = np.dtype(jnp.result_type(array.dtype, v))
    wide = np.dtype(np.int32) if dtype == np.bool_ else dtypes.arithmetic(dtype)
    # A softmax must round its scores as the pass that found their max did. So it keeps its dtype,
    # and it stays in a kernel by taking only as many columns of `v` at once as a kernel can.
    is_softmax = bool(scores_in(pairs.formula))
    if is_softmax and dtypes.is_float(wide):
        wide = pairs.entry.dtype
    pairs = combined(lambda entry: entry.astype(wide), pairs)
    parts = [sharding.split_only(v, [0]).astype(wide)[None]]
    if is_softmax and v.ndim == 2 and isinstance(v.shape[1], int):
        parts = jnp.split(parts[0], [*range(_MOST_WEIGHTS, v.shape[1], _MOST_WEIGHTS)], -1)
    origin = Origin(array.implementation, 0 if is_on_left else 1)
    sums = [primitive.weighted_sum(pairs, part, origin)[:, 0] for part in parts]
    product = jnp.concatenate(sums, -1).astype(dtype)
    return product.T if is_on_left else product
