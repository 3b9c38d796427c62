"""The calls that the tests of faults make in a fresh process."""

from collections.abc import Callable

import _jax_metal_ops as native
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.attention import oracle
from tests.gpu.metal import mock

X = np.random.default_rng(0).normal(size=(4, 3000)).astype(np.float32)
EXPECTED = np.exp(X) / np.exp(X).sum(1, keepdims=True)


def softmax(implementation: str | None) -> None:
    y = jmo.softmax(X, implementation=implementation)
    np.testing.assert_allclose(np.asarray(y), EXPECTED, rtol=1e-5)


def attention(implementation: str | None) -> None:
    x = X[0, :512].reshape(64, 1, 8)  # The default would leave a much smaller array to XLA.
    y = jmo.dot_product_attention(x, x, x, implementation=implementation)
    np.testing.assert_allclose(np.asarray(y), oracle.attention(x, x, x), atol=1e-5)


def nearest(implementation: str | None) -> None:
    x, y = X[0, :40], X[1, :50]
    distances = jmo.pairwise(lambda a, b: abs(a - b), x, y, implementation=implementation)
    np.testing.assert_array_equal(jmo.argmin(distances, 1), abs(x[:, None] - y).argmin(1))


def metal_calls() -> int:
    counts = native.counts().items()
    return sum(n for key, n in counts if key.startswith("metal/") and key != "metal/compile")


def outcome(op: Callable[[str | None], None], implementation: str | None) -> str:
    """Returns the name of the implementation that gave the right answer, or else the error."""
    before = metal_calls()
    try:
        op(implementation)
    except (RuntimeError, ValueError) as error:  # JAX raises ValueError when a repeated call fails.
        return str(error)
    return "metal" if metal_calls() > before else "cpu"


def probe(settings: dict[str, int], op: Callable[[str | None], None] = softmax) -> dict:
    """Reports the outcomes of calls with the mock's settings changed, and of one afterwards."""
    with mock.settings(**settings):
        report = {
            "listed": "metal" in jmo.implementations(),
            "named": outcome(op, "metal"),
            "automatic": [outcome(op, None), outcome(op, None)],
        }
        if op is attention:
            report["softmax"] = outcome(softmax, None)
    return report | {"afterwards": outcome(op, "metal"), "violations": mock.take_violations()}
