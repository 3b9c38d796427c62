"""Softmax, its logarithm, and their tangent maps."""
