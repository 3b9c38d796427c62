"""What this machine can run, and the registration of our handlers with XLA."""

from jax_metal_ops._src.backends.availability import (
    KERNEL_DTYPES,
    NAMES,
    PLATFORMS,
    Choice,
    Implementation,
    check_implementation,
    implementations,
    kernel_obstacle,
    refuse_kernels,
    why_unavailable,
)
from jax_metal_ops._src.backends.registration import export_checks, register

__all__ = [
    "KERNEL_DTYPES",
    "NAMES",
    "PLATFORMS",
    "Choice",
    "Implementation",
    "check_implementation",
    "export_checks",
    "implementations",
    "kernel_obstacle",
    "refuse_kernels",
    "register",
    "why_unavailable",
]
