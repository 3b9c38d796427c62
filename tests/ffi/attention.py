"""Attention's functions, sinks and dropout, written by hand as docs/ffi.md defines them."""

import dataclasses

import numpy as np

from jax_metal_ops._src.cases import oracles
from tests.ffi.formulas import Formula

OF_QUERY, OF_KEY = 0, 1
KEY, RATE = (5, 2**32 - 1), 0.25


@dataclasses.dataclass
class Extras:
    operands: dict = dataclasses.field(default_factory=dict)  # They are in the order of the call.
    options: dict = dataclasses.field(default_factory=dict)  # These tell the oracle the same.

    @property
    def query_sums(self):
        return 3 if self.operands else 2

    def attributes(self, op):
        if not self.operands:
            return {}
        score = score_function(with_derivatives=op == "attention_gradient")
        functions = dict(score_function=score, mask_function=mask_function())
        flags = {f"has_{name}": True for name in self.operands}
        return (
            flags
            | {name: tuple(f.encoded) for name, f in functions.items()}
            | dict(dropout_bits=32)
        )


def score_function(with_derivatives):
    """The query's float times tanh(score), plus the key's float, plus a table at the sum of the
    ints, plus a sixty-fourth of the key's position minus the query's."""
    f = Formula()
    gain, squashed = f("float_input", OF_QUERY, 0), f("tanh", f("float_input", OF_KEY, 0))
    index = f("int_add", f("int_input", OF_QUERY, 1), f("int_input", OF_KEY, 2))
    shift = f("add", f("float_input", OF_KEY, 1), f("float_read", index, 1, 6))
    distance = f("subtract", f("float_input", OF_KEY, 4), f("float_input", OF_QUERY, 3))
    shift = f("fma", distance, f("float_constant", 1 / 64), shift)
    slope = f(
        "multiply", gain, f("subtract", f("float_constant", 1.0), f("multiply", squashed, squashed))
    )
    score = f("fma", gain, squashed, shift)
    return f.giving(score, slope, squashed) if with_derivatives else f.giving(score)


def mask_function():
    """Reads a table at the difference of the ints."""
    f = Formula()
    return f.giving(
        f(
            "int_read",
            f("int_subtract", f("int_input", OF_QUERY, 1), f("int_input", OF_KEY, 2)),
            0,
            5,
        )
    )


def everything(rng, scores):
    """Every operand, with indices that run far out of their tables, and draws that cross 2^32."""
    batch, heads, queries, keys = scores
    starts = (2**32 - 40 + np.arange(batch * heads, dtype=np.uint64) * 1001).reshape(
        batch, heads, 1, 1
    )
    factor = np.float32(1 / (1 - RATE)).view(np.uint32)
    x = dict(
        sinks=np.float32(rng.normal(size=(1, heads, 1, 1))),
        dropout=np.uint32([[[[*KEY, int((1 - RATE) * 2**32) - 1, 0, factor]]]]),
        dropout_starts=starts.view(np.uint32),
        query_floats=np.float32(rng.uniform(1, 3, (batch, heads, 1, 1))),
        query_ints=rng.integers(-9, 9, (1, heads, queries, 1), np.int32),
        key_floats=np.float32(rng.normal(size=(batch, 1, keys, 1))),
        key_ints=rng.integers(-9, 9, (1, 1, keys, 1), np.int32),
        float_tables=np.float32(rng.normal(size=(1, heads, 1, 7))),
        int_tables=np.int32([[[[-1, 0, -1, 7, -(2**31)]]]]),
    )
    of_query, of_key = x["query_ints"], x["key_ints"].swapaxes(2, 3)
    distances = np.arange(keys) - np.arange(queries)[:, None]  # These leave out any offset.

    def score_mod(s, b, h, i, j):
        read = x["float_tables"][0, h, 0, 1 + np.clip(of_query + of_key, 0, 5)]
        return (
            x["query_floats"] * np.tanh(s) + x["key_floats"].swapaxes(2, 3) + read + distances / 64
        )

    index = starts + np.arange(queries * keys, dtype=np.uint64).reshape(queries, keys)
    options = dict(
        score_mod=score_mod,
        mask_mod=lambda *_: x["int_tables"].ravel()[np.clip(of_query - of_key, 0, 4)] < 0,
        sinks=x["sinks"].ravel(),
        dropout_factors=(oracles.bits(np.uint32(KEY), index, 32) < (1 - RATE) * 2**32) / (1 - RATE),
    )
    return Extras(x, options)
