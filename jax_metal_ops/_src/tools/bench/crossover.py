"""Finds the sizes from which Metal beats the CPU kernels."""

from collections.abc import Callable, Sequence

from jax_metal_ops._src.tools.bench import clocks, contenders
from jax_metal_ops._src.tools.bench.cases import Case

_ROW = 1024
SIZES = [2**power for power in range(18, 29)]  # bytes
NEVER = 2**62

# What is timed, and the ops that cost about the same.
_STANDS_FOR = {
    "softmax": ["softmax", "log_softmax"],
    "backward": ["softmax_tangent", "log_softmax_jvp", "log_softmax_vjp"],
    "sum": ["sum", "prod", "max", "min", "any", "all", "mean"],
    "var": ["var"],
    "logsumexp": ["logsumexp"],
    "argmax": ["argmax", "argmin", "max_with_index", "min_with_index"],
    "full": ["full", "sparsify"],
    "uniform": ["uniform", "randint", "randint4"],
    "normal": ["normal", "trig", "sequence"],
    "cross_entropy": [
        "softmax_statistics",
        "softmax_statistics_with_gap",
        "cross_entropy_gradient",
    ],
    "top_p": ["sample"],
}


def _metal_wins(op: str, size: int) -> bool:
    case = Case(op, "float32", (size // (4 * _ROW), _ROW), -1)
    times = clocks.on_host(contenders.ways(case, ("metal", "cpu")))
    return times["metal"] < times["cpu"]


def measure(
    progress: Callable[[str], None], ops: set[str], sizes: Sequence[int] = SIZES
) -> dict[str, int]:
    """For each op, the least of `sizes` from which Metal always wins."""
    crossovers = {}
    for op in (op for op in _STANDS_FOR if op in ops):
        progress(f"crossover of {op}")
        crossovers[op] = NEVER
        for size in reversed(sizes):
            if not _metal_wins(op, size):
                break
            crossovers[op] = size
    return crossovers


def setting(crossovers: dict[str, int]) -> str:
    entries = (f"{op}={size}" for timed, size in crossovers.items() for op in _STANDS_FOR[timed])
    return "JAX_METAL_OPS_METAL_MIN_BYTES=" + ",".join(entries)
