"""The calls in which the pairwise kernels beat the XLA form."""

import math

from jax_metal_ops._src import dispatch, formulas
from jax_metal_ops._src.dispatch import Crossovers, fused_or_not, up_to
from jax_metal_ops._src.formulas import shape_along

from .grid import BOTH, Pairs, scores_in
from .ops import PairwiseOp, Statistics, TopK

_MOST_PRODUCTS_ON_CPU = 12
# A thread on Apple's GPUs has 128 registers, which a wider row and its gradient would overflow.
_WIDEST_ON_METAL = 64

# A size is a number of pairs. A line's length is the most features in one dot product of the
# formula, which XLA turns into a matrix product. The width is that of the formula's widest vector.
PAIRWISE = Crossovers(
    "pairwise",
    cpu=[fused_or_not("any", 2**10, lengths=up_to(_MOST_PRODUCTS_ON_CPU), selected=up_to(64))],
    cuda=[
        fused_or_not("any", 3 * 2**20, lengths=up_to(64), widths=up_to(128), selected=up_to(1)),
        fused_or_not("top_k", 2**18, lengths=up_to(64), widths=up_to(128), selected=range(2, 33)),
    ],
    metal=dict.fromkeys(
        ("pairwise_sum", "pairwise_statistics", "pairwise_max", "pairwise_top_k"), 2**27
    ),
)


def _longest_dot_product(formula: formulas.Formula) -> int:
    products = (
        types[node.operands[0]] for node, types in formula.all_nodes() if node.name == "dot_general"
    )
    return max((each.size for each in products), default=1)


def work(op: PairwiseOp, pairs: Pairs) -> dispatch.Work:
    """A formula that subtracts a max is judged by the part whose max it is. It then runs where that
    max was found, and so rounds that part in the same way."""
    formula, grid = pairs.formula, pairs.grid
    if scores := scores_in(formula):
        varies = op.variation(pairs)
        formula, grid = (
            formula.giving(scores),
            shape_along(grid, BOTH.union(*map(varies.__getitem__, scores))),
        )
    return dispatch.Work(
        PAIRWISE,
        pairs.entry.dtype,
        math.prod(grid),
        length=max(_longest_dot_product(formula), 1),
        width=op.largest_for_each_pair(pairs, formula),
        selected=op.k if isinstance(op, TopK) else 1,
        unit="pairs",
        metal_unit="instructions",
    )


def suits_metal(op: PairwiseOp, pairs: Pairs) -> bool:
    """Tells whether the default may choose Metal, if the call is large enough.

    One pass of a softmax may be large enough when another is not. The CPU kernels must then be the
    ones to take that other pass, since they round as Metal does, and XLA does not.
    """
    measured = work(op, pairs)
    is_softmax = isinstance(op, Statistics) or bool(scores_in(pairs.formula))
    is_for_xla = is_softmax and measured.length > _MOST_PRODUCTS_ON_CPU
    return max(measured.width, measured.length) <= _WIDEST_ON_METAL and not is_for_xla
