"""The fills' oracles. Each takes the indices of the elements that it gives."""

from jax_metal_ops._src.ops.fill.family import exact_indices as indices
from jax_metal_ops._src.ops.fill.patterns import SPARSIFY, TRIG
from jax_metal_ops._src.ops.fill.sequence import SEQUENCE
from jax_metal_ops._src.ops.random.keys import exact_bits as bits
from jax_metal_ops._src.ops.random.keys import exact_unit as unit

__all__ = ["bits", "indices", "sequence", "sparsify", "trig", "unit"]

sequence, sparsify, trig = SEQUENCE.oracle, SPARSIFY.oracle, TRIG.oracle
