"""Compares results with the oracles, to the tolerances that `check` uses."""

import numpy as np

from jax_metal_ops._src.cases.oracles import reduce, softmax, softmax_tangent
from jax_metal_ops._src.tools.check import mismatches

__all__ = ["assert_close", "assert_same_bits", "reduce", "softmax", "softmax_tangent"]


def assert_close(actual, expected, **tolerances):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    wrong = mismatches(actual, expected, **tolerances)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[:4].tolist()}: "
        f"got {actual[wrong][:4]}, expected {expected[wrong][:4]}"
    )


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{actual.dtype.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))
