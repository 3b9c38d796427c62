"""Has SmolLM2 answer a question about a long text, and times it with four kinds of attention."""

import argparse
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import attentions
import jax
import jax.numpy as jnp
import llama
import numpy as np
from jax import Array

import jax_metal_ops as jmo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = llama.Config(layers=30, heads=9, key_heads=3, head_size=64, hidden=1536, vocabulary=49152)
CONTEXT, END_OF_TURN = 8192, 2
BYTES_PER_TOKEN = 4.47
TIMING_SECONDS = {"cpu": 15, "gpu": 1}
CHAT = (
    "<|im_start|>user\n{text}\n\nAnswer from the text above. {question}<|im_end|>\n"
    "<|im_start|>assistant\n"
)

Models = dict[str, llama.Llama]


class Timed(NamedTuple):
    seconds: float
    temporary_bytes: int
    logits: Array
    rest: Any


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def load() -> tuple[dict[str, np.ndarray], Callable[[str], list[int]], Callable[[list[int]], str]]:
    """Returns the checkpoint, a function from text to tokens, and one from tokens to text."""
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
        from tokenizers import Tokenizer

        tokenizer_file = hf_hub_download(MODEL, "tokenizer.json")
        weights_file = hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:  # The hub's client has no common type for its failures.
        print(f"Could not get {MODEL} from Hugging Face ({type(error).__name__}).")
        print("Running on seeded random weights, so the answer is token numbers, not text.\n")
        return llama.seeded_checkpoint(CONFIG), guess_tokens, str
    tokenizer = Tokenizer.from_file(tokenizer_file).compile()
    stored = load_file(weights_file)
    return stored, lambda text: list(map(int, tokenizer.encode(text).ids)), tokenizer.decode


def guess_tokens(text: str) -> list[int]:
    """Stands in for the tokenizer, and gives about as many tokens as it would."""
    data = np.frombuffer(text.encode(), np.uint8)
    return data[np.arange(0, len(data), BYTES_PER_TOKEN).astype(int)].tolist()


def race(
    programs: dict[str, jax.stages.Lowered], run: Callable[[str, Any], tuple[Any, Any]]
) -> dict[str, Timed]:
    """Returns the best time of each program, with its memory use and its results.

    The programs take turns, so that any disturbance affects them alike. Each runs at least twice,
    because the first run also compiles our GPU kernels, and then again for as long as time allows.
    """
    with ThreadPoolExecutor() as pool:
        pending = {name: pool.submit(program.compile) for name, program in programs.items()}
    compiled = {name: future.result() for name, future in pending.items()}
    times: dict[str, list[float]] = {name: [] for name in programs}
    results = {}

    def take_turns() -> None:
        for name, program in compiled.items():
            start = time.perf_counter()
            results[name] = jax.block_until_ready(run(name, program))
            times[name].append(time.perf_counter() - start)

    take_turns()
    deadline = time.perf_counter() + TIMING_SECONDS["cpu" if on_cpu() else "gpu"]
    take_turns()
    while time.perf_counter() < deadline:
        take_turns()
    return {
        name: Timed(min(times[name]), program.memory_analysis().temp_size_in_bytes, *results[name])
        for name, program in compiled.items()
    }


def prefill(
    models: Models, w: llama.Weights, prompt: np.ndarray, capacity: int
) -> dict[str, Timed]:
    """Times each model's prefill. The `rest` of each result is the model's KV cache."""
    tokens = jax.device_put(prompt[None])
    programs = {
        name: jax.jit(partial(model.prefill, capacity)).lower(w, tokens)
        for name, model in models.items()
    }
    return race(programs, lambda _, program: program(w, tokens))


def decode(
    models: Models, w: llama.Weights, caches: dict[str, Any], token: Array, start: int, count: int
) -> dict[str, Timed]:
    """Times one step of each model's decoding. The `rest` of each result is the drawn tokens."""
    position, programs = jnp.int32(start), {}
    for name, model in models.items():
        steps = jax.jit(partial(model.decode, count), donate_argnames="cache")
        programs[name] = steps.lower(w, caches[name], token, position)

    def run(name: str, program: Any) -> tuple[Array, Array]:
        logits, tokens, caches[name] = program(w, caches[name], token, position)
        return logits, tokens

    return {name: x._replace(seconds=x.seconds / count) for name, x in race(programs, run).items()}


def print_table(rows: dict[str, dict[str, Timed]]) -> None:
    """Prints a column for each attention, with its speed-ups over the two in plain JAX."""
    names = list(next(iter(rows.values())))

    def line(title: str, cells: Iterable[str]) -> None:
        print(f"{title:<40}" + "".join(f"{cell:>15}" for cell in cells))

    line("", names)
    for title, row in rows.items():
        runs = list(row.values())
        line(title, (f"{x.seconds * 1e3:.2f} ms" for x in runs))
        for name in names[:2]:
            line(f"  speed-up over {name}", (f"{row[name].seconds / x.seconds:.2f}x" for x in runs))
        line("  temporary memory", (f"{x.temporary_bytes / 1e6:.1f} MB" for x in runs))
        differences = (float(abs(x.logits - runs[0].logits).max()) for x in runs)
        line("  largest logit difference", (f"{difference:.2g}" for difference in differences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("story.txt"))
    parser.add_argument("--question", default="What was the name of the captain's dog?")
    parser.add_argument("--tokens", type=int, default=24, help="the most that an answer may have")
    parser.add_argument(
        "--long", action="store_true", help="also prefill 2048 tokens, and decode at batch 8"
    )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32" if on_cpu() else "bfloat16"
    )
    parser.add_argument("--implementation", choices=jmo.implementations())
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"there is no file {options.text}")

    stored, to_tokens, to_text = load()
    chat = CHAT.format(text=options.text.read_text().strip(), question=options.question)
    prompt, count = np.int32(to_tokens(chat)), options.tokens
    if not 1 <= count <= CONTEXT - len(prompt):
        parser.error(f"--tokens must be at least 1, and with the text must fit {CONTEXT} tokens")
    w = llama.from_checkpoint(CONFIG, stored, options.dtype)
    del stored
    ways = attentions.every_way(options.dtype, options.implementation)
    models = {name: llama.Llama(CONFIG, attention) for name, attention in ways.items()}
    ours = list(models)[-1]

    print(f"{MODEL}, in {options.dtype} on {jax.devices()[0].device_kind}")
    print(f"Reading {options.text.name}. Compiling and timing take a minute or two.\n", flush=True)
    read = prefill(models, w, prompt, len(prompt) + count)
    first = llama.sample(jax.random.key(0), read[ours].logits)
    caches = {name: timed.rest for name, timed in read.items()}
    written = decode(models, w, caches, first, len(prompt), count)
    answer = [*first.tolist(), *written[ours].rest[0, :-1].tolist(), END_OF_TURN]
    print(f"> {options.question}\n{to_text(answer[: answer.index(END_OF_TURN)])}\n", flush=True)
    rows = {f"Prefill of {len(prompt)} tokens": read, "A step of decoding after it": written}

    if options.long:
        length, batch, steps = 2048, 8, 8
        read = prefill(models, w, np.resize(prompt, length), length)
        widen = jax.jit(partial(jax.tree.map, lambda x: jnp.concatenate([x] * batch)))
        caches = {name: widen(timed.rest) for name, timed in read.items()}
        rows[f"Prefill of {length} tokens"] = read
        rows[f"A step at batch {batch}, with a cache of {length}"] = decode(
            models, w, caches, first.repeat(batch), length - steps, steps
        )
    print_table(rows)
    used = jmo.explain(partial(models[ours].prefill, len(prompt)), w, prompt[None])
    print(f"\nOur attention's implementation, in prefill: {used.implementation}")


if __name__ == "__main__":
    main()
