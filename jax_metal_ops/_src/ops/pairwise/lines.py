"""The lines of a pairwise array that a public function reduces."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments
from jax_metal_ops._src.typing import Axes, Choice, Shape, Size

from . import primitive
from .array import PairwiseArray, beside, pairs_in
from .grid import Pairs, combined
from .lowering import Origin
from .ops import LineOp

Part = Pairs | Array


def checked(name: str, value: object) -> Array | PairwiseArray | None:
    return value if isinstance(value, PairwiseArray) else arguments.optional_array(name, value)


class Lines(NamedTuple):
    """A kernel reduces one of the two axes of pairs. Ordinary JAX then reduces the other axes."""

    array: PairwiseArray
    pairs: Pairs
    mask: Part | None
    axes: Axes
    implementation: Choice

    @classmethod
    def of(
        cls,
        name: str,
        array: PairwiseArray,
        axes: Axes,
        where: Array | PairwiseArray | None,
        implementation: Choice,
    ) -> "Lines":
        if not {0, 1}.intersection(axes):
            raise ValueError(
                f"{name} of a pairwise array must include axis 0 or 1; got axes {axes}. Reduce "
                "any other axis inside the formula"
            )
        if where is not None and where.dtype != np.bool_:
            raise ValueError(
                f"{name}: where must be None or a boolean array; got dtype {where.dtype}"
            )
        mask = None if where is None else beside(f"{name}: where", where, array)
        return cls(array, pairs_in(array), mask, axes, implementation or array.implementation)

    @property
    def axis(self) -> int:
        """The axis that the kernel reduces."""
        return 1 if 1 in self.axes else 0

    @property
    def other_axes(self) -> Axes:
        return tuple(axis for axis in self.axes if axis != self.axis)

    @property
    def length(self) -> Size:
        return math.prod(self.array.shape[axis] for axis in self.axes)

    @property
    def kept_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.array.shape))

    def map(self, function: Callable[..., Array], *parts: Part) -> "Lines":
        return self._replace(pairs=combined(function, self.pairs, *parts))

    def filled(self, value: object) -> "Lines":
        """Puts this value in place of the entries that the mask hides."""
        if self.mask is None:
            return self
        return self.map(lambda x, mask: jnp.where(mask, x, np.array(value, x.dtype)), self.mask)

    def of_mask(self, dtype: np.dtype) -> "Lines":
        """Gives lines that hold 1 for each live entry, and 0 for the others."""
        return self.map(lambda x: jnp.ones(x.shape, dtype)).filled(0)

    @property
    def origin(self) -> Origin:
        return Origin(self.implementation, self.axis)

    def _oriented(self, function: Callable[[Pairs], Sequence[Array]]) -> list[Array]:
        if self.axis == 1:
            return list(function(self.pairs))
        return [jnp.swapaxes(x, 0, 1) for x in function(self.pairs.transposed())]

    def run(self, op: LineOp) -> list[Array]:
        return self._oriented(lambda pairs: primitive.bind(op, pairs, self.origin))

    def partial_sums(self) -> Array:
        return self._oriented(lambda x: [primitive.weighted_sum(x, None, self.origin)])[0]

    def finished(self, x: Array, keepdims: bool) -> Array:
        return x if keepdims else lax.squeeze(x, self.axes)
