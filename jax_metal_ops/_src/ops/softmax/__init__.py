"""Softmax, its logarithm, and their derivatives."""

from .forward import LOG_SOFTMAX, SOFTMAX
