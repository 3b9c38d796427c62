"""The calls in which the pairwise kernels beat the XLA form."""

import math

from jax_metal_ops._src import dispatch, formulas
from jax_metal_ops._src.dispatch import Crossovers, fused_or_not, up_to

from .grid import Pairs
from .ops import PairwiseOp, TopK

# A size is a number of pairs. A line's length is the most features in one dot product of the
# formula, which XLA turns into a matrix product.
PAIRWISE = Crossovers(
    "pairwise",
    cpu=[fused_or_not("any", 2**6, lengths=up_to(32), selected=up_to(64))],
    cuda=[fused_or_not("any", 2**16, lengths=up_to(32), selected=up_to(32))],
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
    return dispatch.Work(
        PAIRWISE,
        pairs.entry.dtype,
        math.prod(pairs.grid),
        length=max(_longest_dot_product(pairs.formula), 1),
        selected=op.k if isinstance(op, TopK) else 1,
        unit="pairs",
        metal_unit="instructions",
    )
