"""Compiles a user's JAX function to a small program that the kernels can run.

`traced` traces the function. `hoist` splits off the parts that need not be computed inside a
kernel, and `compile_formula` turns the rest into a `Program`. Nothing here knows what the inputs
mean, or what a kernel does with the results.
"""

from .builder import Unsupported
from .compiler import Place, compile_formula, compile_in_place
from .exact import below_max, rounded_to
from .graph import Formula, Type, is_linear
from .grids import Function, Varies, block_side, mapped, shape_along, shared, summed_to, variation
from .hoisting import computed, hoist, with_reciprocals
from .program import SHARED, Program
from .rewriting import (
    guarded,
    is_half,
    shielded,
    traced,
    widened,
    with_early_casts,
    without_half_precision,
)
