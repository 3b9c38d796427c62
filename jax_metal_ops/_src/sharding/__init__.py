"""Splits calls over devices, and keeps the shardings in JAX's types right."""

from jax_metal_ops._src.sharding.batch_partitioner import (
    over_batch_axes,
    partitioning_attributes,
    splits_every_batch_axis,
)
from jax_metal_ops._src.sharding.by_shard import lowering_by_shard
from jax_metal_ops._src.sharding.context import (
    as_one_device,
    is_for_one_device,
    may_be_partitioned,
    with_devices,
)
from jax_metal_ops._src.sharding.explicit import (
    all_mapped,
    pinned,
    reduced_type,
    sharded_as,
    sharded_by_label,
    sharded_elementwise,
    split_only,
    with_auto_sharding,
)
from jax_metal_ops._src.sharding.placement import Device, OutSharding, make_placed, placed
from jax_metal_ops._src.sharding.shards import LabelledArray, Labels, MeshAxes, Shard, ShardableCall

__all__ = [
    "Device",
    "LabelledArray",
    "Labels",
    "MeshAxes",
    "OutSharding",
    "Shard",
    "ShardableCall",
    "all_mapped",
    "as_one_device",
    "is_for_one_device",
    "lowering_by_shard",
    "make_placed",
    "may_be_partitioned",
    "over_batch_axes",
    "partitioning_attributes",
    "pinned",
    "placed",
    "reduced_type",
    "sharded_as",
    "sharded_by_label",
    "sharded_elementwise",
    "split_only",
    "splits_every_batch_axis",
    "with_auto_sharding",
    "with_devices",
]
