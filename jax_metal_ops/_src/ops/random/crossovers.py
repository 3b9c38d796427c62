"""The calls in which the kernels of the draws beat XLA."""

from jax_metal_ops._src.dispatch import Crossovers, at_least, fused_or_not

_MIB = 2**20

UNIFORM = Crossovers(
    "uniform",
    cpu=[fused_or_not("any", 2**8, lengths=at_least(4))],
    metal={"uniform": 8 * _MIB, "randint": 4 * _MIB, "randint4": _MIB // 2},
)
NORMAL = Crossovers(
    "normal", cpu=[fused_or_not("any", 2**9, lengths=at_least(4))], metal={"normal": 4 * _MIB}
)
