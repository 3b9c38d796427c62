"""Compiles a user's JAX function to a small program that the kernels can run.

`Formula.of` traces the function. `hoist` splits off the parts that need not be computed inside a
kernel, and `compile_formula` turns the rest into a `Program`. Nothing here knows what the inputs
mean, or what a kernel does with the results.
"""

from .builder import Unsupported
from .compiler import compile_formula
from .exact import below_max, rounded_to
from .graph import Formula, Type
from .hoisting import hoist, with_reciprocals
from .program import SHARED, Program
from .rewriting import guarded, in_f32, widened
