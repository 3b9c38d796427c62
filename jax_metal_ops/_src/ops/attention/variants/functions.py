"""The user's score and mask functions, as attention's ops hold them.

What the functions need besides the score and the pair's positions lies in six operands, which
`Fields` lists. So the ops have the same operands whatever the functions are, and vmap and sharding
need no rule of their own.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import dtypes, formulas, primitives
from jax_metal_ops._src.formulas import SHARED, Formula, Place, Type, Unsupported, mapped
from jax_metal_ops._src.typing import Shape

# These operands make up the words of a query, those of a key, and the tables.
GROUPS = ("query_floats", "query_ints"), ("key_floats", "key_ints"), ("float_tables", "int_tables")
OF_QUERY, OF_KEY = 0, 1
# These are not operands. The kernels and the XLA form make them, and then read them like the
# fields.
POSITIONS = "query_position", "key_position"
# A primitive whose name starts with one of these may have a backward pass that the user wrote.
_OWN_BACKWARD = "custom_vjp", "call_hi_primitive"
Fields = dict[str, Array]  # It has those of the six operands that a call has.


def is_key(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def as_words(x: Array) -> Array:
    """Gives an input of the functions as floats or signed ints of at least 32 bits. True is -1."""
    if is_key(x.dtype):
        x = jax.random.key_data(x)
    elif dtypes.is_complex(x.dtype):
        x = jnp.stack([x.real, x.imag], -1)
    kind, size = "f" if dtypes.is_float(x.dtype) else "i", max(x.dtype.itemsize, 4)
    words = x.astype(f"{kind}{size}")
    return -words if x.dtype == np.bool_ else words


class Slot(NamedTuple):
    """Says where one input of the functions lies, along the last axis of an operand."""

    group: int
    operand: str
    start: int
    words: Type  # This is the type that `as_words` gives it.
    dtype: np.dtype
    key_impl: Hashable = None

    def read(self, fields: Fields) -> Array:
        """Takes the fields of one pair. This is the inverse of `as_words`."""
        x = lax.slice_in_dim(fields[self.operand], self.start, self.start + self.words.size)
        x = x.reshape(self.words.shape)
        if is_key(self.dtype):
            return jax.random.wrap_key_data(x.astype(np.uint32), impl=self.key_impl)
        return (lax.complex(x[..., 0], x[..., 1]) if dtypes.is_complex(self.dtype) else x).astype(
            self.dtype
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Functions:
    """Each formula takes the score, and then an input for each slot."""

    score: Formula | None = None
    mask: Formula | None = None
    slots: tuple[Slot, ...] = ()
    heads_share_mask: bool = True

    def __bool__(self) -> bool:
        return bool(self.score or self.mask)

    def __repr__(self) -> str:
        """This goes into the key of the compilation cache, so it must tell functions apart."""
        digests = [formula and formula.digest() for formula in (self.score, self.mask)]
        return f"Functions({digests}, {[slot[:3] for slot in self.slots]}, {self.heads_share_mask})"

    def width(self, operand: str) -> int:
        return sum(slot.words.size for slot in self.slots if slot.operand == operand)

    def kept(self, fields: Fields, grid: Shape) -> Array | None:
        """Evaluates the mask function in JAX, on fields that have the axes of this grid."""
        if (mask := self.mask) is None:
            return None

        def of_pair(*arrays: Array) -> list[Array]:
            own = dict(zip(fields, arrays, strict=True))
            return mask(np.zeros(*mask.input_types[0]), *(slot.read(own) for slot in self.slots))  # type: ignore[arg-type]

        return formulas.guarded(lambda *xs: mapped(of_pair, xs, grid), *fields.values())[0]

    def modified(self, scores: Array, live: Array | None, fields: Fields) -> Array:
        """Evaluates the score function in JAX. Its derivatives may be NaN where a pair is not live,
        so no cotangent passes from there to the scores or the fields."""
        score = self.score
        assert score is not None
        are_tables = [False, *(slot.group == SHARED for slot in self.slots)]

        def of_pair(z: Array, is_live: Array, *arrays: Array) -> list[Array]:
            own = dict(zip(fields, arrays, strict=True))
            inputs = [z, *(slot.read(own) for slot in self.slots)]
            return (
                score(*inputs)
                if live is None
                else formulas.shielded(score, is_live, inputs, are_tables)
            )

        every = jnp.ones((1,) * scores.ndim, np.bool_) if live is None else live
        return formulas.guarded(
            lambda *xs: mapped(of_pair, xs, scores.shape), scores, every, *fields.values()
        )[0]


def _with_derivatives(score: Formula, summed: Sequence[int]) -> Formula:
    """Adds the derivatives in the score and in the inputs with these numbers. The new score comes
    from the formula itself, since a rule of differentiation could round it in another way."""
    moved = [0, *summed]

    def pulled(cotangent: Array, *inputs: Array) -> list[Array]:
        of_moved = primitives.of_some(score, inputs, moved)
        return list(jax.vjp(of_moved, *(inputs[i] for i in moved))[1]([cotangent]))

    def results(*inputs: Array) -> list[Array]:
        [new] = score(*inputs)
        return [new, *pulled(jnp.ones_like(new), *inputs)]

    # The kernels multiply these derivatives by the real cotangent. That would be wrong for a
    # `custom_vjp` that is not linear, such as one that clips its cotangent.
    if any(node.name.startswith(_OWN_BACKWARD) for node, _ in score.all_nodes()):
        backward, _ = Formula.of(pulled, [*score.output_types, *score.input_types])
        if not formulas.is_linear(backward, 0):
            raise Unsupported("a custom_vjp that may not be linear in its cotangent")
    formula, gained = Formula.of(results, score.input_types)
    if gained:
        raise Unsupported("a rule of differentiation that closes over an array")
    return formula


@functools.lru_cache(maxsize=256)
def compiled(functions: Functions, sums: int = 0) -> dict[str, Any] | Unsupported:
    """Gives the functions' attributes of the custom call. `sums` counts a gradient's query sums."""
    if not functions:
        return {}
    most = native.max_attention_fields
    if any(sum(map(functions.width, names)) > most for names in GROUPS[:SHARED]):
        return Unsupported(f"functions that need more than {most} numbers of a query or a key")

    def place(slot: Slot) -> Place:
        if slot.group == SHARED:
            return Place(SHARED, slot.start)
        order = *GROUPS[slot.group], POSITIONS[slot.group]
        before = sum(map(functions.width, order[: order.index(slot.operand)]))
        own = dtypes.is_float(slot.dtype) if slot.operand in POSITIONS else slot.start
        return Place(slot.group, (slot.group == OF_KEY) + before + own)

    places = [Place(OF_KEY, 0), *map(place, functions.slots)]
    summed = [i for i, slot in enumerate(functions.slots, 1) if slot.operand == "query_floats"]
    attributes: dict[str, Any] = {"heads_share_mask": np.bool_(functions.heads_share_mask)}
    try:
        for name, formula in ("score_function", functions.score), ("mask_function", functions.mask):
            if formula and sums and name == "score_function":
                formula = _with_derivatives(formula, summed if sums > 2 else ())
            if formula:
                attributes[name] = formulas.compile_in_place(
                    formula, places, native.max_attention_steps
                )
    except Unsupported as error:
        return error
    return attributes
