"""Meets a fault in a new process, since the runtime keeps its device, pipelines and warning.

Takes the double's settings as JSON, and prints what came of each call as JSON.
"""

import json
import sys

import _jax_metal_ops as native
import numpy as np

import jax_metal_ops as jmo
from tests.gpu.metal import double

X = np.random.default_rng(0).normal(size=(4, 3000)).astype(np.float32)
EXPECTED = np.exp(X) / np.exp(X).sum(1, keepdims=True)


def metal_calls() -> int:
    counts = native.counts().items()
    return sum(n for key, n in counts if key.startswith("metal/") and key != "metal/compile")


def outcome(implementation: str | None) -> str:
    """The implementation that gave the right answer, or the error."""
    before = metal_calls()
    try:
        y = np.asarray(jmo.softmax(X, implementation=implementation))
    except RuntimeError as error:
        return str(error)
    np.testing.assert_allclose(y, EXPECTED, rtol=1e-5)
    return "metal" if metal_calls() > before else "cpu"


if __name__ == "__main__":
    with double.settings(**json.loads(sys.argv[1])):
        report = {
            "listed": "metal" in jmo.implementations(),
            "named": outcome("metal"),
            "automatic": [outcome(None), outcome(None)],
        }
    report |= {"afterwards": outcome("metal"), "violations": double.take_violations()}
    print(json.dumps(report))
