"""The benchmarks of attention: its forward pass, and both passes. Shapes are (B, T, N, H)."""

import importlib
import itertools
import math
import warnings
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_metal_ops._src.cases import inputs
from jax_metal_ops._src.cases.builders import compiled_by_mlx, jitted, to_mlx
from jax_metal_ops._src.cases.entry import Benchmark, Calls, Function, Workload
from jax_metal_ops._src.cases.inputs import Case, Layout, draw_size


class Setting(NamedTuple):
    keys: int
    key_heads: int
    causal: bool = False
    bias: str | None = None  # "shared" by the batch's entries, or "full"
    filled: int | None = None  # how many of the keys a cache holds
    backward: bool = False

    def __str__(self) -> str:
        words = [
            f"kv={self.keys}x{self.key_heads}",
            self.causal and "causal",
            self.bias and f"{self.bias} bias",
            self.filled and f"filled={self.filled}",
        ]
        return " ".join(word for word in words if word)


class Operands(NamedTuple):
    arrays: list[Array]  # query, key, value and any bias: all are differentiated
    cotangent: Array
    lengths: Array | None


def _shapes(case: Case) -> list[tuple[int, ...]]:
    (batch, queries, heads, size), setting = case.shape, case.setting
    keys = (batch, setting.keys, setting.key_heads, size)
    bias = (batch if setting.bias == "full" else 1, heads, queries, setting.keys)
    return [case.shape, keys, keys, *[bias] * bool(setting.bias)]


def _operands(case: Case) -> Operands:
    *arrays, cotangent = inputs.timed_arrays(case.dtype, *_shapes(case), case.shape)
    filled = case.setting.filled
    return Operands(arrays, cotangent, filled and jnp.full(case.shape[0], filled, jnp.int32))


def _least_bytes(case: Case) -> float:
    setting = case.setting
    query, key, value, *bias = map(math.prod, _shapes(case))
    elements = 2 * query + (key + value) * (setting.filled or setting.keys) / setting.keys
    return (elements + sum(bias)) * jnp.dtype(case.dtype).itemsize * (2 if setting.backward else 1)


def _multiply_adds(case: Case) -> float:
    """As is usual, the backward pass counts as five products, however many it takes."""
    setting = case.setting
    seen = (setting.filled or setting.keys) / (2 if setting.causal else 1)
    return math.prod(case.shape) * seen * (7 if setting.backward else 2)


def _in_jax(attention: Function, case: Case, operands: Operands, **options: Any) -> Calls:
    def passes(arrays: list[Array], cotangent: Array, lengths: Array | None) -> Any:
        forward = partial(
            attention, is_causal=case.setting.causal, key_value_seq_lengths=lengths, **options
        )
        if not case.setting.backward:
            return forward(*arrays)
        output, pull_back = jax.vjp(forward, *arrays)
        return output, pull_back(cotangent)

    return jitted(passes, *operands)


def _heads_first(case: Case, operands: Operands) -> list[Array]:
    """The cotangent and the arrays, as PyTorch and MLX like them. Their shapes need not be static,
    so they get only the filled part of a cache. None of this is timed."""
    query, key, value, *bias = operands.arrays
    key, value = (x[:, : case.setting.filled] for x in (key, value))
    return [x.swapaxes(1, 2) for x in (operands.cotangent, query, key, value)] + bias


def _in_torch(torch: ModuleType, case: Case, operands: Operands) -> Calls:
    """Each fused kernel that takes the case, or else the unfused form."""
    backends = importlib.import_module("torch.nn.attention")
    cotangent, *arrays = (torch.from_dlpack(x).clone() for x in _heads_first(case, operands))
    (batch, queries, heads, size), setting = case.shape, case.setting
    group = heads // setting.key_heads
    if queries == 1:  # a group's heads can pass for queries, so that its keys are read once
        arrays[0], group = arrays[0].reshape(batch, -1, group, size), 1

    def passes(backend: Any, repeats: bool) -> Any:
        leaves = [x.detach().requires_grad_(setting.backward) for x in arrays]
        query, key, value, *bias = leaves
        if repeats:
            key, value = (x.repeat_interleave(group, 1) for x in (key, value))
        with backends.sdpa_kernel(getattr(backends.SDPBackend, backend)):
            output = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, *bias, is_causal=setting.causal, enable_gqa=group > 1
            )
        return torch.autograd.grad(output, leaves, cotangent) if setting.backward else output

    def runs(way: partial[Any]) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                way()
        except RuntimeError:
            return False
        return True

    ways: Calls = []
    for backend in ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"):
        forms = (partial(passes, backend, repeats) for repeats in sorted({False, group > 1}))
        ways += itertools.islice(filter(runs, forms), 1)
    return ways or [partial(passes, "MATH", False)]


def _in_mlx(mx: ModuleType, case: Case, operands: Operands) -> Calls:
    def forward(query: Any, key: Any, value: Any, bias: Any = None) -> Any:
        mask = "causal" if case.setting.causal else bias
        scale = case.shape[-1] ** -0.5
        return mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask=mask)

    def passes(cotangent: Any, *arrays: Any) -> Any:
        return mx.vjp(forward, arrays, [cotangent]) if case.setting.backward else forward(*arrays)

    arrays = (to_mlx(mx, x) for x in _heads_first(case, operands))
    return compiled_by_mlx(mx, passes, *arrays)


def _case(dtype: str, shape: tuple[int, ...], on: int = 0, keys: int = 0, **setting: Any) -> Case:
    """There are as many keys as queries, on as many heads, unless these say otherwise."""
    return Case(dtype, shape, None, setting=Setting(keys or shape[1], on or shape[2], **setting))


_F32, _BF16 = inputs.FLOATS[:2]
_TRAINED_ON_CPU = [
    *(_case(dtype, (1, 1024, 12, 64), causal=True) for dtype in (_F32, _BF16)),
    *(_case(dtype, (1, 4096, 8, 128), on=2, causal=True) for dtype in (_F32, _BF16)),
    _case(_F32, (8, 197, 12, 64), bias="shared"),
    _case(_F32, (2, 1001, 6, 80), on=2, causal=True),
    _case(_F32, (3, 333, 5, 40), keys=777),
]
_DECODED_ON_CPU = [
    _case(_F32, (8, 1, 9, 64), on=3, keys=2048),
    _case(_F32, (8, 1, 9, 64), on=3, keys=2048, filled=512),
    _case(_BF16, (1, 1, 14, 80), on=2, keys=9001),
]
_TRAINED_ON_GPU = [
    _case(_BF16, (4, 4096, 16, 128), causal=True),
    _case(_BF16, (8, 1024, 12, 64), causal=True),
    _case(_F32, (2, 4096, 16, 128), on=4, causal=True),
    _case(_BF16, (256, 385, 4, 32), bias="shared"),
    _case(_BF16, (256, 385, 4, 32), bias="full"),
    _case(_BF16, (3, 3001, 10, 80), on=2, causal=True),
    _case(_BF16, (7, 1111, 12, 64), keys=777),
]
_DECODED_ON_GPU = [
    _case(_BF16, (8, 1, 32, 128), on=8, keys=8192),
    _case(_BF16, (8, 1, 32, 128), on=8, keys=8192, filled=2048),
    _case(_BF16, (1, 1, 28, 128), on=4, keys=30001),
]


_benchmark = partial(
    Benchmark,
    call=_in_jax,
    cudnn=partial(_in_jax, implementation="cudnn"),
    torch=_in_torch,
    mlx=_in_mlx,
    operands=_operands,
    least_bytes=_least_bytes,
    multiply_adds=_multiply_adds,
)


def _backward(forward: list[Case]) -> list[Case]:
    return [case._replace(setting=case.setting._replace(backward=True)) for case in forward]


FORWARD = _benchmark(
    "attention", {1: _TRAINED_ON_CPU + _DECODED_ON_CPU}, {1: _TRAINED_ON_GPU + _DECODED_ON_GPU}
)
BOTH_PASSES = _benchmark(
    "attention+gradient",
    {2: _backward(_TRAINED_ON_CPU)},
    {2: _backward(_TRAINED_ON_GPU)},
    title="attention and its gradient",
)


def _sequences(elements: int, length: int, heads: int, size: int) -> Layout:
    """Its scores have about that many elements."""
    length = min(length, math.isqrt(elements // heads))
    return (max(1, elements // (heads * length * max(length, size))), length, heads, size), 1


def _any_sequences(rng: np.random.Generator, elements: int) -> Layout:
    length, heads = draw_size(rng, 2, 4096), draw_size(rng, 1, 16)
    return _sequences(elements, length, heads, 8 * draw_size(rng, 1, 16))


def _with_multiply_adds(count: int) -> Layout:
    length = min(512, math.isqrt(count // 64))
    return (1, length, count // (64 * length**2), 64), 1


WORKLOAD = Workload(
    "attention",
    lambda f, x, *_: f(x, x, x, is_causal=True),
    kind="attention",
    other_dtypes=(),  # JAX's own function does not take f16 on the CPU.
    layout=_any_sequences,
    typical=_with_multiply_adds,
    metal_scale=2**7,
)
