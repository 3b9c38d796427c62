"""The JAX primitives, with their types, batching and derivatives."""
