"""The primitive behind the pairwise ops, with its rules for vmap and for derivatives.

JAX differentiates the formula, and a derivative is then another sum over the same grid. So there
are derivatives of any order, and none of them stores anything for each pair.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src import compat, dtypes, formulas, numerics, primitives, sharding
from jax_metal_ops._src.formulas import Formula, Function, Type, variation
from jax_metal_ops._src.typing import Aval, Dims, Tangent, Tangents

from . import lowering, selected
from .grid import COLUMN, Pairs, combined
from .lowering import Call, Origin
from .ops import IntegerSum, LineOp, PairwiseOp, Result, Statistics, Sum

# A larger captured array gets its gradient from a call of its own, which XLA will probably take.
_SMALL_ENTRY = 16


def bind(op: PairwiseOp, pairs: Pairs, origin: Origin) -> list[Array]:
    if not pairs.operands:  # A primitive needs an operand, to be part of the program at all.
        unused = jnp.zeros((1,) * pairs.rank, np.int32)
        pairs = Pairs(pairs.formula.with_unused_input(Type((), unused.dtype)), [unused], pairs.grid)
    call = Call(op, pairs.formula, pairs.grid, origin)
    labels = [lowering.labels(x.shape, pairs.rank) for x in pairs.operands]
    operands = compat.varying_alike(*sharding.sharded_by_label(pairs.operands, labels))
    return _pairwise_p.bind(*operands, call=call)


def weighted_sum(pairs: Pairs, weights: Array | None, origin: Origin) -> Array:
    """Sums along the columns. If there are weights, the formula must give scalars."""
    if not dtypes.is_inexact(pairs.entry.dtype):
        terms = pairs if weights is None else combined(jnp.multiply, pairs, weights)
        return bind(IntegerSum(), terms, origin)[0]
    operands = [*pairs.operands, *([] if weights is None else [weights])]
    entry = pairs.entry if weights is None else Type.of(weights, pairs.rank)

    def linear(*entries: Array) -> list[Array]:
        [value], u = pairs.formula(*entries[: len(pairs.operands)]), entries[-1]
        if weights is None:
            return [jnp.sum(u * value)]
        return [value * jnp.dot(u.ravel(), entries[-2].ravel(), precision="highest")]

    slot = Result(frozenset(range(-pairs.rank, COLUMN)), entry)
    return bind(Sum((slot,)), Pairs.of(linear, operands, pairs.grid, [entry]), origin)[0]


def _result_types(*avals: Aval, call: Call) -> list[Aval]:
    """Each result is sharded along the grid as the operands are."""
    rank, pairs = len(call.grid), call.pairs(avals)
    specs = [compat.explicit_spec(aval)[:rank] for aval in avals]
    splits = [next(filter(None, along), None) for along in zip(*specs, strict=True)]
    like = compat.on_the_mesh_of(avals[0], avals)
    types = []
    for shape, (varies, entry) in zip(call.op.shapes(pairs), call.op.results(pairs), strict=True):
        spec = [split if axis in varies else None for axis, split in enumerate(splits, -rank)]
        spec = [None if split in spec[:i] else split for i, split in enumerate(spec)]
        types.append(compat.retyped(like, spec, shape=shape, dtype=entry.dtype, weak_type=False))
    return types


@functools.lru_cache(maxsize=256)
def _jitted(call: Call) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(_pairwise_p.bind, call=call))


def _evaluate(*operands: Array, call: Call) -> list[Array]:
    return primitives.run_eagerly(_jitted(call), operands, call.op.name, 0)


def _batch(arrays: Sequence[Array], dims: Dims, *, call: Call) -> tuple[list[Array], list[int]]:
    mapped = list(zip(arrays, dims, strict=True))
    grid = next(x.shape[d] for x, d in mapped if d is not None), *call.grid
    operands = [x[None] if d is None else jnp.moveaxis(x, d, 0) for x, d in mapped]
    op = call.op
    if isinstance(op, Sum):
        op = Sum(tuple(slot._replace(varies=slot.varies | {-len(grid)}) for slot in op.slots))
    results = bind(op, Pairs(call.formula, operands, grid), call.origin)
    return results, [0] * len(results)


def _tangent_of(formula: Formula, moved: Sequence[int], count: int) -> Function:
    """Gives a function of `count` operands, the tangents of those that move, and any slots."""

    def tangent(*entries: Array) -> Sequence[Array]:
        dots = dict(zip(moved, entries[count:], strict=False))
        primals = [*entries[:count], *entries[count + len(moved) :]]
        return primitives.jvp_in_some(formula, primals, [dots.get(i) for i in range(len(primals))])

    return tangent


def _jvp(
    primals: Sequence[Array], tangents: Tangents, *, call: Call
) -> tuple[list[Array], list[Tangent]]:
    results = _pairwise_p.bind(*primals, call=call)
    op, pairs, origin = call.op, call.pairs(primals), call.origin._replace(is_derivative=True)
    dots: list[Tangent] = list(map(primitives.zero_tangent, results))
    optional = list(map(primitives.nonzero, tangents))
    moved = {i: dot for i, dot in enumerate(optional) if dot is not None}
    if not moved or not dtypes.is_inexact(pairs.entry.dtype):
        return results, dots
    tangent = _tangent_of(pairs.formula, list(moved), len(primals))
    operands = [*primals, *moved.values()]
    if isinstance(op, Sum):
        linear = Pairs.of(tangent, operands, pairs.grid, [slot.entry for slot in op.slots])
        found = dict(enumerate(bind(op, linear, origin)))
    elif isinstance(op, Statistics):
        shift = numerics.finite(lax.stop_gradient(results[0]))
        terms = combined(_weighted, pairs, shift, Pairs.of(tangent, operands, pairs.grid))
        found = {1: weighted_sum(terms, None, origin)}
    else:
        assert isinstance(op, LineOp)
        found = {0: selected.tangent(pairs, optional, results[1], compat.typeof(results[0]))}
    for i, dot in found.items():
        dots[i] = sharding.sharded_as(dot, compat.typeof(results[i]))
    return results, dots


def _weighted(x: Array, shift: Array, dot: Array) -> Array:
    return jnp.exp(formulas.below_max(x, shift)) * dot


def _transpose(
    cotangents: Tangents, *arrays: Array | ad.UndefinedPrimal, call: Call
) -> list[Array | None]:
    if not isinstance(call.op, Sum):
        raise NotImplementedError(f"{call.op.name} has no transpose; use jax.vjp")
    unknown = {i: x.aval for i, x in enumerate(arrays) if isinstance(x, ad.UndefinedPrimal)}
    known = {i: x for i, x in enumerate(arrays) if not isinstance(x, ad.UndefinedPrimal)}
    optional = enumerate(map(primitives.nonzero, cotangents), len(arrays))
    given = {i: x for i, x in optional if x is not None}
    pulled: dict[int, Array] = {}
    for wanted in _gradient_groups(unknown, len(call.grid)) if given else ():
        slots = {
            i: Result(variation(unknown[i], len(call.grid)), call.formula.input_types[i])
            for i in wanted
        }
        pairs = _traded(call, known, given, slots)
        results = bind(Sum(tuple(slots.values())), pairs, call.origin._replace(is_derivative=True))
        pulled |= {
            i: sharding.sharded_as(x, unknown[i]) for i, x in zip(wanted, results, strict=True)
        }
    return [pulled.get(i) for i in range(len(arrays))]


def _gradient_groups(unknown: dict[int, Aval], rank: int) -> list[list[int]]:
    def is_table(aval: Aval) -> bool:
        size = Type.of(aval, rank).size
        is_shared = aval.shape[rank - 2 : rank] == (1, 1)
        return is_shared and not (isinstance(size, int) and size <= _SMALL_ENTRY)

    groups = (
        [i for i, aval in unknown.items() if is_table(aval) == each] for each in (False, True)
    )
    return list(filter(None, groups))


def _traded(
    call: Call, known: dict[int, Array], cotangents: dict[int, Array], slots: dict[int, Result]
) -> Pairs:
    """Gives the same formula, with cotangents in its old slots, and some operands as its new slots.

    The keys are places among the formula's inputs. The other inputs are linear ones that are zero.
    """
    operands, types = known | cotangents, call.formula.input_types
    old_slots = range(len(types) - len(call.op.results(call.pairs(()))), len(types))
    entry_types = [slot.entry for slot in slots.values()]

    def linear(*values: Array) -> Sequence[Array]:
        given = dict(zip([*operands, *slots], values, strict=True))
        entries = [given[i] if i in given else jnp.zeros(*each) for i, each in enumerate(types)]
        if all(i in given for i in old_slots):
            return call.formula(*entries)
        # The derivative in the slots that have cotangents leaves out the others' terms, whose zeros
        # could otherwise turn an infinity into NaN.
        dots = [given[i] if i in cotangents else None for i in range(len(types))]
        return primitives.jvp_in_some(call.formula, entries, dots)

    pairs = Pairs.of(linear, list(operands.values()), call.grid, entry_types)
    if not any(node.name in ("custom_lin", "cond") for node, _ in pairs.formula.all_nodes()):
        return pairs
    # These must be transposed before anything else is done to them. The tangent of a `custom_vjp`
    # function allows nothing else, and a `cond` cannot be transposed once vmap has mapped it.
    terms, count = Sum(tuple(slots.values())).terms(pairs), len(pairs.operands)

    def transposed(*entries: Array) -> list[Array]:
        products = zip(terms(*entries[:count]), entries[count:], strict=True)
        return [functools.reduce(jnp.add, (jnp.sum(term * slot) for term, slot in products))]

    return Pairs.of(transposed, pairs.operands, call.grid, entry_types)


_pairwise_p = primitives.define_primitive(
    "pairs",
    _evaluate,
    _result_types,
    _batch,
    _transpose,
    lower=lowering.lower,
    multiple_results=True,
)
primitives.define_jvp(_pairwise_p, _jvp)
