"""What `check` tries, and the right answers."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops._src import reference, reference_fill, reference_tokens

# Between them these reach every strategy under each device's own tuning.
_LAYOUTS = [
    ((300, 24), (1,)),
    ((40, 1001), (1,)),
    ((270, 16_501), (1,)),
    ((2, 300_001), (1,)),
    ((5, 24, 96), (1,)),
    ((270, 1100, 8), (1,)),
    ((9000, 40), (0,)),
    ((14_001, 301), (0,)),
    ((7, 5, 333), (0, 2)),
]
_OPS = ["softmax", "softmax_tangent", "sum", "max", "var", "logsumexp", "argmin"]
_DTYPES = ["float32", "bfloat16", "float16"]


class Case(NamedTuple):
    op: str
    dtype: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    masked: bool


def _fill(op: str, x: np.ndarray, name: Any) -> tuple[Any, Any]:
    i, options = reference_fill.indices(x.shape), {"dtype": x.dtype, "implementation": name}
    if op in ("zeros", "ones"):
        return getattr(jmo, op)(x.shape, **options), getattr(np, op)(x.shape)
    if op == "sequence":
        return jmo.sequence(x.shape, 1, 0.1, stop=99, **options), reference_fill.sequence(
            i, 1, 0.1, 981
        )
    if op == "trig":
        return jmo.trig(x.shape, **options), reference_fill.trig(i, "cos")
    return jmo.sparsify(x, implementation=name), reference_fill.sparsify(i, x)


def _draw(op: str, x: np.ndarray, name: Any) -> tuple[Any, Any]:
    """These promise JAX's own answer."""
    rest: Any = {"randint": (-7, 1000), "uniform": (x.dtype, -1.3, 2.9), "normal": (x.dtype,)}[op]
    arguments = jax.random.key(0), x.shape, *rest
    return getattr(jmo.random, op)(*arguments, implementation=name), getattr(jax.random, op)(
        *arguments
    )


def _nibbles(op: str, x: np.ndarray, name: Any) -> tuple[Any, Any]:
    arguments = jax.random.key(0), x.shape, -7, 8
    ours = jmo.random.randint(*arguments, jnp.int4, implementation=name)
    return np.asarray(ours).astype(np.int8), jax.random.randint(*arguments)


def _token(op: str, x: np.ndarray, name: Any) -> tuple[Any, Any]:
    key, labels = np.array([1, 2], np.uint32), np.arange(len(x))
    if op == "sample":
        expected = reference_tokens.sample(key, x, reference_tokens.support(x, 1.0, 500, 0.7))
        return jmo.sample(key, x, top_k=500, top_p=0.7, implementation=name), expected
    gradient = jax.grad(lambda x: jmo.cross_entropy(x, labels, implementation=name).sum())(x)
    return gradient, reference_tokens.cross_entropy(x, labels)[1]


_INDEXED = dict.fromkeys(("zeros", "ones", "sequence", "trig", "sparsify"), _fill)
_INDEXED |= dict.fromkeys(("uniform", "normal", "randint"), _draw)
_INDEXED |= dict.fromkeys(("sample", "cross_entropy"), _token) | {"randint4": _nibbles}


def cases() -> Iterator[Case]:
    for (i, layout), (j, op) in itertools.product(enumerate(_LAYOUTS), enumerate(_OPS)):
        yield Case(op, _DTYPES[(i + j) % 3], *layout, masked=(i + j) % 2 == 0 and op != "max")
    for op, dtype in (("sum", "int8"), ("argmin", "uint16"), ("max", "int32"), ("all", "bool")):
        yield Case(op, dtype, *_LAYOUTS[1], masked=False)
    for i, op in enumerate(_INDEXED):
        for j, layout in enumerate(_LAYOUTS[1:4:2]):
            yield Case(op, _DTYPES[(i + j) % 3], *layout, masked=False)


def answers(case: Case, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The implementation's answer, and the oracle's."""
    rng = np.random.default_rng(0)
    x, g = (3 * rng.standard_normal((2, *case.shape))).astype(jnp.dtype(case.dtype))
    where = rng.random(case.shape[-1]) < 0.8 if case.masked else None
    if case.dtype in _DTYPES:
        x.flat[[1, x.size - 1]] = np.nan, -np.inf
    if case.op in _INDEXED:
        ours, expected = _INDEXED[case.op](case.op, x, name)
        return np.asarray(ours), np.asarray(expected).astype(np.float64)
    options: dict[str, Any] = {"axis": case.axes, "where": where}

    function = getattr(jmo, case.op.removesuffix("_tangent"))
    if case.op == "softmax_tangent":
        y, pull_back = jax.vjp(functools.partial(function, **options, implementation=name), x)
        return np.asarray(pull_back(g)[0]), reference.softmax_tangent(case.op, y, g, **options)
    actual = np.asarray(function(x, **options, implementation=name))
    if case.op == "softmax":
        return actual, reference.softmax(x, **options)
    return actual, reference.reduce(case.op, x, **options)
