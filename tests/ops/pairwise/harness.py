"""Points, formulas and tunings that the tests of the pairwise reductions share."""

from typing import NamedTuple

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src.cases import ENTRIES
from jax_metal_ops._src.compat import enable_x64

stored = ENTRIES["pairwise"].reference


def square(a, b):
    return jnp.sum((a - b) ** 2)


def closeness(a, b):
    return -square(a, b)


def points(rows, columns, features=3, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((n, features)).astype(jnp.dtype(dtype)) for n in (rows, columns)]


def lattice(rows, columns, features=3, dtype="float32"):
    """Points with small whole coordinates, whose distances are exact and often tie."""
    return [np.round(2 * x).astype(jnp.dtype(dtype)) for x in points(rows, columns, features)]


def squares(x, y):
    return ((np.float64(x)[:, None] - np.float64(y)) ** 2).sum(-1)


def in_f64(function, *arrays):
    """Runs plain JAX in float64 on the CPU. It is the oracle for derivatives."""
    with enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: np.float64(x) if x.dtype.kind == "f" else x, arrays)
        return jax.tree.map(np.asarray, jax.jit(function)(*wide))


def assert_near(actual, expected, error=2e-5):
    """Compares two trees of arrays, each relative to its largest entry."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == e.shape
        size = np.abs(e[np.isfinite(e)]).max(initial=0)
        np.testing.assert_allclose(np.float64(a), e, rtol=error, atol=error * size)


class Layout(NamedTuple):
    """A grid that reaches one strategy on the CPU, and one shape of the GPUs' kernel."""

    name: str
    rows: int
    columns: int
    on_cpu: str | None
    on_gpu: str
    tuning: dict = {}  # noqa: RUF012

    def __str__(self):
        return self.name

    def on(self, backend):
        native.override_tuning(self.tuning)
        return self

    def strategy(self, backend):
        return backend.named(self.on_gpu if backend.is_gpu else self.on_cpu)


_LARGE = {"pair_small_cost": 0, "pair_threads": 32, "pair_tile": 16, "pair_part_columns": 4}
_WHOLE = _LARGE | {"pair_busy_threads": 0, "pair_selecting_threads": 0}
LAYOUTS = [
    Layout("several rows in a thread", 250, 45, "pairwise", "pairwise", _WHOLE),
    Layout("parts", 120, 203, "pairwise", "split_pairwise", _LARGE),
    Layout("few rows", 2, 3001, "pairwise_few_rows", "split_pairwise", _LARGE),
    Layout("lanes", 21, 500, None, "pairwise"),
]
