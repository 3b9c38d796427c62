"""Every public op with all its array operands, beside the same thing in plain JAX."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo

SHAPE = (2, 6)


class Twin(NamedTuple):
    name: str
    ours: Callable  # takes the operands by name, and `implementation`
    theirs: Callable  # takes the operands by name
    makers: dict[str, Callable]  # each makes an operand from a NumPy generator

    def __str__(self):
        return self.name

    def operands(self, seed=0):
        """Keys are raw, so that NumPy can stack them."""
        rng = np.random.default_rng(seed)
        return {name: make(rng) for name, make in self.makers.items()}


def _floats(low, high, shape=()):
    return lambda rng: np.asarray(rng.uniform(low, high, shape), np.float32)


def _integers(low, high, shape=(), dtype=np.int32):
    return lambda rng: np.asarray(rng.integers(low, high, shape), dtype)


def _mask(rng):
    """Three entries of each row are live."""
    return rng.permuted(np.tile(np.arange(SHAPE[1]) < 3, (SHAPE[0], 1)), axis=1)


_X, _KEY = _floats(0.5, 2, SHAPE), _integers(0, 2**32, 2, np.uint32)


def _alike(name, module, *fixed, **makers):
    """An op that has JAX's signature. Its first operand is positional."""
    first = next(iter(makers))

    def call(function, **operands):
        return function(operands.pop(first), *fixed, **operands)

    ours = jmo.random if module is jax.random else jmo
    functions = (functools.partial(call, getattr(m, name)) for m in (ours, module))
    return Twin(name, *functions, makers)


def _normalizing(name):
    def theirs(x, where=None, scale=None):
        return getattr(jax.nn, name)(x if scale is None else x * scale, where=where)

    return Twin(name, getattr(jmo, name), theirs, dict(x=_X, where=_mask, scale=_floats(0.5, 2)))


def _position(name, with_value):
    def theirs(a, where=None):
        if where is not None:
            a = jnp.where(where, a, np.inf if name == "min" else -np.inf)
        position = getattr(jnp, f"arg{name}")(a, -1)
        return (getattr(jnp, name)(a, -1), position) if with_value else position

    op = f"{name}_with_index" if with_value else f"arg{name}"
    return Twin(op, functools.partial(getattr(jmo, op), axis=-1), theirs, dict(a=_X, where=_mask))


def cross_entropy(logits, labels, label_smoothing=None):
    logs = jax.nn.log_softmax(logits)
    loss = -jnp.take_along_axis(logs, labels[..., None], -1).squeeze(-1)
    return loss if label_smoothing is None else loss - label_smoothing * (loss + logs.mean(-1))


def _masked_cross_entropy(logits, labels, where=None):
    picked = jnp.take_along_axis(logits, labels[..., None], -1).squeeze(-1)
    return jax.nn.logsumexp(logits, -1, where=where) - picked


def _linear_loss(reduction):
    def theirs(x, w, labels, label_smoothing=None):
        losses = cross_entropy(x @ w, labels, label_smoothing)
        return losses if reduction == "none" else losses.mean()

    return Twin(
        "unreduced " * (reduction == "none") + "linear_cross_entropy",
        functools.partial(jmo.linear_cross_entropy, reduction=reduction),
        theirs,
        dict(
            x=_X,
            w=_floats(-1, 1, (6, 4)),
            labels=_integers(0, 4, 2),
            label_smoothing=_floats(0.1, 0.5),
        ),
    )


def _our_attention(q, k, v, implementation="cpu", **options):
    """By default, so small a call would run no kernel."""
    return jmo.dot_product_attention(
        q, k, v, is_causal=True, **options, implementation=implementation
    )


def _attention(q, k, v, mask=None, query_offset=None, **options):
    """JAX has no offset."""
    offset = 0 if query_offset is None else query_offset[:, None, None, None]
    live = jnp.arange(6) <= jnp.arange(2)[:, None] + offset
    return jax.nn.dot_product_attention(
        q, k, v, mask=live if mask is None else live & mask, **options, implementation="xla"
    )


def sample(key, logits, temperature=None, top_k=None, top_p=None, min_p=None):
    scores = logits if temperature is None else logits / temperature[:, None]
    if top_k is not None:
        higher = jnp.sum(logits[:, None, :] > logits[:, :, None], -1, top_k.dtype)
        scores = jnp.where(higher < top_k[:, None], scores, -1e9)
    if top_p is not None:
        p = jax.nn.softmax(scores)
        above = jnp.sum(p[:, None, :] * (p[:, None, :] > p[:, :, None]), -1)
        scores = jnp.where(above < top_p[:, None], scores, -1e9)
    if min_p is not None:
        gaps = scores - scores.max(-1, keepdims=True)
        scores = jnp.where(gaps >= jnp.log(min_p)[:, None], scores, -1e9)
    return jax.random.categorical(key, scores)


def _normal(key, mean=None, stddev=None):
    z = jax.random.normal(key, SHAPE)
    return z if mean is None else mean + stddev * z


def _sequence(start=0, step=1, stop=None):
    i = jnp.arange(12).reshape(SHAPE)
    if stop is not None:
        i %= ((stop - start) // step).astype(i.dtype) + 1
    return start + i.astype(jnp.result_type(step)) * step


def sparsify(x, start=0):
    groups = [(2, 3), (1, 3), (1, 2), (0, 3), (0, 2), (0, 1), (3,), (2,), (1,), (0,)]
    kept = jnp.array([place in group for group in groups for place in range(4)])
    return jnp.where(kept[(jnp.arange(x.size) + start) % 40].reshape(x.shape), x, 0)


def _sorted_unique(key, **options):
    return jnp.sort(jmo.random.unique(key, (7,), np.int32, 0, 7, **options))


def _fill(name, *arguments, **fixed):
    return functools.partial(getattr(jmo, name), SHAPE, *arguments, **fixed)


_ALL = [
    *map(_normalizing, ("softmax", "log_softmax")),
    _alike("logsumexp", jax.nn, -1, a=_X, where=_mask),
    _alike("logsumexp", jax.nn, -1, a=_X, b=_X)._replace(name="weighted logsumexp"),
    *(
        _alike(name, jnp, -1, a=_X, where=_mask, initial=_floats(0.5, 2))
        for name in ("sum", "prod", "max", "min")
    ),
    _alike("mean", jnp, -1, a=_X, where=_mask),
    _alike("var", jnp, -1, a=_X, where=_mask, ddof=_floats(0, 1)),
    _alike("std", jnp, -1, a=_X, where=_mask),
    *(_alike(name, jnp, -1, a=_mask, where=_mask) for name in ("any", "all")),
    *(_position(name, with_value) for name in ("max", "min") for with_value in (False, True)),
    Twin(
        "cross_entropy",
        jmo.cross_entropy,
        cross_entropy,
        dict(logits=_X, labels=_integers(0, 6, 2), label_smoothing=_floats(0.1, 0.5)),
    ),
    Twin(
        "dot_product_attention",
        _our_attention,
        _attention,
        dict(
            q=_floats(-1, 1, (2, 2, 2, 4)),
            k=_floats(-1, 1, (2, 6, 1, 4)),
            v=_floats(-1, 1, (2, 6, 1, 4)),
            bias=_X,
            mask=_mask,
            scale=_floats(0.5, 2),
            key_value_seq_lengths=_integers(4, 7, 2),
            query_offset=_integers(3, 5, 2),
        ),
    ),
    Twin(
        "sample",
        jmo.sample,
        sample,
        dict(
            key=_KEY,
            logits=_X,
            temperature=_floats(0.5, 2, 2),
            top_k=_integers(2, 6, 2),
            top_p=_floats(0.3, 0.9, 2),
            min_p=_floats(0.3, 0.7, 2),
        ),
    ),
    Twin(
        "full",
        _fill("full"),
        functools.partial(jnp.full, SHAPE),
        dict(fill_value=_floats(0, 9, (2, 1))),
    ),
    Twin("zeros", _fill("zeros"), functools.partial(jnp.zeros, SHAPE), {}),
    Twin("ones", _fill("ones"), functools.partial(jnp.ones, SHAPE), {}),
    Twin("trig", _fill("trig"), lambda: jnp.cos(jnp.arange(12.0)).reshape(SHAPE), {}),
    Twin(
        "sequence",
        _fill("sequence"),
        _sequence,
        dict(start=_floats(0, 1), step=_floats(0.5, 1), stop=_floats(3, 5)),
    ),
    Twin(
        "integer sequence",
        _fill("sequence"),
        _sequence,
        dict(start=_integers(-5, 0), step=_integers(1, 4), stop=_integers(3, 9)),
    ),
    Twin("sparsify", jmo.sparsify, sparsify, dict(x=_X, start=_integers(0, 99))),
    _alike(
        "uniform", jax.random, SHAPE, key=_KEY, minval=_floats(0, 1), maxval=_floats(2, 3, (2, 1))
    ),
    Twin(
        "normal",
        functools.partial(jmo.random.normal, shape=SHAPE),
        _normal,
        dict(key=_KEY, mean=_floats(0, 1), stddev=_floats(1, 2, (2, 1))),
    ),
    _alike(
        "randint",
        jax.random,
        SHAPE,
        key=_KEY,
        minval=_integers(-9, 0),
        maxval=_integers(1, 99, (2, 1)),
    ),
    Twin(
        "unique",
        _sorted_unique,
        lambda key: jnp.sort(jax.random.permutation(key, 7)),
        {"key": _KEY},
    ),
    Twin(
        "top_k",
        functools.partial(jmo.top_k, k=3),
        lambda operand: tuple(jax.lax.top_k(operand, 3)),
        dict(operand=_X),
    ),
    Twin(
        "masked cross_entropy",
        jmo.cross_entropy,
        _masked_cross_entropy,
        dict(logits=_X, labels=_integers(0, 6, 2), where=_mask),
    ),
    *map(_linear_loss, ("mean", "none")),
]
TWINS = {twin.name: twin for twin in _ALL}


def paired_with(ways, where=lambda twin, way: True):
    """Every twin in every way. The slow tier takes three quarters of each twin's and each way's."""
    return [
        pytest.param(twin, way, marks=[pytest.mark.exhaustive] * ((i + j) % 4 > 0))
        for i, twin in enumerate(_ALL)
        for j, way in enumerate(way for way in ways if where(twin, way))
    ]


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def scalar_of(function, operands):
    """A number that depends on the first result, as a function of the float operands, and those.

    There are none if the result is not a float. It brings in no constant of its own.
    """
    floats = {name: x for name, x in operands.items() if is_float(x)}

    def scalar(floats):
        y = jax.tree.leaves(function(**operands | floats))[0]
        return jnp.sum(jnp.tanh(y))

    first = jax.tree.leaves(jax.eval_shape(function, **operands))[0]
    return scalar, floats if is_float(first) else {}
