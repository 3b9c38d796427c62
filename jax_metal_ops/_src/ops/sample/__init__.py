"""Sampling of tokens from logits."""

from .sampling import sample
