"""Metal kernels for softmax, reductions, argmax and fills in JAX, and the ops built on them.

The same kernels run on NVIDIA GPUs, and each has a SIMD version for the CPU. A function that
shares its name with one of JAX's stands in for it, under every transformation.

Every op takes `implementation`, which is one of the names that `implementations()` lists. With the
default of None, each call uses a kernel where that is expected to be faster, and ordinary JAX
elsewhere. `explain` tells you which of the two a call would use, and why.
"""

from jax_metal_ops import random
from jax_metal_ops._src.backends import export_checks, implementations
from jax_metal_ops._src.tools.explain import explain
from jax_metal_ops.fill import full, ones, sequence, sparsify, trig, zeros
from jax_metal_ops.nn import (
    cross_entropy,
    dot_product_attention,
    flax_attention,
    linear_cross_entropy,
    log_softmax,
    logsumexp,
    sample,
    softmax,
)
from jax_metal_ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    max,
    max_with_index,
    mean,
    min,
    min_with_index,
    prod,
    std,
    sum,
    top_k,
    var,
)

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "cross_entropy",
    "dot_product_attention",
    "explain",
    "export_checks",
    "flax_attention",
    "full",
    "implementations",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "max",
    "max_with_index",
    "mean",
    "min",
    "min_with_index",
    "ones",
    "prod",
    "random",
    "sample",
    "sequence",
    "softmax",
    "sparsify",
    "std",
    "sum",
    "top_k",
    "trig",
    "var",
    "zeros",
]
