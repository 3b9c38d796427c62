"""The reductions, which give a few numbers for each line of an array."""

from jax_metal_ops._src.ops.reduce import one_pass
from jax_metal_ops._src.ops.reduce.accumulations import PROD, SUM
from jax_metal_ops._src.ops.reduce.crossovers import FEW_WIDE_ROWS, NO_GAIN
from jax_metal_ops._src.ops.reduce.extrema import ALL, ANY, MAX, MIN, best
from jax_metal_ops._src.ops.reduce.family import Lines
from jax_metal_ops._src.ops.reduce.moments import MEAN, STD, VAR, choose_correction
from jax_metal_ops._src.ops.reduce.normalizers import (
    LOGSUMEXP,
    STATISTICS,
    STATISTICS_WITH_GAP,
    shift_for,
    statistics_across,
)
from jax_metal_ops._src.ops.reduce.positions import ARGMAX, ARGMIN, MAX_WITH_INDEX, MIN_WITH_INDEX

__all__ = [
    "ALL",
    "ANY",
    "ARGMAX",
    "ARGMIN",
    "FEW_WIDE_ROWS",
    "LOGSUMEXP",
    "MAX",
    "MAX_WITH_INDEX",
    "MEAN",
    "MIN",
    "MIN_WITH_INDEX",
    "NO_GAIN",
    "PROD",
    "STATISTICS",
    "STATISTICS_WITH_GAP",
    "STD",
    "SUM",
    "VAR",
    "Lines",
    "best",
    "choose_correction",
    "one_pass",
    "shift_for",
    "statistics_across",
]
