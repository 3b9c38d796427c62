"""Timing, in seconds."""

import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_metal_ops._src.cases.entry import Calls

Contenders = dict[str, Calls]

_ROUNDS = 5
_BURST_SECONDS = 0.03
_LONG_SECONDS = 0.25  # such a call is a burst by itself
_GPU_REPEATS = 7
_TURN_SECONDS = 0.001
_TURNS = 7  # between two looks at the error


def _burst(way: partial[Any], seconds: float = _BURST_SECONDS) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        jax.block_until_ready(way())
        times.append(time.perf_counter() - start)
        if times[-1] > _LONG_SECONDS:
            return times[-1:]
    return times[1:]  # the first finds the caches cold


def on_host(contenders: Contenders) -> dict[str, float]:
    """Wall time: the best median of several bursts. They take turns, to share any disturbance."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(_ROUNDS):
        for name, ways in contenders.items():
            best[name] = min(best[name], *(statistics.median(_burst(way)) for way in ways))
    return best


def in_pairs(
    ways: dict[str, partial[Any]], error: float = 0.015, most_seconds: float = 2
) -> dict[str, float]:
    """Wall time, for telling close ones apart on a busy machine. The ways take short turns, and
    each is compared with the first one's turn beside it, until the median ratios have settled."""
    names, rng = list(ways), np.random.default_rng(0)
    turns: list[list[float]] = []
    deadline = time.perf_counter() + most_seconds
    while True:
        for _ in range(_TURNS):
            order = rng.permutation(names)
            times = {name: statistics.median(_burst(ways[name], _TURN_SECONDS)) for name in order}
            turns.append([times[name] for name in names])
        logs = np.log(turns)
        low, middle, high = np.quantile(logs - logs[:, :1], [0.25, 0.5, 0.75], axis=0)
        # A clear win or loss needs fewer digits.
        wanted = np.maximum(error, abs(middle) / 10)
        if all((high - low) / np.sqrt(len(turns)) <= wanted) or time.perf_counter() > deadline:
            return dict(zip(names, np.exp(np.median(logs[:, 0]) + middle).tolist(), strict=True))


def _kernel_time(way: partial[Any]) -> float:
    profiler = importlib.import_module("jax.experimental.mosaic.gpu.profiler")
    _, milliseconds = profiler.measure(way.func, iterations=_GPU_REPEATS)(*way.args)
    return statistics.median(milliseconds) / 1e3


def in_kernels(ways: dict[str, partial[Any]]) -> dict[str, float]:
    return {name: _kernel_time(way) for name, way in ways.items()}


def _torch_graph_time(way: partial[Any]) -> float:
    """JAX's profiler takes only JAX functions. A graph's replay leaves out Python too."""
    cuda = importlib.import_module("torch").cuda
    way()
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        for _ in range(_GPU_REPEATS):
            way()
    start, end = (cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / _GPU_REPEATS


def on_gpu(contenders: Contenders) -> dict[str, float]:
    """The median time spent in kernels."""
    return {
        name: min(map(_torch_graph_time if name == "torch" else _kernel_time, ways))
        for name, ways in contenders.items()
    }


Clock = Callable[[Contenders], dict[str, float]]
