"""Splits calls over devices, and keeps the shardings in JAX's types right."""

from .batch_partitioner import over_batch_axes, partitioning_attributes, splits_every_batch_axis
from .by_shard import lowering_by_shard
from .context import (
    as_one_device,
    device_count,
    is_for_one_device,
    may_be_partitioned,
    with_devices,
)
from .explicit import (
    all_mapped,
    pinned,
    reduced_type,
    sharded_as,
    sharded_by_label,
    sharded_elementwise,
    split_only,
    with_auto_sharding,
)
from .placement import OutSharding, Placement, placed
from .shards import LabelledArray, Labels, MeshAxes, Shard, ShardableCall
