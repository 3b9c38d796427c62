"""What the random draws share: the test of whether a kernel can stand in for `jax.random`."""

from collections.abc import Callable

import jax

from jax_metal_ops._src import arguments, dtypes, primitives
from jax_metal_ops._src.backends import KERNEL_DTYPES
from jax_metal_ops._src.ops.fill import ELEMENTWISE, Output, is_elementwise
from jax_metal_ops._src.typing import Array, Shape

from . import keys

Draw = Callable[..., Array]


def check_broadcast(name: str, shape: Shape, *operands: Array) -> None:
    if not all(arguments.broadcasts_to(x.shape, shape) for x in operands):
        raise ValueError(
            f"{name} parameter shapes must be broadcast-compatible with shape argument; got "
            f"{' and '.join(str(x.shape) for x in operands)} for shape argument {shape}"
        )


def _with_own_key(function: Draw) -> Draw:
    """Makes a function take a Threefry key's raw data. A derivative makes the same draw again,
    which jax_debug_key_reuse would otherwise report."""
    return lambda data, *rest: function(keys.wrapped(data), *rest)


def draw(
    name: str, plain: Draw, kernel: Draw, output: Output, *given: Array, lacking: str | None = None
) -> Array:
    """Draws with `kernel` if it can give JAX's bits, and else with `plain`, which calls
    `jax.random`.

    Both take what is `given`: the key, and then the operands. `lacking` names anything in the call
    that the caller already knows to have no kernel.
    """
    (key, *operands), dtype, implementation = given, output.dtype, output.implementation
    if not keys.is_threefry(key):
        lacking = keys.OTHER_KEYS
    elif dtype not in KERNEL_DTYPES["cpu"]:
        lacking = str(dtype)
    if lacking:
        return primitives.without_kernel(name, implementation, lacking)(plain(*given))
    if implementation is None and is_elementwise(*operands):
        return primitives.handed_over(plain(*given), name, ELEMENTWISE)
    if not dtypes.is_float(dtype):
        return kernel(*given)
    keys.mark_used(key)
    function = primitives.differentiated_as(_with_own_key(plain), _with_own_key(kernel))
    return function(jax.random.key_data(key), *operands)
