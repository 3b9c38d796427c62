"""The calls in which the kernels of softmax beat XLA."""

from jax_metal_ops._src.dispatch import Crossover, Crossovers, at_least, fused_or_not, up_to
from jax_metal_ops._src.dispatch.crossovers import COLUMNS, HALF, HUGE, ROWS
from jax_metal_ops._src.ops.reduce import FEW_WIDE_ROWS

# On the CPU, XLA takes a softmax between two matrix products one tile at a time. A kernel needs
# whole arrays instead. From this size, every call may map those afresh and pay for the page faults.
_LARGE = 2**21
_ROWS = (
    fused_or_not("rows", 2**12, lengths=at_least(256), widths=ROWS),
    fused_or_not("guarded", 2**12, lengths=up_to(255), unguarded=False),
)
_ON_CPU = (
    fused_or_not("short", 2**13, lengths=up_to(15), widths=ROWS),
    fused_or_not("columns", 2**13, lengths=at_least(9), widths=COLUMNS),
    fused_or_not("flat", 2**13, lengths=up_to(8), widths=COLUMNS),
    fused_or_not("narrow", 2**13, widths=range(2, 5)),
    FEW_WIDE_ROWS,
)
# On a GPU, XLA writes tall columns in half precision out as f32 between its passes.
_TALL = Crossover("tall", 2**14, lengths=at_least(2049), widths=COLUMNS, dtypes=HALF, reread=False)
_STRIDED = Crossover("strided", 2**16, lengths=range(6, 16385), widths=COLUMNS, reread=False)

SOFTMAX = Crossovers(
    "softmax",
    cpu=[
        Crossover("stored", 2**12, after_product=_LARGE),
        fused_or_not("halves", 2**12, dtypes=HALF, after_product=_LARGE),
        *(row._replace(after_product=_LARGE) for row in _ROWS),
        *_ON_CPU,
    ],
    cuda=[
        Crossover("halves", 2**15, lengths=at_least(16385), widths=ROWS, dtypes=HALF),
        Crossover("vocabulary", 2**15, lengths=at_least(32769), widths=ROWS),
        Crossover("long", HUGE, lengths=at_least(16385), widths=ROWS),
        Crossover("odd", HUGE, lengths=at_least(33, 2), widths=ROWS),
        Crossover("columns", HUGE, lengths=at_least(32), widths=COLUMNS),
        _STRIDED,
        _TALL,
    ],
)
CAUSAL = Crossovers(
    "causal",
    cpu=[
        fused_or_not("any", 2**12, lengths=at_least(12)),
        fused_or_not("halves", 2**12, dtypes=HALF),
        Crossover("stored", 2**12),
    ],
    cuda=[Crossover("stored", 2**23, lengths=at_least(128))],
)
LOG_SOFTMAX = Crossovers(
    "log_softmax",
    cpu=[
        Crossover("stored", 2**12),
        fused_or_not("halves", 2**12, lengths=at_least(4), dtypes=HALF),
        *_ROWS,
        *_ON_CPU,
    ],
    cuda=[
        Crossover("long", 2**15, lengths=at_least(16385), widths=ROWS, reread=False),
        _STRIDED,
        _TALL,
    ],
)
BACKWARD = Crossovers(
    "backward",
    cpu=[Crossover("stored", 2**13), fused_or_not("halves", 2**13, dtypes=HALF), FEW_WIDE_ROWS],
    cuda=[Crossover("stored", HUGE)],
)
LOG_BACKWARD = Crossovers("log_backward", cpu=[Crossover("stored", 2**13, lengths=at_least(48))])
