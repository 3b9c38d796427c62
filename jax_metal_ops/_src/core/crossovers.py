"""Where each kind of kernel beats plain JAX by more than the fusion that it gives up.

These are measurements: docs/performance.md gives the method. A call outside them is left to XLA.
"""

import functools
from typing import NamedTuple

from jax_metal_ops._src import compat

NEVER = 2**62
HALVES, WIDER_FLOATS, INTEGERS = "halves", "wider floats", "integers"


def _from(least: int, step: int = 1) -> range:
    return range(least, NEVER, step)


def _up_to(most: int) -> range:
    return range(1, most + 1)


_ANY, _ROWS, _COLUMNS, _ODD = _from(1), _up_to(1), _from(2), _from(3, 2)


class Win(NamedTuple):
    """Some calls that a kernel wins, if they are large enough."""

    name: str  # in the setting, after the kind's
    least: int  # elements, or attention's multiply-adds
    lengths: range | tuple[int, ...] = _ANY  # of a line, or the multiply-adds of a head
    widths: range = _ANY  # how many lines lie side by side: 1 for rows
    lines: range = _ANY  # in all
    selected: range = _ANY  # top-k's k
    dtypes: tuple[str, ...] = (HALVES, WIDER_FLOATS, INTEGERS)
    computed: bool = False  # even if XLA could have fused what makes the operand
    reread: bool = True  # even if XLA could have shared its steps with a derivative
    versions: compat.Versions = compat.Versions()  # of jax


_computed = functools.partial(Win, computed=True)
_HALF, _WIDER, _FLOATS = (HALVES,), (WIDER_FLOATS,), (HALVES, WIDER_FLOATS)
# Up to these lengths, XLA finds a row's cutoff fastest by comparing every pair of its entries.
LONGEST_PAIRED_ROW = {"cpu": 8, "cuda": 32}
# XLA takes tens of times as long over these.
_FEW_WIDE_ROWS = _computed(
    "wide",
    2**17,
    lengths=_up_to(48),
    widths=_from(20_000),
    versions=compat.Versions((0, 9, 1), (0, 11)),
)
_SOFTMAXES = (
    _computed("short", 2**13, lengths=_up_to(15), widths=_ROWS),
    _computed("rows", 2**12, lengths=_from(64), widths=_ROWS),
    _computed("columns", 2**13, lengths=_from(32), widths=_COLUMNS),
    _computed("flat", 2**13, lengths=_up_to(8), widths=_COLUMNS),
    _FEW_WIDE_ROWS,
)
# For sums and extrema, whose long rows XLA reads as fast as memory allows.
_LIGHT = (
    Win("columns", 2**15, lengths=_from(4), widths=_COLUMNS, dtypes=_FLOATS),
    Win("brief", 2**15, lengths=_up_to(12), widths=_ROWS, dtypes=_FLOATS),
    _computed("short", 2**13, lengths=_up_to(4), widths=_ROWS, dtypes=_FLOATS),
    _computed("narrow", 2**13, lengths=_from(48), widths=range(2, 5), dtypes=_FLOATS),
    _FEW_WIDE_ROWS,
)

_ON_CPU = {
    "any": [],
    "argmax": [
        Win("stored", 2**12),
        _computed("computed", 2**12, lengths=_from(10), dtypes=_FLOATS),
        _computed("integers", 2**12, lengths=_from(32)),
    ],
    "attention": [_computed("any", 2**13, lengths=_from(200))],
    "backward": [Win("stored", 2**13), _computed("halves", 2**13, dtypes=_HALF), _FEW_WIDE_ROWS],
    "categorical": [_computed("any", 2**9, lengths=_from(16))],
    "causal": [_computed("any", 2**13, lengths=_from(32))],
    "cross_entropy": [_computed("any", 2**12, lengths=_from(12))],
    "full": [Win("halves", 2**16, dtypes=_HALF)],
    "log_backward": [Win("stored", 2**13, lengths=_from(48))],
    "log_softmax": [
        Win("stored", 2**12),
        _computed("halves", 2**12, lengths=_from(4), dtypes=_HALF),
        *_SOFTMAXES,
    ],
    "logsumexp": [_computed("any", 2**12)],
    "max": [
        # In these XLA's own loses NaN, and the portable form needs a second pass to find it.
        _computed("nan", 2**13, dtypes=_FLOATS, versions=compat.LOSES_NAN),
        _computed("halves", 2**16, lengths=_from(128), dtypes=_HALF),
        Win("integers", 2**15, lengths=_from(32), dtypes=(INTEGERS,)),
        *_LIGHT,
    ],
    "normal": [_computed("any", 2**9, lengths=_from(4))],
    "softmax": [Win("stored", 2**12), _computed("halves", 2**12, dtypes=_HALF), *_SOFTMAXES],
    "sum": [
        Win("halves", 2**16, lengths=_from(24), dtypes=_HALF),
        Win("integers", 2**18, lengths=_from(32), widths=_from(8), dtypes=(INTEGERS,)),
        *_LIGHT,
    ],
    "top_k": [_computed("any", 2**8)],
    "top_p": [_computed("any", 1, lengths=_from(LONGEST_PAIRED_ROW["cpu"] + 1))],
    "trig": [_computed("any", 2**12, lengths=_from(16), dtypes=_FLOATS)],
    "uniform": [_computed("any", 2**8, lengths=_from(4))],
    "var": [_computed("any", 2**13), _computed("columns", 2**12, widths=_COLUMNS)],
}

# XLA fuses a softmax with elementwise neighbours on both sides. From this size, what reads one is
# taken to be a matrix product or a sampler, which needs it in memory.
_HUGE = 10**8
# XLA writes these out in f32 between its passes.
_TALL_HALVES = Win("tall", 2**17, lengths=_from(2049), widths=_COLUMNS, dtypes=_HALF, reread=False)

_ON_CUDA = {
    "any": [],
    "argmax": [
        _computed("short", 2**17, lengths=(2, 4, 8), widths=_ROWS),
        _computed("sixteen", 2**20, lengths=(16,), widths=_ROWS),
        Win("rows", 2**20, lengths=range(32, 193), widths=_ROWS),
        Win("halves", 2**23, lengths=_from(1024), dtypes=_HALF, widths=_ROWS),
        Win("columns", 2**24, lengths=_from(32), widths=_COLUMNS),
    ],
    "attention": [_computed("any", 2**20, lengths=_from(1024))],
    "backward": [Win("stored", _HUGE)],
    "categorical": [],
    "causal": [Win("stored", _HUGE, lengths=_from(256))],
    "cross_entropy": [Win("stored", 2**24, lengths=_from(512))],
    "full": [Win("stored", 2**24)],
    "log_backward": [],
    "log_softmax": [
        Win("long", 2**15, lengths=_from(16385), widths=_ROWS, reread=False),
        _TALL_HALVES,
    ],
    "logsumexp": [
        Win("rows", 2**14, lengths=_from(16), widths=_ROWS),
        Win("columns", 2**17, lengths=_from(18)),
        Win("short", 2**19, lengths=_from(6)),
        Win("shortest", 2**21, widths=_ROWS, dtypes=_WIDER),
    ],
    "max": [Win("odd", _HUGE, lengths=_from(1024), widths=_ODD, dtypes=_HALF)],
    "normal": [],
    "softmax": [
        Win("halves", 2**15, lengths=_from(16385), widths=_ROWS, dtypes=_HALF),
        Win("vocabulary", 2**15, lengths=_from(32769), widths=_ROWS),
        Win("long", _HUGE, lengths=_from(16385), widths=_ROWS),
        Win("odd", _HUGE, lengths=_from(33, 2), widths=_ROWS),
        Win("columns", _HUGE, lengths=_from(32), widths=_COLUMNS),
        _TALL_HALVES,
    ],
    "sum": [Win("odd", _HUGE, lengths=_from(1024), widths=_ODD, dtypes=_HALF)],
    # One group sorts a row's results, so a large k needs many rows, or long ones.
    "top_k": [
        _computed("few", 1, selected=range(2, 65)),
        _computed("one", 1, selected=_up_to(1), lengths=range(4, 1025)),
        _computed("vocabulary", 1, selected=_up_to(1), lengths=_from(2**16)),
        _computed("halves", 1, selected=_up_to(1), dtypes=_HALF),
        _computed("batch", 1, selected=range(65, 129), lengths=_from(256), lines=_from(2**12)),
        _computed("tens", 1, selected=range(65, 257), lengths=_from(2**10)),
        _computed("hundreds", 1, selected=range(257, 1025), lengths=_from(2**12)),
        _computed("many", 1, selected=range(1025, 4097), lengths=_from(2**15), lines=_from(8)),
        _computed("most", 1, selected=range(4097, 16385), lengths=_from(10**5), lines=_from(32)),
    ],
    "top_p": [_computed("any", 1, lengths=_from(LONGEST_PAIRED_ROW["cuda"] + 1))],
    "trig": [],
    "uniform": [],
    "var": [
        Win("long", 2**17, lengths=_from(16385), widths=_ROWS),
        Win("columns", 2**21, lengths=_from(40), widths=_COLUMNS),
        Win("tall", 2**17, lengths=_from(900), widths=_from(64)),
    ],
}

WINS: dict[str, dict[str, list[Win]]] = {"cpu": _ON_CPU, "cuda": _ON_CUDA}
