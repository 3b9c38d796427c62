"""The op behind `full`, `zeros` and `ones`."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_metal_ops._src import arguments, compat, primitives
from jax_metal_ops._src.backends import KERNEL_DTYPES
from jax_metal_ops._src.sharding import Placement
from jax_metal_ops._src.typing import Array, ArrayLike, Aval, Choice, DTypeLike, Shape, Tangent

from . import crossovers, family, fields


class Full(family.Fill):
    def element(self, settings: fields.Reader, i: Array, dtype: np.dtype, x: Array | None) -> Array:
        return settings.number(dtype)


FULL = Full("full", crossovers.FULL)


def _kernel(value: Array, *, shape: Shape, byte: int, implementation: Choice) -> Array:
    output = family.Output(shape, value.dtype, implementation, compat.typeof(value).weak_type, byte)
    return FULL.run(output, [0, value])


def _abstract_eval(value: Aval, *, shape: Shape, **_: object) -> Aval:
    spec = (None,) * (len(shape) - value.ndim) + compat.explicit_spec(value)
    return compat.retyped(value, spec, shape=shape)


def _transpose(
    cotangent: Tangent, value: ad.UndefinedPrimal, *, shape: Shape, **_: object
) -> Sequence[Array]:
    broadcast = partial(jnp.broadcast_to, shape=shape)
    values = ad.instantiate_zeros(cotangent)
    return jax.linear_transpose(broadcast, compat.type_to_transpose(value.aval, values))(values)


def _batch(
    values: Sequence[Array], dims: Sequence[int], *, shape: Shape, **params: object
) -> tuple[Array, int]:
    value = jnp.moveaxis(values[0], dims[0], 0)
    value = jnp.expand_dims(value, range(1, len(shape) + 2 - value.ndim))
    return full_p.bind(value, shape=(value.shape[0], *shape), **params), 0


# The op takes its value as bits, which cannot be differentiated. This primitive wraps it, and can.
full_p = primitives.define_primitive("full", _kernel, _abstract_eval, _batch, _transpose)
ad.defjvp(full_p, lambda tangent, _, *, shape, **__: jnp.broadcast_to(tangent, shape))


def _repeated_byte(value: object, dtype: np.dtype) -> int:
    """If all the bytes of a plain number are alike in that dtype, gives that byte, and else -1."""
    if not isinstance(value, int | float | np.generic) or not abs(complex(value)) < 2**63:
        return -1
    with np.errstate(all="ignore"):
        cast = np.array(value).astype(dtype)
    distinct = set(cast.tobytes())
    # Where the cast changes the value, JAX's cast and NumPy's may differ.
    return distinct.pop() if len(distinct) == 1 and cast.item() == value else -1


def full(
    shape: Shape, given: ArrayLike, dtype: DTypeLike | None, to: Placement, implementation: Choice
) -> Array:
    arguments.check_implementation(implementation)
    shape, fill_value = arguments.static_shape(shape), arguments.array("full", given)
    value = jnp.full(np.shape(fill_value), fill_value, dtype)
    if value.dtype not in KERNEL_DTYPES["cpu"]:
        marked = primitives.without_kernel("full", implementation, str(value.dtype))
        return marked(to.make(jnp.broadcast_to, (value,), (shape,)))
    byte = _repeated_byte(fill_value, value.dtype)
    return to.make(_full, (value,), (shape, byte, implementation))


def _full(value: Array, shape: Shape, byte: int, implementation: Choice) -> Array:
    plain = jnp.broadcast_to(value, shape)  # This also checks the value's shape.
    if implementation is None and fields.is_elementwise(value):
        return primitives.handed_over(plain, "full", fields.ELEMENTWISE)
    return full_p.bind(value, shape=shape, byte=byte, implementation=implementation)
