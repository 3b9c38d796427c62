"""Small problems that reach each of attention's strategies, and each arrangement of its tiles."""

import dataclasses
from typing import NamedTuple

import _jax_metal_ops as native


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_size: int
    value_size: int | None = None  # By default it is the head size.

    @property
    def query(self):
        return self.batch, self.queries, self.heads, self.head_size

    @property
    def key(self):
        return self.batch, self.keys, self.key_heads, self.head_size

    @property
    def value(self):
        return *self.key[:-1], self.value_size or self.head_size

    @property
    def output(self):
        return *self.query[:-1], self.value[-1]

    @property
    def scores(self):
        return self.batch, self.heads, self.queries, self.keys


# With this tuning, the planner gives an NVIDIA GPU the kernels that it gives an Apple GPU.
APPLE = {
    name: value
    for name, value in native.tuning("metal").items()
    if name.startswith("tile_") or name == "threads"
}
# This is a small version of NVIDIA's arrangement, in which the emulator can look for races.
PIPELINED = APPLE | dict(
    tile_simdgroups=2, tile_block_rows=16, tile_columns=64, tile_stages=2, tile_sums=192
)
TALL = dict(tile_blocks=2, tall_from=0)
WHOLE = dict(multiprocessors=0, summary_from=0)
SPLIT = dict(multiprocessors=2**20, part_steps=1, summary_from=0)
# This makes each step of a walk a chunk of its own, and puts only a few groups in each launch.
CHUNKED = dict(group_products=1, launch_products=200_000)


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str
    sizes: Sizes
    tuning: dict
    strategy: str | None = "attention"  # What the forward pass must run on a GPU.
    dtype: str = "float32"
    # The CPU kernels are not tuned from outside, so their strategies need other lengths.
    cpu_lengths: tuple | None = None
    cpu_strategy: str | None = None

    def __str__(self):
        return self.name

    def on(self, backend):
        """Applies the tuning, and returns the layout as that backend should run it."""
        if backend.is_gpu:
            native.override_tuning(self.tuning)
            return self
        queries, keys = self.cpu_lengths or self.sizes[1:3]
        strategy = self.cpu_strategy if backend.name == "cpu" else None
        return dataclasses.replace(self.resized(queries=queries, keys=keys), strategy=strategy)

    @property
    def takes_no_bias_or_mask(self):
        """Tall tiles are only for problems without a bias or a mask."""
        return TALL.items() <= self.tuning.items()

    def resized(self, **sizes):
        return dataclasses.replace(self, sizes=self.sizes._replace(**sizes))


TILED = Layout(
    "tiled",
    Sizes(2, 37, 70, 2, 1, 8),
    APPLE | WHOLE,
    cpu_lengths=(70, 150),
    cpu_strategy="attention",
)
SPLIT_KEYS = Layout(
    "split",
    Sizes(2, 19, 100, 2, 1, 8),
    APPLE | SPLIT,
    "split_attention",
    cpu_lengths=(21, 600),
    cpu_strategy="split_attention",
)
DECODING = Layout(
    "decoding",
    Sizes(2, 2, 100, 4, 2, 8),
    APPLE | SPLIT,
    "split_attention",
    cpu_lengths=(2, 600),
    cpu_strategy="decoding",
)
STRATEGIES = [TILED, SPLIT_KEYS, DECODING]

ARRANGEMENTS = [
    Layout("tall", Sizes(1, 67, 131, 2, 1, 16), PIPELINED | TALL | WHOLE, dtype="bfloat16"),
    Layout(
        "pipelined_split",
        Sizes(1, 35, 136, 3, 1, 12),  # The keys fill whole packs, so the bias is staged.
        PIPELINED | SPLIT,
        "split_attention",
        "float16",
        (35, 700),
        "split_attention",
    ),
    Layout(
        "unstaged", Sizes(2, 33, 40, 2, 2, 5), APPLE | WHOLE | dict(tile_stages=0), dtype="float16"
    ),
    Layout(
        "own_unstaged",
        Sizes(2, 33, 40, 2, 1, 6),
        APPLE | WHOLE | dict(tile_own_staged=0, summary_from=2**30),
        dtype="bfloat16",
    ),
    Layout("sliced", Sizes(1, 17, 33, 2, 1, 40), APPLE | WHOLE | dict(tile_sums=24)),
    # Here a cohort has two units, the last cohort is short, and each group has its own launch.
    Layout(
        "many_launches",
        Sizes(3, 37, 70, 2, 1, 8),
        APPLE | WHOLE | dict(cached_bytes=10_000, launch_products=1),
    ),
    Layout(
        "many_parts",
        Sizes(1, 1, 700, 3, 1, 32),
        APPLE | SPLIT,
        "split_attention",
        "bfloat16",
        (1, 3000),
        "decoding",
    ),
]

# With these, Hopper's SIMD groups multiply jointly. Other GPUs take them as they do any call.
JOINT = [
    Layout("joint", Sizes(2, 150, 200, 2, 1, 64), WHOLE, dtype="bfloat16"),
    Layout("joint_split", Sizes(1, 70, 328, 3, 3, 72, 40), SPLIT, "split_attention", "float16"),
    Layout("joint_sliced", Sizes(1, 131, 97, 2, 2, 192, 250), WHOLE, dtype="bfloat16"),
    Layout(
        "joint_wide",
        Sizes(1, 260, 400, 1, 1, 48),
        WHOLE | dict(joint_wide_from=0) | TALL,
        dtype="float16",
    ),
]
