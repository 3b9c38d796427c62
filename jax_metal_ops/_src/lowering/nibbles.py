"""Decides whether the kernel can write 4-bit draws, which XLA packs two to a byte."""

import math
from typing import Any

from jax_metal_ops._src.core import compat
from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.partitioning import is_static


def can_pack(shape: tuple[Any, ...], settings_shape: tuple[Any, ...], axes: Axes) -> bool:
    """No byte may lie across two lines: they differ in their settings, or restart the index."""
    if not (compat.FFI_TAKES_NIBBLES and is_static(shape)):
        return False
    start = max((axis + 1 for axis in axes[:-1] if settings_shape[axis] != 1), default=axes[0])
    return math.prod(shape[start:]) % 2 == 0 or math.prod(shape[:start]) == 1
