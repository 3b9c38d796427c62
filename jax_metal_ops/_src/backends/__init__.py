"""Finds what this machine can run, and registers our handlers with XLA."""

from jax_metal_ops._src.backends import cuda
from jax_metal_ops._src.backends.availability import (
    KERNEL_DTYPES,
    NAMES,
    PLATFORMS,
    Choice,
    Implementation,
    check_implementation,
    implementations,
    refuse_kernels,
    why_unavailable,
)
from jax_metal_ops._src.backends.custom_calls import CustomCall
from jax_metal_ops._src.backends.registration import export_checks, register

__all__ = [
    "KERNEL_DTYPES",
    "NAMES",
    "PLATFORMS",
    "Choice",
    "CustomCall",
    "Implementation",
    "check_implementation",
    "cuda",
    "export_checks",
    "implementations",
    "refuse_kernels",
    "register",
    "why_unavailable",
]
