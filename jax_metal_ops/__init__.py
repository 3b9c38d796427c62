"""Metal kernels for softmax, reductions, argmax and fills in JAX, and the ops built on them.

The same kernels run on NVIDIA GPUs, and each has a SIMD version for the CPU. A function that
shares its name with one of JAX's stands in for it, under every transformation.

Every op takes `implementation`, which is one of the names that `implementations()` lists. With the
default of None, each call uses a kernel where that is expected to be faster, and ordinary JAX
elsewhere. `explain` tells you which of the two a call would use, and why.
"""

from jax_metal_ops import fill, nn, pairs, random, reductions
from jax_metal_ops._src.backends import export_checks, implementations
from jax_metal_ops._src.dispatch import settings as _settings
from jax_metal_ops._src.tools.explain import explain
from jax_metal_ops.fill import *  # noqa: F403
from jax_metal_ops.nn import *  # noqa: F403
from jax_metal_ops.pairs import *  # noqa: F403
from jax_metal_ops.reductions import *  # noqa: F403

__all__ = ["explain", "export_checks", "implementations", "random"]
__all__ += fill.__all__
__all__ += nn.__all__
__all__ += pairs.__all__
__all__ += reductions.__all__

_settings.give_metal_sizes_to_handlers()  # It needs every family of ops to be imported.
