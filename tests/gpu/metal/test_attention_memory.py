"""Checks that attention's planner gives each kernel the threadgroup memory that it asserts."""

import itertools
import re

import _jax_metal_ops as native
import pytest

from tests.gpu.metal.msl import check
from tests.gpu.test_attention_planner import OPS, plan


@pytest.mark.parametrize(
    ("gpu", "kibibytes", "threads"),
    [
        ("cuda", 227, 1024),
        ("cuda", 99, 1024),
        ("metal", 32, 1024),
        ("metal", 16, 64),
        ("metal", 8, 32),
    ],
)
def test_every_width_of_head_has_the_memory_that_its_kernels_assert(gpu, kibibytes, threads):
    budgets = dict(tile_bytes=min(kibibytes, 113) * 1024, widest_tile_bytes=kibibytes * 1024)
    native.override_tuning(dict(budgets, max_threads=threads))
    for op in OPS:
        specializations = set()
        for size, dtype, length, biased in itertools.product(
            range(16, 257, 16), ["float32", "bfloat16"], [8, 8192], [False, True]
        ):
            shape, bias = (1, length, 1, size), (1, 1, length, length) if biased else None
            problem = dict(dtype=dtype, query=shape, key=shape, bias=bias, bias_gradient=bias)
            if size % 48 == 0:
                problem |= dict(variants=True, value_size=272 - size)
            for launch in plan(gpu, op, **problem).launches:
                assert launch.threads <= threads and launch.shared_bytes <= kibibytes * 1024
                text = launch.metal_source()
                if "struct ValueConfig" not in text:
                    continue  # It has no tiles.
                start = re.search(r"struct (MaskFunctionText|ValueConfig) \{", text).start()
                common = text[:start]
                specializations.add(text[start : text.index("}  // namespace jmo", start)])

        # Taking a kernel's size evaluates its static assertions without compiling its functions.
        source = common + "".join(
            f'namespace n{i} {{ {specialization} static_assert(sizeof(Kernel) > 0, ""); }}\n'
            for i, specialization in enumerate(sorted(specializations))
        )
        check.clang("-w", "-fsyntax-only", source=source + "}")
