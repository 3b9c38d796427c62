"""A mesh of four CPU devices, and the program that each of them runs."""

import re

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_metal_ops._src import compat
from tests.calls import jit


def make_mesh(*kinds):
    if not compat.PARTITIONS:
        pytest.skip("this jax cannot split the kernels")
    types = tuple(getattr(jax.sharding.AxisType, kind) for kind in kinds)
    return jax.make_mesh((2, 2), ("a", "b"), types, devices=jax.devices("cpu"))


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def run(function, *arrays, **jit_options):
    """The results, and the program that each device runs."""
    compiled = jit(function, **jit_options).lower(*arrays).compile()
    return compiled(*arrays), compiled.as_text()


def kernels(text):
    return sorted(re.findall(r'custom_call_target="jax_metal_ops_(\w+)"', text))


def holds(text, shape):
    return f"[{','.join(map(str, shape))}]" in text
