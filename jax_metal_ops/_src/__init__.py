try:
    import _jax_metal_ops
except ImportError as error:
    raise ImportError(
        f"jax_metal_ops cannot load its compiled extension: {error}. Reinstall jax-metal-ops with "
        "this Python and on this machine. JAX itself is not affected."
    ) from error
