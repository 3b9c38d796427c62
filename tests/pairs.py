"""Pairs each public function with the same computation in ordinary JAX.

A pair gives its function every array operand that it can take, so that tests can guard, map or
shard the operands one at a time. A pair's name starts with the name of its function.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_metal_ops as jmo
from jax_metal_ops._src.cases import ENTRIES
from jax_metal_ops._src.cases.oracles import SPARSITY_PATTERN

SHAPE = (2, 6)


class Pair(NamedTuple):
    """Both functions take the operands by name, and ours also takes `implementation`.

    Each of the makers draws one operand from a NumPy generator.
    """

    name: str
    ours: Callable
    theirs: Callable
    makers: dict[str, Callable]

    def __str__(self):
        return self.name

    def operands(self, seed=0):
        """Draws the operands. A key is raw, so that NumPy can stack several."""
        rng = np.random.default_rng(seed)
        return {name: make(rng) for name, make in self.makers.items()}


def _floats(low, high, shape=()):
    return lambda rng: np.asarray(rng.uniform(low, high, shape), np.float32)


def _integers(low, high, shape=(), dtype=np.int32):
    return lambda rng: np.asarray(rng.integers(low, high, shape), dtype)


def _mask(rng):
    """Draws a mask that keeps three entries of each row."""
    return rng.permuted(np.tile(np.arange(SHAPE[1]) < 3, (SHAPE[0], 1)), axis=1)


_X, _KEY = _floats(0.5, 2, SHAPE), _integers(0, 2**32, 2, np.uint32)
_SMOOTHING = _floats(0.1, 0.5)


def _drop_in(name, *fixed, **makers):
    """Pairs a function with its entry's reference. The first operand is passed by position."""
    entry, first = ENTRIES[name.split()[0]], next(iter(makers), None)

    def call(function, **operands):
        leading = [operands.pop(first)] if first else []
        return function(*leading, *fixed, **operands)

    functions = (partial(call, f) for f in (entry.ours(), entry.reference))
    return Pair(name.removeprefix("random."), *functions, makers)


def _normalizing(name):
    def theirs(x, where=None, scale=None):
        return ENTRIES[name].reference(x if scale is None else x * scale, where=where)

    return Pair(name, getattr(jmo, name), theirs, dict(x=_X, where=_mask, scale=_floats(0.5, 2)))


def _position(name, with_value):
    def theirs(a, where=None):
        if where is not None:
            a = jnp.where(where, a, np.inf if name == "min" else -np.inf)
        position = getattr(jnp, f"arg{name}")(a, -1)
        return (getattr(jnp, name)(a, -1), position) if with_value else position

    op = f"{name}_with_index" if with_value else f"arg{name}"
    return Pair(op, partial(getattr(jmo, op), axis=-1), theirs, dict(a=_X, where=_mask))


def cross_entropy(logits, labels, label_smoothing=None):
    logs = jax.nn.log_softmax(logits)
    loss = -jnp.take_along_axis(logs, labels[..., None], -1).squeeze(-1)
    return loss if label_smoothing is None else loss - label_smoothing * (loss + logs.mean(-1))


def _masked_cross_entropy(logits, labels, where=None):
    picked = jnp.take_along_axis(logits, labels[..., None], -1).squeeze(-1)
    return jax.nn.logsumexp(logits, -1, where=where) - picked


def _loss(name, theirs, **makers):
    return Pair(
        name, jmo.cross_entropy, theirs, dict(logits=_X, labels=_integers(0, 6, 2), **makers)
    )


def _linear_loss(name, reduction):
    def theirs(x, w, labels, label_smoothing=None):
        losses = cross_entropy(x @ w, labels, label_smoothing)
        return losses if reduction == "none" else losses.mean()

    ours = partial(jmo.linear_cross_entropy, reduction=reduction)
    w, labels = _floats(-1, 1, (6, 4)), _integers(0, 4, 2)
    return Pair(name, ours, theirs, dict(x=_X, w=w, labels=labels, label_smoothing=_SMOOTHING))


def _our_attention(q, k, v, implementation="cpu", **options):
    """Names the CPU's kernel, because the default would leave so small a call to XLA."""
    return jmo.dot_product_attention(
        q, k, v, is_causal=True, **options, implementation=implementation
    )


def _attention(q, k, v, mask=None, query_offset=None, **options):
    """JAX's function takes no offset, so this builds the causal mask itself."""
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
    kept = jnp.asarray(SPARSITY_PATTERN)
    return jnp.where(kept[(jnp.arange(x.size) + start) % kept.size].reshape(x.shape), x, 0)


def _sorted_unique(key, **options):
    return jnp.sort(jmo.random.unique(key, (7,), np.int32, 0, 7, **options))


def _sorted_permutation(key):
    return jnp.sort(jax.random.permutation(key, 7))


def _top_3(operand):
    return tuple(jax.lax.top_k(operand, 3))


def _fill(name, theirs, **makers):
    return Pair(name, partial(getattr(jmo, name.split()[0]), SHAPE), theirs, makers)


_ATTENTION_OPERANDS = dict(
    q=_floats(-1, 1, (2, 2, 2, 4)),
    k=_floats(-1, 1, (2, 6, 1, 4)),
    v=_floats(-1, 1, (2, 6, 1, 4)),
    bias=_X,
    mask=_mask,
    scale=_floats(0.5, 2),
    key_value_seq_lengths=_integers(4, 7, 2),
    query_offset=_integers(3, 5, 2),
)
_FILTERS = dict(
    temperature=_floats(0.5, 2, 2),
    top_k=_integers(2, 6, 2),
    top_p=_floats(0.3, 0.9, 2),
    min_p=_floats(0.3, 0.7, 2),
)
_INTEGER_STEPS = dict(start=_integers(-5, 0), step=_integers(1, 4), stop=_integers(3, 9))
_INTEGER_BOUNDS = dict(minval=_integers(-9, 0), maxval=_integers(1, 99, (2, 1)))
_MOMENTS = dict(mean=_floats(0, 1), stddev=_floats(1, 2, (2, 1)))


def _smoothed(pairwise, softmax, x, y, width, values, **options):
    pairs = pairwise(lambda a, b: -jnp.sum(jnp.square(a - b)) / width, x, y, **options)
    return softmax(pairs, 1) @ values


_PAIRWISE = Pair(
    "pairwise",
    partial(_smoothed, jmo.pairwise, jmo.softmax),
    partial(_smoothed, ENTRIES["pairwise"].reference, jax.nn.softmax),
    dict(x=_X, y=_X, width=_floats(4, 8), values=_floats(0, 1, (2,))),
)

_ALL = [
    *map(_normalizing, ("softmax", "log_softmax")),
    _drop_in("logsumexp", -1, a=_X, where=_mask),
    _drop_in("logsumexp weighted", -1, a=_X, b=_X),
    *(
        _drop_in(name, -1, a=_X, where=_mask, initial=_floats(0.5, 2))
        for name in ("sum", "prod", "max", "min")
    ),
    _drop_in("mean", -1, a=_X, where=_mask),
    _drop_in("var", -1, a=_X, where=_mask, ddof=_floats(0, 1)),
    _drop_in("std", -1, a=_X, where=_mask),
    *(_drop_in(name, -1, a=_mask, where=_mask) for name in ("any", "all")),
    *(_position(name, with_value) for name in ("max", "min") for with_value in (False, True)),
    _loss("cross_entropy", cross_entropy, label_smoothing=_SMOOTHING),
    Pair("dot_product_attention", _our_attention, _attention, _ATTENTION_OPERANDS),
    Pair("sample", jmo.sample, sample, dict(key=_KEY, logits=_X, **_FILTERS)),
    _fill("full", partial(jnp.full, SHAPE), fill_value=_floats(0, 9, (2, 1))),
    _drop_in("zeros", SHAPE),
    _drop_in("ones", SHAPE),
    _fill("trig", lambda: jnp.cos(jnp.arange(12.0)).reshape(SHAPE)),
    _fill("sequence", _sequence, start=_floats(0, 1), step=_floats(0.5, 1), stop=_floats(3, 5)),
    _fill("sequence of integers", _sequence, **_INTEGER_STEPS),
    Pair("sparsify", jmo.sparsify, sparsify, dict(x=_X, start=_integers(0, 99))),
    _drop_in("random.uniform", SHAPE, key=_KEY, minval=_floats(0, 1), maxval=_floats(2, 3, (2, 1))),
    Pair("normal", partial(jmo.random.normal, shape=SHAPE), _normal, dict(key=_KEY, **_MOMENTS)),
    _drop_in("random.randint", SHAPE, key=_KEY, **_INTEGER_BOUNDS),
    Pair("unique", _sorted_unique, _sorted_permutation, dict(key=_KEY)),
    Pair("top_k", partial(jmo.top_k, k=3), _top_3, dict(operand=_X)),
    _loss("cross_entropy masked", _masked_cross_entropy, where=_mask),
    _linear_loss("linear_cross_entropy", "mean"),
    _linear_loss("linear_cross_entropy unreduced", "none"),
    _PAIRWISE,
]
PAIRS = {pair.name: pair for pair in _ALL}


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def scalar_of(function, operands):
    """Returns a scalar function to differentiate, and the float operands that it takes.

    The scalar depends on the first result of `function`, and uses no constant that could trip a
    guard. If that result is not a float, there are no operands to differentiate.
    """
    floats = {name: x for name, x in operands.items() if is_float(x)}

    def scalar(floats):
        y = jax.tree.leaves(function(**operands | floats))[0]
        return jnp.sum(jnp.tanh(y))

    first = jax.tree.leaves(jax.eval_shape(function, **operands))[0]
    return scalar, floats if is_float(first) else {}
