"""All that differs between the versions of JAX that we support."""

import jax

# Before this, a narrower integer was drawn from that many bits.
RANDINT_DRAWS_32_BITS = jax.__version_info__ >= (0, 7, 2)

enable_x64 = jax.enable_x64
