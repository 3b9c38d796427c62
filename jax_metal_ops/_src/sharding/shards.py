"""Describes a call that devices can share, and the part of it that each device computes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jax_metal_ops._src import dtypes
from jax_metal_ops._src.typing import Aval

MeshAxes = tuple[str, ...]
# For each axis of an array, a label that it shares with the axes that are split in the same way. It
# is None for an axis that every device needs whole.
Labels = tuple[str | None, ...]


class LabelledArray(NamedTuple):
    """An operand or a result. Axes that share a label may differ in size by a factor."""

    aval: Aval
    labels: Labels
    # A summed result holds partial sums along each split axis that it lacks, which get added up.
    is_summed: bool = False


class Shard(NamedTuple):
    """One device's part of a call.

    Its methods take an axis of the call's main array by its position, or any axis by its label.
    """

    whole: tuple[int, ...]  # The shape of the main array.
    shape: tuple[int, ...]  # The shape of this device's part of it.
    labels: Labels  # The main array's labels.
    splits: Mapping[str | None, MeshAxes]  # The axes of the mesh that each label is split over.

    def mesh_axes(self, axes: Sequence[int | str]) -> MeshAxes:
        """Gives the axes of the mesh that these axes are split over, as a collective takes them."""
        labels = (axis if isinstance(axis, str) else self.labels[axis] for axis in axes)
        return tuple(name for label in labels for name in self.splits.get(label, ()))

    def position(self, axis: int | str) -> Array | np.int32:
        """Counts the shards that come before this one along an axis."""
        return lax.axis_index(names) if (names := self.mesh_axes([axis])) else np.int32(0)


class SplitCall(NamedTuple):
    """The function that each device runs, with the shardings that it takes and gives."""

    function: Callable[..., tuple[Array, ...]]
    operands: tuple[NamedSharding, ...]
    results: tuple[NamedSharding, ...]


class ShardableCall(NamedTuple):
    description: str  # It states all that the call depends on, except for its operands.
    operands: Sequence[LabelledArray]
    results: Sequence[LabelledArray]
    main: int  # The main array's index in `arrays`.
    on_whole: Callable[..., Sequence[Array]]  # It takes the operands.
    on_shard: Callable[..., Sequence[Array]]  # It takes a Shard, and then the operands' shards.

    @property
    def arrays(self) -> list[LabelledArray]:
        return [*self.operands, *self.results]

    def leading_axes(self) -> dict[str, tuple[int, int]]:
        """For each label, gives the array and the axis whose sharding the others follow.

        That is the main array, or else the first array that has the label.
        """
        arrays, leaders = self.arrays, dict[str, tuple[int, int]]()
        for index in (self.main, *range(len(arrays))):
            for axis, label in enumerate(arrays[index].labels):
                if label:
                    leaders.setdefault(label, (index, axis))
        return leaders

    def most_shards(self) -> dict[str, int]:
        """For each label, gives the number that its count of shards must divide."""
        most: dict[str, int] = {}
        for array in self.arrays:
            for label, size in zip(array.labels, array.aval.shape, strict=True):
                if label:
                    most[label] = math.gcd(most.get(label, 0), size)
        return most

    def split(self, mesh: Mesh | AbstractMesh, wanted: Mapping[str, MeshAxes]) -> SplitCall:
        """Splits each label over the wanted axes of the mesh, if it can, and gathers the rest."""
        most, main = self.most_shards(), self.arrays[self.main]
        splits: dict[str | None, MeshAxes] = {}
        counts: dict[str | None, int] = {}
        for label, names in wanted.items():
            count = math.prod(mesh.shape[name] for name in names)
            is_free = not any(name in used for name in names for used in splits.values())
            if count > 1 and is_free and most[label] % count == 0:
                splits[label], counts[label] = names, count
        sizes = zip(main.labels, main.aval.shape, strict=True)
        shape = tuple(size // counts.get(label, 1) for label, size in sizes)
        shard = Shard(main.aval.shape, shape, main.labels, splits)

        def sharding(array: LabelledArray) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*map(splits.get, array.labels)))

        def completed(x: Array, array: LabelledArray) -> Array:
            lacking = shard.mesh_axes([label for label in most if label not in array.labels])
            if not (array.is_summed and lacking):
                return x
            return lax.psum(x.astype(dtypes.arithmetic(x.dtype)), lacking).astype(x.dtype)

        return SplitCall(
            lambda *operands: tuple(map(completed, self.on_shard(shard, *operands), self.results)),
            tuple(map(sharding, self.operands)),
            tuple(map(sharding, self.results)),
        )
