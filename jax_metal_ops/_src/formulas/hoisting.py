"""Splits off the parts of a formula that need not be computed for each element of a kernel.

Each input varies along some axes, and so does each value that is computed from it. A value that
varies along all the axes that the kernel loops over is *inner*. XLA computes the others once,
before the kernel, so any JAX code is allowed in them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.typing import Shape

from .graph import Formula, Node
from .grids import Varies, mapped, shape_along
from .rewriting import guarded

# A constant stays in the kernel if it is made by these alone, which the compiler works out itself.
_FOLDED = {
    *("constant", "iota", "broadcast_in_dim", "reshape", "squeeze", "slice", "concatenate"),
    *("convert_element_type", "add", "sub", "mul", "div", "neg", "eq", "ne", "lt", "select_n"),
}
_MOST_FOLDED = 256


class Hoisted(NamedTuple):
    inner: Formula  # Its inputs are values of the whole formula, which `Formula.giving` can make.
    varies: list[Varies]  # The axes along which each of those inputs varies.


def hoist(formula: Formula, inputs: Sequence[Varies], looped: Varies) -> Hoisted:
    varies = formula.variation(inputs)
    constants: set[int] = set()
    outer = list(formula.inputs)
    for node in formula.nodes:
        size = formula.types[node.results[0]].size if node.results else 0
        is_small = isinstance(size, int) and size <= _MOST_FOLDED
        if node.name in _FOLDED and is_small and constants.issuperset(node.operands):
            constants.update(node.results)
        elif node.name != "broadcast_in_dim" or not is_small:  # That would only repeat an input.
            outer += (i for i in node.results if not looped <= varies[i])
    inner = formula.giving(formula.outputs, outer)
    return Hoisted(inner, [varies[i] for i in inner.inputs])


def computed(
    formula: Formula,
    values: Sequence[int],
    operands: Sequence[Array],
    inputs: Sequence[Varies],
    grid: Shape,
) -> list[Array]:
    """Computes some values of a formula in JAX, each over the axes of the grid that it varies
    along."""
    arrays, varies = dict(zip(formula.inputs, operands, strict=True)), formula.variation(inputs)
    # Rows and columns are mapped apart, since devices may split both along one axis of a mesh.
    for axes in dict.fromkeys(varies[i] for i in values):
        if wanted := [i for i in values if varies[i] == axes and i not in arrays]:
            outer = formula.giving(wanted)
            own = [varies[i] for i in outer.inputs]
            compute = functools.partial(mapped, outer, grid=shape_along(grid, axes), varies=own)
            results = guarded(lambda *xs, f=compute: f(xs), *(arrays[i] for i in outer.inputs))
            arrays.update(zip(wanted, results, strict=True))
    return [arrays[i] for i in values]


def with_reciprocals(
    formula: Formula, inputs: Sequence[Varies], looped: Varies
) -> Callable[..., list[Array]]:
    """Multiplies by the reciprocal of a divisor that can be hoisted, or that divides a whole
    vector. XLA does the same with any divisor that is broadcast, so this is what JAX computes."""
    varies = formula.variation(inputs)

    def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        is_quotient = node.name == "div" and dtypes.is_float(operands[0].dtype)
        if is_quotient and looped <= varies[node.results[0]]:
            dividend, divisor = operands
            if len(divisor.shape) < len(dividend.shape) or not looped <= varies[node.operands[1]]:
                return [dividend * jnp.divide(1, divisor)]
        return node.bind(*operands)

    return lambda *arrays: formula.evaluate(arrays, apply)
