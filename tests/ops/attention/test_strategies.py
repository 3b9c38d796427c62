"""The tunings in strategies.py still reach what they are meant to, however the planner changes."""

import _jax_metal_ops as native
import pytest

from tests.ops.attention import strategies
from tests.plans import config_of, plan_attention


def launches(gpu, layout):
    native.override_tuning(layout.tuning)
    sizes = layout.sizes
    problem = layout.dtype, sizes.query, sizes.key
    operands = {} if layout.takes_no_bias_or_mask else dict(bias=sizes.scores, mask=sizes.scores)
    forward = plan_attention(gpu, "attention", *problem, **operands)
    backward = plan_attention(
        gpu, "attention_gradient", *problem, **operands, bias_gradient=operands.get("bias")
    )
    return forward.launches + backward.launches


def settings(launch):
    """Pairs the kernel's name with each constant that it is compiled for."""
    kernel = launch.name.split("_")[1]
    return {(kernel, f"{name} = {value}") for name, value in config_of(launch).items()}


@pytest.mark.parametrize("gpu", ["metal", "cuda"])
def test_every_arrangement_is_reached(gpu):
    layouts = strategies.STRATEGIES + strategies.ARRANGEMENTS
    reached = set().union(*(settings(each) for x in layouts for each in launches(gpu, x)))
    wanted = [f"stages = {n}" for n in range(3)] + [f"blocks = {n}" for n in (1, 2)]
    wanted += [f"width = {n}" for n in (1, 2, 4, 8)] + [f"simdgroups = {n}" for n in (2, 4)]
    wanted += [f"block_rows = {n}" for n in (8, 16)]
    wanted += [
        f"{flag} = {value}"
        for flag in ("stages_own", "stages_bias", "summarized", "split")
        for value in ("true", "false")
    ]
    for kernel in ("Attend", "QueryGradient", "KeyGradient"):
        assert {(kernel, each) for each in wanted} - reached == set()
    sliced = next(layout for layout in layouts if layout.name == "sliced")
    assert ("KeyGradient", "slice = 32") in set().union(*map(settings, launches(gpu, sliced)))


@pytest.mark.parametrize("gpu", ["metal", "cuda"])
def test_every_kernel_that_walks_can_be_cut_into_legs(gpu):
    native.override_tuning(strategies.TILED.tuning | strategies.CHUNKED)
    sizes = strategies.TILED.sizes
    problem, bias = ("float32", sizes.query, sizes.key), (1, 1, *sizes.scores[2:])
    forward = plan_attention(gpu, "attention", *problem, bias=bias)
    backward = plan_attention(gpu, "attention_gradient", *problem, bias=bias, bias_gradient=bias)
    assert all("_chunked" in launch.name for launch in forward.launches + backward.launches)


@pytest.mark.parametrize("size", [8, 64, 128, 256])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nvidia_can_be_given_apples_tiles(dtype, size):
    def kernels(gpu, tuning):
        sizes = strategies.Sizes(2, 500, 500, 4, 2, size)
        layout = strategies.Layout("", sizes, tuning | strategies.WHOLE, dtype=dtype)
        return [settings(launch) for launch in launches(gpu, layout)]

    assert kernels("cuda", strategies.APPLE) == kernels("metal", {})
