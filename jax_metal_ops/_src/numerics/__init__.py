"""Arithmetic in plain JAX that stays right whatever XLA fuses. The XLA forms are built from it."""

from .arithmetic import difference_over, masked, nan_unless
from .at_lowering import is_on_cuda, when_lowered
from .extrema import best, finite
from .rounding import minus_max, widened
from .sums import broadcastable, fenced, fenced_sum, spread
