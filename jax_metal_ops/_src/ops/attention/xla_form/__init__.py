"""Attention and its derivatives in plain JAX, with the meaning that docs/ffi.md gives."""

from .passes import attention, differentiable, field_gradients, gradient, unread_pairs
from .softmax import weight_unit
from .visibility import Visibility, cleaned, hides_no_row
