"""JAX's default random keys, and the bits that they give."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.ops.fill import Words, fields

OTHER_KEYS = "keys other than partitionable Threefry"
_THREEFRY = "threefry2x32"


def _is_typed(key: Array | np.ndarray) -> bool:
    return jnp.issubdtype(key.dtype, jax.dtypes.prng_key)


def checked(key: object) -> Array | np.ndarray:
    """Checks an array of keys. It leaves raw Threefry keys for the op's jit to wrap, because
    wrapping them eagerly takes longer than a small draw does."""
    if not isinstance(key, Array | np.ndarray):
        raise TypeError(f"unexpected PRNG key type {type(key)}")
    if _is_typed(key):
        return key
    if key.ndim and jax.config.values["jax_legacy_prng_key"] != "allow":
        # This raises JAX's own warning or error about raw keys.
        jax.eval_shape(jax.random.bits, jax.ShapeDtypeStruct(key.shape[-1:], key.dtype))
    # jit would not trace again if this setting changed, so it must be read outside the jit.
    if jax.config.values["jax_default_prng_impl"] != _THREEFRY:
        return jax.random.wrap_key_data(jnp.asarray(key))
    return key


def wrapped(key: Array | np.ndarray) -> Array:
    """Wraps raw Threefry keys as typed keys. Typed keys pass through unchanged."""
    array = jnp.asarray(key)
    return array if _is_typed(array) else jax.random.wrap_key_data(array, impl=_THREEFRY)


def typed(name: str, key: object) -> Array:
    """Checks that a value is one key, and gives it as a typed key."""
    return single(name, wrapped(checked(key)))


def single(name: str, key: Array) -> Array:
    """Checks that a typed key is not a batch of keys."""
    if key.shape:
        raise ValueError(
            f"{name} accepts a single key, but was given a key array of shape {key.shape} != (). "
            "Use jax.vmap for batching."
        )
    return key


def is_threefry(key: Array) -> bool:
    """Tells whether each of the key's draws is Threefry of the element's index."""
    partitionable = jax.config.values["jax_threefry_partitionable"]
    return partitionable and str(jax.random.key_impl(key)) == _THREEFRY


def words(key: Array) -> Words:
    data = jax.random.key_data(key)
    return data[..., 0], data[..., 1]


def mark_used(key: Array) -> None:
    """jax_debug_key_reuse cannot see a kernel draw from a key's words, so show it an empty draw."""
    if jax.config.values["jax_debug_key_reuse"]:
        jax.vmap(lambda key: jax.random.bits(key, (0,)))(key.reshape(-1))


def bits(key: Words, index: Array, width: int) -> Array:
    """Draws 32 or 64 bits for each 64-bit index."""
    counts = (index >> 32).astype(np.uint32), index.astype(np.uint32)
    first, second = threefry2x32_p.bind(*key, *counts)
    return fields.number((second, first)) if width == 64 else first ^ second


def unit(key: Words, index: Array, dtype: np.dtype) -> Array:
    """Makes the draw from [0, 1) that `jax.random.uniform` makes at each index."""
    info = jnp.finfo(dtype)
    used = 8 if info.nmant < 8 else info.bits
    drawn = bits(key, index, max(used, 32)).astype(f"u{used // 8}").astype(dtypes.unsigned(dtype))
    one = np.ones((), dtype)
    from_one_to_two = drawn >> (used - info.nmant) | one.view(drawn.dtype)
    return lax.bitcast_convert_type(from_one_to_two, dtype) - one
