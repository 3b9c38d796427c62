"""Attention, which fuses a softmax with the two matrix products around it."""

from .as_in_flax import flax_attention
from .dot_product import dot_product_attention
