"""The calls in which the kernels of the fills beat XLA."""

from jax_metal_ops._src.dispatch import Crossover, Crossovers, at_least, fused_or_not
from jax_metal_ops._src.dispatch.crossovers import FLOATS

FULL = Crossovers(
    "full",
    cpu=[Crossover("halves", 2**19, dtypes=("bfloat16",))],
    cuda=[Crossover("stored", 2**24)],
)
TRIG = Crossovers("trig", cpu=[fused_or_not("any", 2**10, lengths=at_least(16), dtypes=FLOATS)])
