"""The calls in which the kernels of the reductions beat XLA."""

import functools

from jax_metal_ops._src import compat
from jax_metal_ops._src.dispatch import Crossover, Crossovers, at_least, fused_or_not, up_to
from jax_metal_ops._src.dispatch.crossovers import COLUMNS, FLOATS, HALF, HUGE, INTEGERS, ROWS, WIDE

_ODD = at_least(3, 2)
# On the CPU, these versions of XLA take tens of times longer over a few very wide rows.
FEW_WIDE_ROWS = fused_or_not(
    "wide",
    2**17,
    lengths=up_to(48),
    widths=at_least(20_000),
    versions=compat.Versions((0, 9, 1), (0, 11)),
)
# Sums and extrema do little arithmetic, so these rows lose wherever XLA could fuse the op with a
# matrix product.
_light = functools.partial(Crossover, after_product=0)
# From this size, XLA pays to wake other threads, while a kernel still runs on the calling thread.
_THREADED = 2**15 + 1
_unless_broadcast = functools.partial(_light, dtypes=FLOATS, before_broadcast=2**17)
_brief_halves = functools.partial(
    Crossover, least=2**13, widths=ROWS, dtypes=HALF, before_broadcast=2**15
)
_LIGHT_ON_CPU = (
    _unless_broadcast("rows", _THREADED, lengths=at_least(13), widths=ROWS),
    _unless_broadcast("columns", _THREADED, lengths=at_least(4), widths=COLUMNS),
    _light("tall", 2**14, lengths=at_least(256), widths=range(2, 32), dtypes=FLOATS),
    _brief_halves("dozen", lengths=up_to(12)),
    _brief_halves("few", lengths=up_to(7), computed=True),
    Crossover("brief", 2**15, lengths=up_to(12), widths=ROWS, dtypes=FLOATS),
    fused_or_not("short", 2**13, lengths=up_to(4), widths=ROWS, dtypes=FLOATS),
    fused_or_not("narrow", 2**12, lengths=at_least(4), widths=range(2, 5), dtypes=FLOATS),
    FEW_WIDE_ROWS,
)
_LIGHT_ON_CUDA = [Crossover("odd", HUGE, lengths=at_least(1024), widths=_ODD, dtypes=HALF)]

NO_GAIN = Crossovers("any")  # These kernels never gain enough to make up for the lost fusion.
ARGMAX = Crossovers(
    "argmax",
    cpu=[
        Crossover("stored", 2**12, lengths=at_least(9), dtypes=(INTEGERS,)),
        Crossover("brief", 2**12, lengths=range(3, 9), widths=ROWS, dtypes=(*HALF, INTEGERS)),
        Crossover("uneven", 2**12, lengths=(3, 5, 6, 7), widths=ROWS, dtypes=WIDE),
        Crossover("dozen", 2**12, lengths=range(9, 16), dtypes=FLOATS),
        Crossover("medium", 2**12, lengths=range(17, 25), dtypes=WIDE),
        # With AVX-512, XLA can vectorise across shorter lines, together with their producer.
        fused_or_not("computed", 2**12, lengths=at_least(25), dtypes=FLOATS),
        fused_or_not("halves", 2**11, lengths=at_least(13), dtypes=HALF),
        Crossover("flat", 2**13, lengths=up_to(8), widths=COLUMNS, dtypes=HALF),
        fused_or_not("integers", 2**12, lengths=at_least(32)),
    ],
    cuda=[
        fused_or_not("short", 2**17, lengths=(2, 4, 8), widths=ROWS),
        fused_or_not("sixteen", 2**20, lengths=(16,), widths=ROWS),
        Crossover("rows", 2**20, lengths=range(32, 193), widths=ROWS),
        Crossover("halves", 2**23, lengths=at_least(1024), dtypes=HALF, widths=ROWS),
        Crossover("columns", 2**24, lengths=at_least(32), widths=at_least(8)),
        Crossover("tall", 2**17, lengths=at_least(1024), widths=COLUMNS, dtypes=FLOATS),
    ],
)
LOGSUMEXP = Crossovers(
    "logsumexp",
    cpu=[fused_or_not("any", 2**12)],
    cuda=[
        Crossover("rows", 2**14, lengths=at_least(16), widths=ROWS),
        Crossover("columns", 2**17, lengths=at_least(18)),
        Crossover("short", 2**19, lengths=at_least(6)),
        Crossover("shortest", 2**21, widths=ROWS, dtypes=WIDE),
        fused_or_not(
            "tall", 2**16, lengths=range(2048, 16385), lines=range(32, 513), widths=COLUMNS
        ),
    ],
)
WEIGHTED = Crossovers("weighted_logsumexp", cpu=LOGSUMEXP.cpu, cuda=LOGSUMEXP.cuda)
MAX = Crossovers(
    "max",
    cpu=[
        # In these versions XLA's max loses NaN, so the XLA form needs a second pass to find one.
        fused_or_not("nan", 2**13, dtypes=FLOATS, versions=compat.LOSES_NAN),
        _light("halves", _THREADED, lengths=at_least(128), dtypes=HALF),
        _light(
            "long", _THREADED, lengths=at_least(512), widths=COLUMNS, dtypes=FLOATS, computed=True
        ),
        Crossover("integers", 2**15, lengths=at_least(32), dtypes=(INTEGERS,)),
        *_LIGHT_ON_CPU,
    ],
    cuda=_LIGHT_ON_CUDA,
)
PROD = Crossovers("prod", cpu=[_light("stored", 2**17, lengths=at_least(64), dtypes=FLOATS)])
SUM = Crossovers(
    "sum",
    cpu=[
        _light("halves", _THREADED, lengths=at_least(24), dtypes=HALF),
        Crossover("integers", 2**18, lengths=at_least(32), widths=at_least(8), dtypes=(INTEGERS,)),
        *_LIGHT_ON_CPU,
    ],
    cuda=_LIGHT_ON_CUDA,
)
VAR = Crossovers(
    "var",
    cpu=[
        fused_or_not("any", 2**14, lengths=at_least(2)),
        Crossover("stored", 2**12, lengths=at_least(2)),
        fused_or_not("short", 2**12, lengths=range(2, 13), widths=ROWS),
        fused_or_not("columns", 2**12, lengths=at_least(2), widths=range(2, 33)),
    ],
    cuda=[
        Crossover("long", 2**17, lengths=at_least(16385), widths=ROWS),
        Crossover("columns", 2**21, lengths=at_least(64), widths=COLUMNS),
        Crossover("halves", 2**19, lengths=at_least(32), widths=COLUMNS, dtypes=HALF),
        Crossover("tall", 2**17, lengths=at_least(900), widths=at_least(64)),
        Crossover("narrow", 2**14, lengths=at_least(2049), widths=range(2, 64)),
        fused_or_not("fused", 2**17, lengths=range(2048, 4097), widths=at_least(64), dtypes=HALF),
    ],
)
