"""The calls in which the kernels of attention beat XLA."""

import dataclasses

from jax_metal_ops._src.dispatch import Crossovers, at_least, fused_or_not, up_to

# A size is a number of multiply-adds, and a line's length is the multiply-adds of one head. The
# width is the number of queries. A few short heads leave most of a GPU idle, unless the kernel can
# split the keys, as it does in decoding.
ATTENTION = Crossovers(
    "attention",
    cpu=[
        fused_or_not("any", 2**16, lengths=at_least(200)),
        fused_or_not("small", 2**15, lengths=at_least(768)),
    ],
    cuda=[
        fused_or_not("any", 2**26, lengths=at_least(1024)),
        fused_or_not("heads", 2**20, lengths=at_least(1024), lines=at_least(32)),
        fused_or_not("decoding", 2**20, lengths=at_least(1024), widths=up_to(16)),
    ],
    metal={"attention": 2**27, "attention_gradient": 2**27},
)
# The CPU kernels evaluate a score or mask function over a whole strip of keys, so they lose to XLA
# when there are this many keys or fewer.
FEW_KEYS = 16
FUNCTION_OF_FEW_KEYS = dataclasses.replace(ATTENTION, cpu=())
