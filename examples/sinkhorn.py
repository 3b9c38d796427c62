"""Moves a cloud of points onto a spiral, by gradient descent on the Sinkhorn divergence.

Nearly all the work is in logsumexps over every pair of points, which `jmo.pairwise` computes
without storing the pairs. The program draws the cloud's progress, and then compares the time and
the memory of one step with two ways of writing it in plain JAX.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from matplotlib.figure import Figure

import jax_metal_ops as jmo

# Sinkhorn's iterations lower the blur, a distance, from the size of the clouds to that of the
# finest detail that matters. Epsilon, the weight of the entropy, is the square of the blur.
FIRST_BLUR, LAST_BLUR, ITERATIONS = 1.0, 0.01, 20
# At a rate of 1, a step would take each point all the way to where the transport plan sends it.
RATE = 0.5
TIMING_SECONDS = 1.0

Points = tuple[Array, Array]  # These are positions, and a potential for each of them.
Score = Callable[[Array, Points], Array]
# This takes `score`, `x` and `y`, and gives the logsumexp over j of `score(x[i], y[j])` for each i.
Reduction = Callable[[Score, Array, Points], Array]


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def pairwise(score: Score, x: Array, y: Points) -> Array:
    return jmo.logsumexp(jmo.pairwise(score, x, y), axis=1)


def one_row(score: Score, y: Points, point: Array) -> Array:
    return jax.nn.logsumexp(jax.vmap(score, (None, 0))(point, y))


def dense(score: Score, x: Array, y: Points) -> Array:
    """Takes all the rows at once, in plain JAX."""
    return jax.vmap(partial(one_row, score, y))(x)


def blocked(score: Score, x: Array, y: Points) -> Array:
    """Takes a block of rows at a time, in plain JAX.

    A block fits a CPU's cache, or is large enough to fill a GPU. Without the checkpoint, the
    gradient would store every block.
    """
    rows = max((2**20 if on_cpu() else 2**27) // len(y[0]), 1)
    return lax.map(jax.checkpoint(partial(one_row, score, y)), x, batch_size=min(rows, len(x)))


def squared_distance(a: Array, b: Array) -> Array:
    # `jnp.sum((a - b) ** 2)` suits `jmo.pairwise` as well, but makes plain JAX much slower.
    return (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2


class Potentials(NamedTuple):
    """The dual variables of three transport problems: x with y, x with itself, and y with itself.

    Each array has a value for every point of the first cloud in its name.
    """

    xy: Array
    yx: Array
    xx: Array
    yy: Array


def update(reduction: Reduction, x: Array, y: Array, old: Potentials, epsilon: Array) -> Potentials:
    """Applies Sinkhorn's update to each potential, in the log domain."""
    sharpness = 1 / epsilon

    def score(a: Array, other: Points) -> Array:
        b, potential = other
        return (potential - squared_distance(a, b) / 2) * sharpness

    def soft_min(points: Array, others: Array, potential: Array) -> Array:
        logs = reduction(score, points, lax.stop_gradient((others, potential)))
        return epsilon * (jnp.log(len(others)) - logs)

    return Potentials(
        xy=soft_min(x, y, old.yx),
        yx=soft_min(y, x, old.xy),
        xx=soft_min(x, x, old.xx),
        yy=soft_min(y, y, old.yy),
    )


def divergence(reduction: Reduction, x: Array, y: Array) -> Array:
    """Computes OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2, where OT is the entropic transport cost.

    OT(x, y) alone would be least for a cloud that has shrunk. The other terms remove that bias.
    """
    epsilons = jnp.geomspace(FIRST_BLUR, LAST_BLUR, ITERATIONS) ** 2
    fixed = lax.stop_gradient((x, y))

    def iterate(old: Potentials, epsilon: Array) -> tuple[Potentials, None]:
        # Potentials that are all updated at once would oscillate without this average.
        new = update(reduction, *fixed, old, epsilon)
        return jax.tree.map(lambda a, b: (a + b) / 2, old, new), None

    zeros = Potentials(*(jnp.zeros(len(cloud)) for cloud in (x, y, x, y)))
    solved, _ = lax.scan(iterate, zeros, epsilons)
    # By the envelope theorem, the gradient can treat optimal potentials as constants. It therefore
    # passes through one last update, and not through the loop.
    last = update(reduction, x, y, solved, epsilons[-1])
    return jnp.mean(last.xy - last.xx) + jnp.mean(last.yx - last.yy)


def step(reduction: Reduction, x: Array, y: Array) -> tuple[Array, Array]:
    """Returns the moved cloud, and its divergence from `y` before the move."""
    value, gradient = jax.value_and_grad(partial(divergence, reduction))(x, y)
    # Each point has a mass of 1 / len(x), and its gradient is small in proportion.
    return x - RATE * len(x) * gradient, value


def compile_step(reduction: Reduction, x: Array, y: Array) -> jax.stages.Compiled:
    # XLA's autotuner can spend minutes on reductions of this size.
    options = {"xla_gpu_autotune_level": 0} if jax.default_backend() == "gpu" else None
    return jax.jit(partial(step, reduction)).lower(x, y).compile(options)


def disc(rng: np.random.Generator, count: int) -> Array:
    radius, angle = 0.3 * np.sqrt(rng.random(count)), rng.uniform(0, 2 * np.pi, count)
    return jnp.float32(np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1) - 0.6)


def spiral(rng: np.random.Generator, count: int) -> Array:
    along = np.sqrt(rng.uniform(0.02, 1, count))
    radius, angle = 0.65 * along + rng.uniform(-0.04, 0.04, count), 5 * np.pi * along
    return jnp.float32(np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1) + 0.25)


@jax.jit
def mean_gap(x: Array, y: Array) -> Array:
    """Gives the mean distance from a point of `x` to the nearest point of `y`."""
    return jnp.sqrt(jmo.min(jmo.pairwise(squared_distance, x, y), axis=1)).mean()


def descend(program: jax.stages.Compiled, x: Array, y: Array, steps: int) -> list[Array]:
    """Returns the cloud at the start, and after each step."""
    clouds, start = [x], time.perf_counter()
    print(f"{'step':>9}{'divergence':>14}{'seconds':>10}")
    for number in range(1, steps + 1):
        x, value = jax.block_until_ready(program(x, y))
        clouds.append(x)
        count, seconds = f"{number}/{steps}", time.perf_counter() - start
        print(f"{count:>9}{float(value):>14.3e}{seconds:>10.1f}", flush=True)
    return clouds


def draw(clouds: list[Array], y: Array, path: Path) -> None:
    """Draws the cloud over its target. A point keeps its colour, which shows where it started."""
    last = len(clouds) - 1
    shown = sorted({0, min(1, last), min(3, last), last})
    offsets = np.asarray(clouds[0] - clouds[0].mean(0))
    colours = np.arctan2(offsets[:, 1], offsets[:, 0])
    dots = dict(s=min(12000 / len(y), 12), linewidths=0)
    figure = Figure(figsize=(4 * len(shown), 4.5), layout="constrained")
    for axes, number in zip(figure.subplots(1, len(shown)), shown, strict=True):
        axes.scatter(*np.asarray(y).T, color="0.75", **dots)
        axes.scatter(*np.asarray(clouds[number]).T, c=colours, cmap="hsv", **dots)
        axes.set(title=f"After step {number}" if number else "The start, and the target in grey")
        axes.set(xlim=(-1, 1), ylim=(-1, 1), xticks=[], yticks=[], aspect="equal")
    figure.savefig(path, dpi=120)


def memory_to_spare() -> int:
    """Allows a program half of the device's memory, in bytes."""
    statistics = jax.devices()[0].memory_stats() or {}
    of_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return statistics.get("bytes_limit", of_host) // 2


def best_time(program: jax.stages.Compiled, x: Array, y: Array) -> tuple[float, Array]:
    """Returns the least time of a step in seconds, and its results. A slow step runs once."""
    times: list[float] = []
    while not times or sum(times) < TIMING_SECONDS:
        start = time.perf_counter()
        moved, value = jax.block_until_ready(program(x, y))
        times.append(time.perf_counter() - start)
    return min(times), jnp.append(moved, value)


def compare(ours: jax.stages.Compiled, x: Array, y: Array) -> None:
    """Prints what one step costs in each form, and how far its results are from ours."""

    def line(name: str, memory: str, duration: str, difference: str = "") -> None:
        print(f"{name:<20}{memory:>18}{duration:>15}{difference:>21}".rstrip(), flush=True)

    def memory(program: jax.stages.Compiled) -> int:
        return program.memory_analysis().temp_size_in_bytes

    line("One step", "temporary memory", "time", "largest difference")
    seconds, expected = best_time(ours, x, y)
    line("jmo.pairwise", f"{memory(ours) / 1e6:,.1f} MB", f"{seconds * 1e3:,.0f} ms")
    for reduction in (blocked, dense):
        name, program = f"plain JAX, {reduction.__name__}", compile_step(reduction, x, y)
        size = f"{memory(program) / 1e6:,.1f} MB"
        if memory(program) > memory_to_spare():
            line(name, size, "too large")
        else:
            seconds, results = best_time(program, x, y)
            line(name, size, f"{seconds * 1e3:,.0f} ms", f"{abs(results - expected).max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--points", type=int, default=4096 if on_cpu() else 100_000, help="the size of each cloud"
    )
    parser.add_argument("--steps", type=int, default=16, help="how many steps of descent to take")
    parser.add_argument(
        "--output", type=Path, default=Path("sinkhorn.png"), help="where to save the picture"
    )
    options = parser.parse_args()
    if min(options.points, options.steps) < 1:
        parser.error("--points and --steps must be at least 1")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")

    rng = np.random.default_rng(0)
    x, y = disc(rng, options.points), spiral(rng, options.points)
    used = jmo.explain(partial(step, pairwise), x, y).implementation
    print(f"Moving {len(x):,} points on {jax.devices()[0].device_kind}. Implementation: {used}\n")
    program = compile_step(pairwise, x, y)
    clouds = descend(program, x, y, options.steps)

    before, after, ideal = (mean_gap(each, y) for each in (x, clouds[-1], spiral(rng, len(x))))
    print(f"\nThe mean distance to the nearest target point went from {before:.4f} to {after:.4f}.")
    print(f"For a fresh sample of the spiral, it is {ideal:.4f}.")
    draw(clouds, y, options.output)
    print(f"The picture is in {options.output.resolve()}\n", flush=True)
    compare(program, x, y)


if __name__ == "__main__":
    main()
