"""DistilGPT2 in plain JAX, with `jmo.softmax` in its attention and `jmo.sample` to pick its tokens.

Generates text, and compares generation and prefill with the same model in plain JAX alone.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jax_metal_ops as jmo

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, WIDTH, CONTEXT, VOCABULARY = 6, 12, 768, 1024, 50257
SCALE = (WIDTH // HEADS) ** -0.5
TEMPERATURE, TOP_P = 0.8, 0.9

Weights = dict[str, Array]
Cache = dict[str, Array]  # each layer's keys and values, as (2, heads, tokens, head width)


class Ops(NamedTuple):
    softmax: Callable[[Array, Array | None], Array]  # of scores and a mask, or causal with none
    sample: Callable[[Array, Array], Array]


def our_ops(implementation: Any) -> Ops:
    def softmax(scores: Array, mask: Array | None) -> Array:
        return jmo.softmax(
            scores, where=mask, scale=SCALE, is_causal=mask is None, implementation=implementation
        )

    options = {"temperature": TEMPERATURE, "top_p": TOP_P, "implementation": implementation}
    return Ops(softmax, functools.partial(jmo.sample, **options))


def plain_softmax(scores: Array, mask: Array | None) -> Array:
    mask = jnp.tri(scores.shape[-1], dtype=bool) if mask is None else mask
    return jax.nn.softmax(jnp.where(mask, scores * SCALE, -jnp.inf))


def plain_sample(key: Array, logits: Array) -> Array:
    scores = logits / TEMPERATURE
    descending = jnp.sort(scores, descending=True, stable=False)
    masses = jax.nn.softmax(descending)
    cutoff = jnp.where(masses.cumsum() - masses < TOP_P, descending, jnp.inf).min()
    return jax.random.categorical(key, jnp.where(scores >= cutoff, scores, -jnp.inf))


def layer_norm(w: Weights, name: str, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]


def dense(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def forward(
    ops: Ops, w: Weights, tokens: Array, start: Any = 0, cache: Cache | None = None
) -> Array:
    """The logits that follow the last token. With a cache, the tokens go into it at `start`."""
    positions = start + jnp.arange(len(tokens))
    x = w["wte.weight"][tokens] + w["wpe.weight"][positions]
    for layer in (f"h.{i}" for i in range(LAYERS)):
        qkv = dense(w, f"{layer}.attn.c_attn", layer_norm(w, f"{layer}.ln_1", x))
        qkv = qkv.reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
        (q, k, v), mask = qkv, None
        if cache is not None:
            k, v = cache[layer] = jax.lax.dynamic_update_slice_in_dim(
                cache[layer], qkv[1:], start, 2
            )
            mask = jnp.arange(k.shape[1]) <= positions[:, None]
        mixed = ops.softmax(q @ k.mT, mask) @ v
        x += dense(w, f"{layer}.attn.c_proj", mixed.swapaxes(0, 1).reshape(x.shape))
        hidden = dense(w, f"{layer}.mlp.c_fc", layer_norm(w, f"{layer}.ln_2", x))
        x += dense(w, f"{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    return w["wte.weight"] @ layer_norm(w, "ln_f", x[-1])


def generate(ops: Ops, count: int, w: Weights, prompt: Array) -> Array:
    shape = (2, HEADS, len(prompt) + count, WIDTH // HEADS)
    cache = {f"h.{i}": jnp.zeros(shape) for i in range(LAYERS)}
    logits = forward(ops, w, prompt, 0, cache)

    def step(carry: tuple[Array, Cache], position: Array) -> tuple[tuple[Array, Cache], Array]:
        logits, cache = carry
        token = ops.sample(jax.random.key(position), logits)
        return (forward(ops, w, token[None], position, cache), cache), token

    return jax.lax.scan(step, (logits, cache), len(prompt) + jnp.arange(count))[1]


def random_weights() -> Weights:
    rng = np.random.default_rng(0)
    shapes = {"wte": (VOCABULARY, WIDTH), "wpe": (CONTEXT, WIDTH), "ln_f": (WIDTH,)}
    for i in range(LAYERS):
        shapes |= {
            f"h.{i}.ln_1": (WIDTH,),
            f"h.{i}.ln_2": (WIDTH,),
            f"h.{i}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{i}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{i}.mlp.c_fc": (WIDTH, 4 * WIDTH),
            f"h.{i}.mlp.c_proj": (4 * WIDTH, WIDTH),
        }
    weights = {}
    for name, shape in shapes.items():
        noise = 0.02 * rng.standard_normal(shape, np.float32)
        weights[f"{name}.weight"] = jnp.asarray(noise + (len(shape) == 1))
        weights[f"{name}.bias"] = jnp.zeros(shape[-1])
    return weights


def load() -> tuple[Weights, Callable[[str], list[int]], Callable[[list[int]], str]]:
    """The weights, and functions from text to tokens and back."""
    try:
        tokenizer_file = hf_hub_download(MODEL, "tokenizer.json")
        weights_file = hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:  # the hub's client has no common type for its failures
        print(f"Could not get {MODEL} from Hugging Face ({type(error).__name__}).")
        print("Running on seeded random weights, so the output is token numbers, not text.\n")
        return random_weights(), lambda text: list(text.encode()), str
    tokenizer = Tokenizer.from_file(tokenizer_file).compile()
    stored = load_file(weights_file)
    weights = {name.removeprefix("transformer."): jnp.asarray(v) for name, v in stored.items()}
    return weights, lambda text: list(map(int, tokenizer.encode(text).ids)), tokenizer.decode


def race(function: Callable[..., Array], models: dict[str, Ops], *arguments: Any) -> dict[str, Any]:
    """For each model, its result, its median time in seconds, and its temporary bytes."""
    compiled = {
        name: jax.jit(functools.partial(function, ops)).lower(*arguments).compile()
        for name, ops in models.items()
    }
    results = {name: model(*arguments).block_until_ready() for name, model in compiled.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(5):
        for name, model in compiled.items():
            start = time.perf_counter()
            model(*arguments).block_until_ready()
            times[name].append(time.perf_counter() - start)
    return {
        name: (
            results[name],
            statistics.median(times[name]),
            model.memory_analysis().temp_size_in_bytes,
        )
        for name, model in compiled.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The best thing about a fast computer is")
    parser.add_argument("--tokens", type=int, default=30, help="how many to generate")
    parser.add_argument("--implementation", choices=jmo.implementations())
    options = parser.parse_args()

    w, encode, decode = load()
    prompt = encode(options.prompt)
    if not prompt or not 0 <= options.tokens <= CONTEXT - len(prompt):
        parser.error(f"the prompt must not be empty, and with --tokens must fit {CONTEXT} tokens")
    models = {"jmo": our_ops(options.implementation), "plain JAX": Ops(plain_softmax, plain_sample)}

    runs = race(lambda ops, *a: generate(ops, options.tokens, *a), models, w, np.int32(prompt))
    print(decode(prompt + runs["jmo"][0].tolist()), end="\n\n")
    same = "the same" if np.array_equal(runs["jmo"][0], runs["plain JAX"][0]) else "other"
    print(f"generating {options.tokens} tokens with top-p {TOP_P}; plain JAX draws {same} tokens:")
    for name, (_, seconds, _) in runs.items():
        print(f"  {name:<12}{options.tokens / seconds:8.1f} tokens per second")

    tokens = np.resize(np.append(prompt, runs["jmo"][0]), CONTEXT).astype(np.int32)
    runs = race(forward, models, w, tokens)
    print(f"prefill of {CONTEXT} tokens:")
    for name, (_, seconds, size) in runs.items():
        print(f"  {name:<12}{seconds * 1e3:8.1f} ms {size / 1e6:8.1f} MB of temporary memory")
    difference = float(abs(runs["jmo"][0] - runs["plain JAX"][0]).max())
    print(f"largest logit difference from jax.nn.softmax: {difference:.2g}")
    used = jmo.explain(functools.partial(forward, models["jmo"]), w, tokens)
    print(f"implementation: {used.implementation}")


if __name__ == "__main__":
    main()
