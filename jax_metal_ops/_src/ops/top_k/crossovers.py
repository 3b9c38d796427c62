"""The calls in which the kernels of top-k beat XLA."""

from jax_metal_ops._src import compat
from jax_metal_ops._src.dispatch import Crossover, Crossovers, at_least, fused_or_not, up_to
from jax_metal_ops._src.dispatch.crossovers import HALF

# In these versions, XLA sorts a whole row in half precision to find its largest entries.
_SORTS_HALVES = compat.Versions(end=(0, 11))


def _large_k(name: str, selected: range, length: int, lines: int = 1) -> Crossover:
    """One threadgroup sorts a row's results, so a large k needs many rows, or long ones."""
    return fused_or_not(name, 1, selected=selected, lengths=at_least(length), lines=at_least(lines))


TOP_K = Crossovers(
    "top_k",
    cpu=[
        fused_or_not("any", 2**9, lengths=at_least(33)),
        fused_or_not("dozens", 2**14, lengths=range(9, 33)),
        fused_or_not("short", 2**15, lengths=up_to(8), selected=at_least(2)),
        fused_or_not("halves", 2**9, lengths=at_least(9), dtypes=HALF, versions=_SORTS_HALVES),
    ],
    cuda=[
        fused_or_not("few", 1, selected=range(2, 65)),
        fused_or_not("one", 1, selected=up_to(1), lengths=range(4, 1025)),
        fused_or_not("vocabulary", 1, selected=up_to(1), lengths=at_least(2**16)),
        fused_or_not("halves", 1, selected=up_to(1), dtypes=HALF),
        _large_k("batch", range(65, 129), length=256, lines=2**12),
        _large_k("tens", range(65, 257), length=2**10),
        _large_k("hundreds", range(257, 1025), length=2**12),
        _large_k("many", range(1025, 4097), length=2**15, lines=8),
        _large_k("most", range(4097, 16385), length=10**5, lines=32),
    ],
)
