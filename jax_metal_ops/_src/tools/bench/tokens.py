"""The contenders for the loss and for sampling.

"jax" is what users commonly write. "tuned jax" is the fastest plain JAX that we know.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_metal_ops as jmo
from jax_metal_ops._src.tools.bench.calls import Call, is_installed, make_input
from jax_metal_ops._src.tools.bench.cases import TOP_K, TOP_P, Case


def operand(case: Case) -> Array:
    return make_input(case.shape, case.dtype)


def _training(loss: Callable[[Array, Array], Array], x: Array) -> Call:
    labels = jnp.asarray(np.random.default_rng(0).integers(0, x.shape[-1], x.shape[:-1], np.int32))
    return Call(jax.jit(jax.value_and_grad(lambda *a: loss(*a).mean())), (x, labels))


def _sampling(sample: Callable[[Array, Array], Array], x: Array) -> Call:
    return Call(jax.jit(sample), (jax.random.key(0), x))


def ours(case: Case, x: Array, implementation: Any) -> list[Call]:
    if case.op == "cross_entropy":
        return [_training(functools.partial(jmo.cross_entropy, implementation=implementation), x)]
    options: Any = {case.op: TOP_P if case.op == "top_p" else TOP_K}
    return [_sampling(functools.partial(jmo.sample, **options, implementation=implementation), x)]


def _optax_loss(x: Array, labels: Array) -> Array:
    """Without optax, the formula that it uses."""
    x = x.astype(np.float32)
    if is_installed("optax"):
        return importlib.import_module("optax").softmax_cross_entropy_with_integer_labels(x, labels)
    return jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


def _one_hot_loss(x: Array, labels: Array) -> Array:
    """Its gradient fuses into one pass, where a gather's needs a scatter."""
    x = x.astype(np.float32)
    picked = jnp.where(jnp.arange(x.shape[-1]) == labels[..., None], x, 0).sum(-1)
    return jax.nn.logsumexp(x, -1) - picked


def _by_sorting(key: Array, x: Array) -> Array:
    descending = jnp.sort(x, descending=True, stable=False)
    masses = jax.nn.softmax(descending.astype(np.float32))
    cutoff = jnp.where(masses.cumsum(-1) - masses < TOP_P, descending, jnp.inf).min(
        -1, keepdims=True
    )
    return jax.random.categorical(key, jnp.where(x >= cutoff, x, -jnp.inf))


def _by_top_k(key: Array, x: Array) -> Array:
    values, indices = jax.lax.top_k(x, TOP_K)
    return jnp.take_along_axis(indices, jax.random.categorical(key, values)[..., None], -1)[..., 0]


def _of_jax(case: Case, x: Array) -> list[Call]:
    if case.op == "cross_entropy":
        return [_training(_optax_loss, x)]
    if case.op == "top_p":
        return [_sampling(_by_sorting, x)]
    # On the CPU, XLA's top_k is fast for f32 only.
    return [_sampling(_by_top_k, x), _sampling(lambda key, x: _by_top_k(key, x.astype("f4")), x)]


def _of_tuned_jax(case: Case, x: Array) -> list[Call]:
    """Our "xla" implementation is plain JAX too. It samples by bisection."""
    more = [_training(_one_hot_loss, x)] if case.op == "cross_entropy" else []
    return [*_of_jax(case, x), *ours(case, x, "xla"), *more]


PEERS = {"jax": _of_jax, "tuned jax": _of_tuned_jax}
