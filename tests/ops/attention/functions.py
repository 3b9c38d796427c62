"""Score and mask functions that NumPy and JAX can both run, and a check of attention with them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.attention import oracle
from tests.ops.attention.everything import assert_near
from tests.ops.attention.harness import normal

TOLERANCES = dict(float64=1e-12, float32=3e-5, float16=6e-3, bfloat16=4e-2)


class Function(NamedTuple):
    """`apply` takes an array library, the array that `draw` gives, and then the function's own
    arguments."""

    name: str
    apply: Callable
    draw: Callable = lambda sizes: np.float32(0)

    def __str__(self):
        return self.name

    def bound(self, xp, array):
        return lambda *arguments: self.apply(xp, array, *arguments)


def _distance(xp, i, j, most):
    return xp.clip(j - i, -most, most) + most


def _of_head(xp, table, h, index):
    """In JAX this takes the head's row first, so each head gets a table of its own."""
    return table[h][index] if xp is jnp else table[h, index]


def _documents(sizes):
    length = sizes.queries + sizes.keys
    starts = np.random.default_rng(0).random((sizes.batch, length)) < 8 / length
    return starts.cumsum(1, np.int32)


SCORES = [
    Function("soft cap", lambda xp, _, s, b, h, i, j: 2 * xp.tanh(s / 2)),
    Function("wide cap", lambda xp, _, s, b, h, i, j: 9 * xp.tanh(s / 9)),
    Function(
        "learned cap", lambda xp, c, s, b, h, i, j: c * xp.tanh(s / c), lambda _: np.float32(1.5)
    ),
    Function(
        "ALiBi",
        lambda xp, slopes, s, b, h, i, j: s - slopes[h] * abs(j - i),
        lambda sizes: np.float32(0.2 / (1 + np.arange(sizes.heads)) / sizes.keys**0.5),
    ),
    Function(
        "positions",
        lambda xp, _, s, b, h, i, j: (
            s + xp.sin(0.5 * (j - i)) + (h + 1) * xp.tanh(0.1 * (i - j)) + xp.cos(1.0 * i - 2.0 * j)
        ),
    ),
    Function(
        "two for each query",
        lambda xp, w, s, b, h, i, j: s * w[b, i % 7, 0] + w[b, i % 7, 1] * (j % 3),
        lambda sizes: normal((sizes.batch, 7, 2)),
    ),
    Function(
        "one for each key",
        lambda xp, w, s, b, h, i, j: s + w[b, j] * (h + 1),
        lambda sizes: normal((sizes.batch, sizes.keys)),
    ),
    Function(
        "table",
        lambda xp, table, s, b, h, i, j: s + table[_distance(xp, i, j, 20), h],
        lambda sizes: normal((41, sizes.heads)),
    ),
    Function(
        "table for each head",
        lambda xp, table, s, b, h, i, j: s * _of_head(xp, table, h, _distance(xp, i, j, 9)),
        lambda sizes: normal((sizes.heads, 19)),
    ),
    Function("hiding", lambda xp, _, s, b, h, i, j: xp.where((i + j + h) % 5 == 0, -xp.inf, s)),
    Function("without the score", lambda xp, _, s, b, h, i, j: xp.sin(0.1 * j) + 0 * s),
]
MASKS = [
    Function("documents", lambda xp, ids, b, h, i, j: ids[b, i] == ids[b, j], _documents),
    Function("first and recent", lambda xp, _, b, h, i, j: (j < 3) | (abs(i - j) < 5)),
    Function("dilated by head", lambda xp, _, b, h, i, j: (i - j) % (h + 2) == 0),
    Function("whole rows and keys", lambda xp, _, b, h, i, j: (i % 3 != b) & (j // 30 != 1)),
    Function(
        "blocks from a table",
        lambda xp, blocks, b, h, i, j: blocks[i // 8 % 5, j // 16 % 4],
        lambda _: np.random.default_rng(1).random((5, 4)) < 0.5,
    ),
    Function("nothing", lambda xp, _, b, h, i, j: j < 0),
]


def by_name(name):
    return next(each for each in SCORES + MASKS if each.name == name)


def _differentiated(score, hider, cotangent, residual_cotangent, of_score, of_mask, **arguments):
    moved = {name: arguments[name] for name in oracle.Gradients._fields if name in arguments}

    def attend(moved, of_score):
        return jmo.dot_product_attention(
            **(arguments | moved),
            score_mod=score and score.bound(jnp, of_score),
            mask_mod=hider and hider.bound(jnp, of_mask),
            return_residual=True,
            residual_dtype=residual_cotangent.dtype,
        )

    (output, residual), pull_back = jax.vjp(attend, moved, of_score)
    gradients, captured = pull_back((cotangent, residual_cotangent))
    return dict(output=output, residual=residual, captured=captured) | gradients


def _captured_gradient(score, array, cotangent, residual_cotangent, **arguments):
    """Moves one entry at a time by a complex step."""
    t = oracle.terms(**arguments)
    of_results, _ = oracle.pulled_back(t, cotangent, residual_cotangent)
    pairs = oracle.indices(t.live.shape, arguments.get("query_offset"))
    gradient = np.zeros(np.shape(array))
    for index in np.ndindex(gradient.shape):
        moved = np.array(array, np.complex128)
        moved[index] += oracle.STEP
        slopes = np.imag(score.bound(np, moved)(t.scores, *pairs)) / abs(oracle.STEP)
        gradient[index] = (of_results * np.where(t.live, slopes, 0)).sum()
    return gradient


@np.errstate(all="ignore")
def exact(score, hider, cotangent, residual_cotangent, of_score, of_mask, **arguments):
    arguments["score_mod"] = score and score.bound(np, of_score)
    arguments["mask_mod"] = hider and hider.bound(np, of_mask)
    wide = {"query": arguments["query"].astype(residual_cotangent.dtype)}
    output, residual = oracle.attention(**(arguments | wide), return_residual=True)
    gradients = oracle.gradients(cotangent, **arguments, residual_cotangent=residual_cotangent)
    captured = score and _captured_gradient(
        score, of_score, cotangent, residual_cotangent, **arguments
    )
    return (
        dict(output=output, residual=residual, captured=captured if score else 0)
        | gradients._asdict()
    )


def operands(sizes, score, hider):
    return dict(
        of_score=score.draw(sizes) if score else np.float32(0),
        of_mask=hider.draw(sizes) if hider else np.float32(0),
        residual_cotangent=normal(sizes.query[:-1], seed=7),
    )


def run(backend, layout, score=None, hider=None, **arguments):
    """Gives the output, the residual, and the gradients. That of the score function's array is
    named "captured"."""

    arguments = operands(layout.sizes, score, hider) | arguments
    expecting = backend.expecting_kernels(backend.named("attention_gradient"))
    with expecting, jax.default_matmul_precision("highest"):
        return backend.run(
            partial(_differentiated, score, hider), strategy=layout.strategy, **arguments
        )


def assert_all_near(results, expected, dtype):
    """A query with no key has a huge residual, which must not widen the tolerance of the others."""
    for name, result in results.items():
        actual, right = (
            np.maximum(np.float64(x), -1e3) if name == "residual" else x
            for x in (result, expected[name])
        )
        scaled = np.where(right == -1e3, 1e3, 1) if name == "residual" else 1
        assert_near({name: actual / scaled}, {name: right / scaled}, TOLERANCES[str(dtype)])


def check(backend, layout, score=None, hider=None, **arguments):
    results = run(backend, layout, score, hider, **arguments)
    arguments = operands(layout.sizes, score, hider) | arguments
    expected = exact(score, hider, **arguments)
    scaled = dict(results)
    if "scale" in results:
        # The queries' terms may nearly cancel, but their rounding errors do not.
        terms = (expected["query"] * np.float64(arguments["query"])).sum(-1) / arguments["scale"]
        size = max(1, np.linalg.norm(terms) / 2)
        scaled["scale"], expected["scale"] = results["scale"] / size, expected["scale"] / size
    assert_all_near(scaled, expected, layout.dtype)
    return results
