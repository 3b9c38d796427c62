"""Constants."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from jax_metal_ops._src import arguments, compat
from jax_metal_ops._src.arguments import Shape
from jax_metal_ops._src.backends import (
    KERNEL_DTYPES,
    Choice,
    check_implementation,
    refuse_kernels,
)
from jax_metal_ops._src.core import journal, placement
from jax_metal_ops._src.core.derivatives import primitive_for
from jax_metal_ops._src.ops.fill import family, fields

FULL = family.Fill(
    "full",
    element=lambda settings, i, dtype, x: settings.number(dtype),
    costs_like="full",
)


def _kernel(value: Array, *, shape: Shape, byte: int, implementation: Choice) -> Array:
    weak_type = compat.typeof(value).weak_type
    return FULL.run(shape, value.dtype, [0, value], implementation, weak_type=weak_type, byte=byte)


def _abstract_eval(value: Any, *, shape: Shape, **_: Any) -> Any:
    spec = (None,) * (len(shape) - value.ndim) + compat.explicit_spec(value)
    return compat.retyped(value, spec, shape=shape)


def _transpose(cotangent: Any, value: Any, *, shape: Shape, **_: Any) -> Sequence[Array]:
    broadcast = partial(jnp.broadcast_to, shape=shape)
    cotangent = ad.instantiate_zeros(cotangent)
    return jax.linear_transpose(broadcast, compat.type_to_transpose(value, cotangent))(cotangent)


def _batch(
    values: Sequence[Array], dims: Sequence[int], *, shape: Shape, **params: Any
) -> tuple[Array, int]:
    value = jnp.moveaxis(values[0], dims[0], 0)
    value = jnp.expand_dims(value, range(1, len(shape) + 2 - value.ndim))
    return full_p.bind(value, shape=(value.shape[0], *shape), **params), 0


# The fill itself takes bits, which have no transpose.
full_p = primitive_for("jax_metal_ops_full", _kernel, _abstract_eval, _batch, _transpose)
ad.defjvp(full_p, lambda tangent, _, *, shape, **__: jnp.broadcast_to(tangent, shape))


def _repeated_byte(value: Any, dtype: np.dtype) -> int:
    """The byte that a plain number repeats in that dtype, or -1."""
    if not isinstance(value, int | float | np.generic) or not abs(complex(value)) < 2**63:
        return -1
    with np.errstate(all="ignore"):
        cast = np.array(value).astype(dtype)
    distinct = set(cast.tobytes())
    # Where the cast changes the value, JAX's and NumPy's may differ.
    return distinct.pop() if len(distinct) == 1 and cast.item() == value else -1


def full(
    shape: Any, fill_value: Any, dtype: Any, device: Any, out_sharding: Any, implementation: Choice
) -> Array:
    check_implementation(implementation)
    shape = arguments.static_shape(shape)
    fill_value = arguments.array("full", fill_value)
    value = jnp.full(np.shape(fill_value), fill_value, dtype)
    if value.dtype not in KERNEL_DTYPES["cpu"]:
        refuse_kernels(implementation, str(value.dtype))
        plain = placement.make(jnp.broadcast_to, (value,), (shape,), device, out_sharding)
        return journal.noted(plain, "full", f"there is no kernel for {value.dtype}")
    static = shape, _repeated_byte(fill_value, value.dtype), implementation
    return placement.make(_full, (value,), static, device, out_sharding)


def _full(value: Array, shape: Shape, byte: int, implementation: Choice) -> Array:
    plain = jnp.broadcast_to(value, shape)  # It also checks the value's shape.
    if implementation is None and fields.is_elementwise(value):
        return journal.noted(plain, "full", fields.ELEMENTWISE)
    return full_p.bind(value, shape=shape, byte=byte, implementation=implementation)
