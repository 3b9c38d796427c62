"""Traces the user's `score_mod` and `mask_mod`, and turns them into `Functions` and their fields.

XLA computes whatever does not depend on both the query and the key, once, before the kernel. The
indices of the batch and the head are such values too, so each shard of a sharded call is simply
given its global indices. The kernels know the positions, which are never sharded.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import compat, dtypes, formulas, sharding
from jax_metal_ops._src.formulas import SHARED, Formula, Type, Varies, shared, variation
from jax_metal_ops._src.typing import Shape

from .functions import (
    GROUPS,
    OF_KEY,
    OF_QUERY,
    POSITIONS,
    Fields,
    Functions,
    Slot,
    as_words,
    is_key,
)

_BATCH, _HEAD, _QUERY, _KEY = range(-4, 0)
_PAIR = frozenset({_QUERY, _KEY})
_SCALAR = Type((), np.dtype(np.int32))
_LARGEST_FIELD = 8  # A larger array that is the same for all queries and keys is read as a table.
_PARAMETERS = {
    "score_mod": ("score", "batch", "head", "i", "j"),
    "mask_mod": ("batch", "head", "i", "j"),
}


class Traced(NamedTuple):
    """The formula takes the score, the four indices and the captured arrays. It gives the new
    score, and whether the pair is kept, whether or not the user has given a function for each."""

    formula: Formula
    has_score: bool
    has_mask: bool


def _called(name: str, function: Callable[..., Any], *inputs: Array) -> Array:
    wanted, kind = ("one float", "f") if name == "score_mod" else ("one boolean", "b")
    complaint = f"dot_product_attention: {name} must"
    try:
        inspect.signature(function).bind(*inputs)
    except TypeError:
        raise TypeError(
            f"{complaint} be a function of ({', '.join(_PARAMETERS[name])}); got {function!r}"
        ) from None
    except ValueError:  # Some functions that are not written in Python have no signature.
        pass
    try:
        result = function(*inputs)
    except Exception as error:
        error.add_note(f"This was raised by {name}, whose arguments are traced scalars.")
        if type(error).__name__ == "ShardingTypeError":  # JAX's class for this error is private.
            error.add_note("To index a sharded array there, replicate it with `reshard` first.")
        raise
    if not isinstance(result, Array | np.ndarray | np.generic | bool | int | float):
        raise TypeError(f"{complaint} return {wanted}; got {type(result).__name__}")
    x = jnp.asarray(result)
    if x.shape or ("f" if dtypes.is_float(x.dtype) else x.dtype.kind) != kind:
        raise TypeError(f"{complaint} return {wanted}; got {x.dtype} of shape {x.shape}")
    return x


def trace(score_mod: Any, mask_mod: Any, query: Array) -> tuple[Traced, list[Array]]:
    """Traces both functions together, and also gives the arrays that they close over."""
    is_wide = jnp.result_type(query) == np.float64
    dtype = np.dtype(np.float64 if is_wide else np.float32)

    def both(score: Array, *indices: Array) -> list[Array]:
        # In a shard_map, the score must have the query's varying axes, as it would in plain JAX.
        score, _ = compat.varying_alike(score, query)
        if score_mod is not None:
            score = _called("score_mod", score_mod, score, *indices).astype(dtype)
        return [
            score,
            jnp.asarray(True) if mask_mod is None else _called("mask_mod", mask_mod, *indices),
        ]

    formula, captured = formulas.traced(both, [Type((), dtype), *[_SCALAR] * 4])
    return Traced(formula, score_mod is not None, mask_mod is not None), captured


def _indices(scores: Shape, offsets: Array | None) -> list[Array]:
    b, h, i, j = (
        lax.iota(np.int32, size).reshape([size if axis == own else 1 for axis in range(4)])
        for own, size in enumerate(scores)
    )
    return [b, h, i if offsets is None else i + sharding.split_only(offsets, ()), j]


def _in_kernel(axes: Varies) -> Varies:
    """A tile's rows may have several heads, so a kernel tells heads apart just as it does
    queries."""
    return (axes | {_QUERY} if _HEAD in axes else axes) & _PAIR


def _positions(formula: Formula, has_offsets: bool) -> dict[int, Slot]:
    """Finds the values of a formula that are a query's or a key's position, as an int or an f32."""
    groups = {formula.inputs[4]: OF_KEY} | ({} if has_offsets else {formula.inputs[3]: OF_QUERY})
    groups |= {
        node.results[0]: groups[node.operands[0]]
        for node in formula.nodes
        if node.name == "convert_element_type"
        and node.operands[0] in groups
        and formula.types[node.results[0]].dtype in (np.int32, np.float32)
    }
    return {
        i: Slot(group, POSITIONS[group], 0, _SCALAR, formula.types[i].dtype)
        for i, group in groups.items()
    }


def _packed(arrays: Sequence[Array], varies: Sequence[Varies]) -> tuple[tuple[Slot, ...], Fields]:
    slots, parts = [], dict[str, list[Array]]()
    for x, axes in zip(arrays, varies, strict=True):
        words = as_words(x)
        entry = Type.of(words, 4)
        is_table = not axes & _PAIR and not (
            isinstance(entry.size, int) and entry.size <= _LARGEST_FIELD
        )
        group = OF_KEY if _KEY in axes else SHARED if is_table else OF_QUERY
        impl = jax.random.key_impl(x) if is_key(x.dtype) else None
        slot = Slot(group, GROUPS[group][not dtypes.is_float(words.dtype)], 0, entry, x.dtype, impl)
        own = parts.setdefault(slot.operand, [])
        slots.append(slot._replace(start=sum(part.shape[-1] for part in own)))
        positions = words.shape[3 if group == OF_KEY else 2]
        own.append(words.reshape(*words.shape[:2], positions, entry.size))

    def joined(own: list[Array]) -> Array:
        leading = jnp.broadcast_shapes(*(x.shape[:3] for x in own))
        return jnp.concatenate([jnp.broadcast_to(x, (*leading, x.shape[3])) for x in own], -1)

    return tuple(slots), {name: joined(own) for name, own in parts.items()}


def split(
    traced: Traced,
    captured: Sequence[Array],
    scores: Shape,
    offsets: Array | None,
    shift: Array | None,
) -> tuple[Functions, Fields]:
    """Computes the fields for scores of this shape. `shift` has a value for each query, which is
    added to its scores before the score function sees them."""
    formula, has_score, has_mask = traced
    dtype = formula.input_types[0].dtype
    operands = [jnp.zeros((1,) * 4, dtype), *_indices(scores, offsets)]
    operands += (shared(sharding.split_only(x, ()), 4) for x in captured)
    formula, operands = formulas.without_half_precision(formula, operands, 4)
    bounds = {place: size for place, size in enumerate(scores, 1) if place != 3 or offsets is None}
    formula = formulas.with_early_casts(formula, bounds)
    varies = [frozenset(range(-4, 0)), *(frozenset({axis}) for axis in range(-4, 0))]
    varies[3] |= variation(operands[3], 4)
    varies += [frozenset()] * (len(operands) - len(varies))
    function = formulas.with_reciprocals(formula, [*map(_in_kernel, varies)], _PAIR)
    if shift is not None:
        operands.append(sharding.split_only(shift, ()).astype(dtype))
        varies.append(variation(shift, 4))

    def shifted(score: Array, *rest: Array) -> list[Array]:
        return function(score, *rest) if shift is None else function(score + rest[-1], *rest[:-1])

    formula, gained = Formula.of(shifted, [Type.of(x, 4) for x in operands])
    operands += (shared(x, 4) for x in gained)
    varies += [frozenset()] * len(gained)

    inner, _ = formulas.hoist(formula, [*map(_in_kernel, varies)], _PAIR)
    known = _positions(formula, offsets is not None)
    positions = {i: known[i] for i in inner.inputs if i in known}
    values = [i for i in inner.inputs if i != formula.inputs[0] and i not in known]
    axes = formula.variation(varies)
    arrays = formulas.computed(formula, values, operands, varies, scores)
    # What only the mask function takes has no derivative, so no pass need look for one.
    scored = inner.giving(inner.outputs[:1]).inputs
    arrays = [
        x if i in scored else lax.stop_gradient(x) for i, x in zip(values, arrays, strict=True)
    ]
    slots, fields = _packed(arrays, [axes[i] for i in values])
    taken = [formula.inputs[0], *values, *positions]
    score, mask = (inner.giving([i]).taking(taken) for i in inner.outputs)
    has_score |= shift is not None
    return Functions(
        score if has_score else None,
        mask if has_mask else None,
        (*slots, *positions.values()),
        _HEAD not in axes[inner.outputs[1]],
    ), fields
