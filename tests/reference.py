"""The oracle, which `python -m jax_metal_ops check` shares."""

import numpy as np

from jax_metal_ops._src.core.op import DEFINED
from jax_metal_ops._src.ops.softmax.family import oracle as softmax
from jax_metal_ops._src.tools.check import mismatches

__all__ = ["assert_close", "assert_same_bits", "reduce", "softmax", "softmax_tangent"]

OPS = {op.name: op for op in DEFINED}


def softmax_tangent(op, *arguments, **options):
    return OPS[op].oracle(*arguments, **options)


def reduce(op, *arguments, ddof=0, **options):
    return OPS[op].oracle(*arguments, **options, **({"ddof": ddof} if op in ("var", "std") else {}))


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
