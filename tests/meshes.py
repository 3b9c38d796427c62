"""Meshes of four CPU devices, and the program that each device runs."""

import importlib
import re

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_metal_ops._src import compat
from tests.calls import jit


def use_compilation_cache(is_used):
    """With JAX's persistent cache on, the package shards its calls in another way. So making a mesh
    turns the cache off until the test ends. The way with the cache has a test of its own."""
    if jax.config.jax_enable_compilation_cache != is_used:
        jax.config.update("jax_enable_compilation_cache", is_used)
        compilation_cache.reset_cache()


def make_mesh(*kinds):
    """A 2 by 2 mesh, whose axes "a" and "b" are each "Auto" or "Explicit"."""
    if not compat.PARTITIONS:
        pytest.skip("this jax cannot split the kernels")
    use_compilation_cache(False)
    types = tuple(getattr(jax.sharding.AxisType, kind) for kind in kinds)
    return jax.make_mesh((2, 2), ("a", "b"), types, devices=jax.devices("cpu"))


def mesh_on_any_jax(order=((0, 1), (2, 3))):
    """A mesh with the same axes that even the oldest jax has, with the devices in that order."""
    use_compilation_cache(False)
    return jax.sharding.Mesh(np.array(jax.devices("cpu"))[np.array(order)], ("a", "b"))


def shard_map(function, **options):
    module = "jax" if hasattr(jax, "shard_map") else "jax.experimental.shard_map"
    return importlib.import_module(module).shard_map(function, **options)


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def run(function, *arrays, **jit_options):
    """Gives the results, and the text of the program that each device runs."""
    compiled = jit(function, **jit_options).lower(*arrays).compile()
    return compiled(*arrays), compiled.as_text()


def kernels(text):
    """The kernel families that a compiled program calls, once for each call."""
    return sorted(re.findall(r'custom_call_target="jax_metal_ops_(\w+)"', text))


def holds(text, shape):
    """Whether a compiled program has an array of that shape."""
    return f"[{','.join(map(str, shape))}]" in text
