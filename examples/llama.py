"""A Llama in plain JAX, with a KV cache. The caller supplies its attention functions."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TOP_K, TEMPERATURE = 40, 0.2

Weights = dict[str, Any]
Cache = list[tuple[Array, ...]]  # It holds each layer's keys and values.


class Config(NamedTuple):
    layers: int
    heads: int
    key_heads: int
    head_size: int
    hidden: int
    vocabulary: int
    rope_theta: float = 100_000
    epsilon: float = 1e-5


class Attention(NamedTuple):
    """One way to compute attention, and the layout of the KV cache that it needs.

    Queries, and new keys and values, have the shape (batch, positions, heads, head size).

    Attributes:
      prefill: Computes causal attention from the queries, keys and values of a prompt.
      decode: Computes attention from one query, the cached keys and values, and its position.
      for_cache: Converts new keys and values to the layout of the cache.
      position_axes: The axes along which the cached keys and the cached values hold positions.
    """

    prefill: Callable[[Array, Array, Array], Array]
    decode: Callable[[Array, Array, Array, Array], Array]
    for_cache: Callable[[Array, Array], tuple[Array, Array]] = lambda k, v: (k, v)
    position_axes: tuple[int, int] = (1, 1)


def stored_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields the name and shape of each array in a checkpoint from Hugging Face."""
    width, narrow = config.heads * config.head_size, config.key_heads * config.head_size
    yield "model.embed_tokens.weight", (config.vocabulary, width)
    yield "model.norm.weight", (width,)
    for layer in range(config.layers):
        for name, shape in {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (narrow, width),
            "self_attn.v_proj": (narrow, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (config.hidden, width),
            "mlp.up_proj": (config.hidden, width),
            "mlp.down_proj": (width, config.hidden),
        }.items():
            yield f"model.layers.{layer}.{name}.weight", shape


def seeded_checkpoint(config: Config) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        name: 0.02 * rng.standard_normal(shape, np.float32) + (len(shape) == 1)
        for name, shape in stored_shapes(config)
    }


def from_checkpoint(config: Config, stored: Mapping[str, np.ndarray], dtype: str) -> Weights:
    """Loads a checkpoint's weights, and concatenates the matrices that multiply the same input."""

    def joined(prefix: str, *names: str) -> Array:
        arrays = [stored[f"model.{prefix}{name}.weight"] for name in names]
        return jax.device_put(np.concatenate(arrays).astype(jnp.dtype(dtype)))

    layers = [
        {
            "attention_norm": joined(layer, "input_layernorm"),
            "qkv": joined(f"{layer}self_attn.", "q_proj", "k_proj", "v_proj"),
            "mix": joined(layer, "self_attn.o_proj"),
            "mlp_norm": joined(layer, "post_attention_layernorm"),
            "up": joined(f"{layer}mlp.", "gate_proj", "up_proj"),
            "down": joined(layer, "mlp.down_proj"),
        }
        for layer in (f"layers.{i}." for i in range(config.layers))
    ]
    return {"embedding": joined("", "embed_tokens"), "layers": layers, "norm": joined("", "norm")}


def linear(x: Array, matrix: Array) -> Array:
    """Computes `x @ matrix.T`. A CPU multiplies a few rows faster with the matrix on the left."""
    if x.size > 64 * x.shape[-1]:
        return x @ matrix.T
    return jnp.moveaxis(jnp.tensordot(matrix, x, (1, -1)), 0, -1)


def sample(key: Array, logits: Array) -> Array:
    best, tokens = lax.top_k(logits, TOP_K)
    chosen = jax.random.categorical(key, best / TEMPERATURE)
    return jnp.take_along_axis(tokens, chosen[:, None], 1)[:, 0]


class Llama(NamedTuple):
    config: Config
    attention: Attention

    def norm(self, x: Array, gain: Array) -> Array:
        wide = x.astype(np.float32)
        power = jnp.mean(wide * wide, -1, keepdims=True)
        return (wide * lax.rsqrt(power + self.config.epsilon)).astype(x.dtype) * gain

    def logits(
        self, w: Weights, tokens: Array, positions: Array, attend: Callable[..., Array]
    ) -> Array:
        """Returns the logits of the token that follows the last one.

        `attend` computes a layer's attention, from the layer's number and its q, k and v.
        """
        heads, key_heads, size = self.config.heads, self.config.key_heads, self.config.head_size
        angles = positions[:, None, None] * self.config.rope_theta ** (
            -np.arange(0, size, 2) / size
        )
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def rotate(x: Array) -> Array:
            a, b = jnp.split(x, 2, -1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

        x = w["embedding"][tokens]
        for number, layer in enumerate(w["layers"]):
            qkv = linear(self.norm(x, layer["attention_norm"]), layer["qkv"])
            q, k, v = jnp.split(qkv.reshape(*tokens.shape, -1, size), [heads, heads + key_heads], 2)
            x += linear(attend(number, rotate(q), rotate(k), v).reshape(x.shape), layer["mix"])
            gate, up = jnp.split(linear(self.norm(x, layer["mlp_norm"]), layer["up"]), 2, -1)
            x += linear(jax.nn.silu(gate) * up, layer["down"])
        return linear(self.norm(x[:, -1], w["norm"]), w["embedding"]).astype(np.float32)

    def prefill(self, capacity: int, w: Weights, prompt: Array) -> tuple[Array, Cache]:
        """Returns the logits that follow the prompt, and a cache with `capacity` positions."""
        cache = []

        def attend(_: int, q: Array, k: Array, v: Array) -> Array:
            room = [(0, 0), (0, capacity - k.shape[1]), (0, 0), (0, 0)]
            cache.append(self.attention.for_cache(jnp.pad(k, room), jnp.pad(v, room)))
            return self.attention.prefill(q, k, v)

        return self.logits(w, prompt, jnp.arange(prompt.shape[1]), attend), cache

    def decode(
        self, count: int, w: Weights, cache: Cache, token: Array, start: Array
    ) -> tuple[Array, Array, Cache]:
        """Draws the `count` tokens that follow `token`, which is at position `start`.

        It returns the logits of the first new token, all the new tokens, and the updated cache. If
        you donate the cache, it is updated in place.
        """

        def step(carry: tuple[Array, Cache], position: Array) -> tuple[Any, Any]:
            token, cache = carry[0], list(carry[1])

            def attend(layer: int, q: Array, k: Array, v: Array) -> Array:
                new, axes = self.attention.for_cache(k, v), self.attention.position_axes
                cache[layer] = tuple(
                    lax.dynamic_update_slice_in_dim(cached, x, position, axis)
                    for cached, x, axis in zip(cache[layer], new, axes, strict=True)
                )
                return self.attention.decode(q, *cache[layer], position)

            logits = self.logits(w, token[:, None], position[None], attend)
            token = sample(jax.random.key(position), logits)
            return (token, cache), (logits, token)

        (_, cache), (logits, tokens) = lax.scan(step, (token, cache), start + jnp.arange(count))
        return logits[0], tokens.T, cache
