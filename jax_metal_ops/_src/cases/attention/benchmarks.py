"""The cases in which `bench` times attention, and the same calls in other libraries."""

import contextlib
import importlib
import math
import warnings
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_metal_ops._src.cases import inputs
from jax_metal_ops._src.cases.calls import Calls, Function, compiled_by_mlx, jitted
from jax_metal_ops._src.cases.entry import Benchmark
from jax_metal_ops._src.cases.inputs import Case, Setting, Shape

from .shapes import array_shapes, scores_shape
from .variants import VARIANTS, in_plain_jax


class _TimedSetting(Setting):
    """Describes the keys and the options of a timed call.

    Attributes:
        keys: The length of the key sequence.
        key_heads: The number of key heads.
        causal: Whether the call is causal.
        bias: "shared" if the batch's entries share one bias, or "full" if each has its own.
        filled: How many of the keys are in use, if they are a cache.
        backward: Whether the backward pass is timed together with the forward pass.
        variant: The name of one of the VARIANTS.
    """

    causal, bias, filled, backward, variant = False, "", None, False, ""

    def __str__(self) -> str:
        options = " causal" * self.causal + f" {self.bias} bias" * bool(self.bias)
        filled = f" filled={self.filled}" if self.filled else ""
        return f"kv={self.keys}x{self.key_heads}{options}{filled} {self.variant}".strip()


class Operands(NamedTuple):
    """The arrays are the query, the key, the value and any bias. All of them are differentiated."""

    arrays: list[Array]
    cotangent: Array
    lengths: Array | None


def _operands(case: Case) -> Operands:
    shapes, filled = array_shapes(case, case.setting.bias), case.setting.filled
    *arrays, cotangent = inputs.timed_arrays(case.dtype, *shapes, case.shape)
    return Operands(arrays, cotangent, filled and jnp.full(case.shape[0], filled, jnp.int32))


def _least_bytes(case: Case) -> float:
    setting = case.setting
    query, key, value, *bias = map(math.prod, array_shapes(case, setting.bias))
    elements = 2 * query + (key + value) * (setting.filled or setting.keys) / setting.keys
    return (elements + sum(bias)) * jnp.dtype(case.dtype).itemsize * (2 if setting.backward else 1)


def _multiply_adds(case: Case) -> float:
    """By convention, the backward pass counts as five matrix products, however many it takes."""
    setting = case.setting
    seen = (setting.filled or setting.keys) / (2 if setting.causal else 1)
    return math.prod(case.shape) * seen * (7 if setting.backward else 2)


def _passes(case: Case, forward: Function, arrays: list[Array], cotangent: Array) -> object:
    forward = partial(forward, is_causal=case.setting.causal)
    if not case.setting.backward:
        return forward(*arrays)
    output, pull_back = jax.vjp(forward, *arrays)
    return output, pull_back(cotangent)


def _in_jax(attention: Function, case: Case, operands: Operands, **options: str) -> Calls:
    def passes(arrays: list[Array], cotangent: Array, lengths: Array | None) -> object:
        return _passes(
            case, partial(attention, key_value_seq_lengths=lengths, **options), arrays, cotangent
        )

    return jitted(passes, *operands)


def _variant_in_jax(attention: Function, case: Case, operands: Operands, name: str = "") -> Calls:
    variant = VARIANTS[name or case.setting.variant]

    def passes(arrays: list[Array], cotangent: Array, own: Array) -> object:
        return _passes(case, partial(attention, **variant.options(jnp, own)), arrays, cotangent)

    return jitted(
        passes, operands.arrays, operands.cotangent, jnp.asarray(variant.array(scores_shape(case)))
    )


def _heads_first(case: Case, operands: Operands) -> list[Array]:
    """Lays out the cotangent and the arrays as PyTorch and MLX expect, before the timing starts.

    Those libraries do not need static shapes, so they get only the filled part of a cache.
    """
    query, key, value, *bias = operands.arrays
    key, value = (x[:, : case.setting.filled] for x in (key, value))
    return [x.swapaxes(1, 2) for x in (operands.cotangent, query, key, value)] + bias


def _in_torch(torch: ModuleType, case: Case, operands: Operands) -> Calls:
    """Calls each fused kernel that accepts the case, or the unfused form if none of them does."""
    backends = importlib.import_module("torch.nn.attention")
    cotangent, *arrays = (torch.from_dlpack(x).clone() for x in _heads_first(case, operands))
    (batch, queries, heads, size), setting = case.shape, case.setting
    group = heads // setting.key_heads
    if queries == 1:
        # The heads of a group can pass for queries, so that the group's keys are read only once.
        arrays[0], group = arrays[0].reshape(batch, -1, group, size), 1

    def passes(backend: str, repeats: bool) -> object:
        leaves = [x.detach().requires_grad_(setting.backward) for x in arrays]
        query, key, value, *bias = leaves
        if repeats:
            key, value = (x.repeat_interleave(group, 1) for x in (key, value))
        with backends.sdpa_kernel(getattr(backends.SDPBackend, backend)):
            output = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, *bias, is_causal=setting.causal, enable_gqa=group > 1
            )
        return torch.autograd.grad(output, leaves, cotangent) if setting.backward else output

    calls: Calls = []
    for backend in ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"):
        for repeats in sorted({False, group > 1}):
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                passes(backend, repeats)  # This raises if the kernel refuses the case.
                calls.append(partial(passes, backend, repeats))
                break
    return calls or [partial(passes, "MATH", False)]


def _in_flex_attention(torch: ModuleType, case: Case, operands: Operands) -> Calls:
    """FlexAttention's block mask is built beforehand, outside the timing. It has no dropout."""
    if case.setting.variant == "dropout":
        return []
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    variant = VARIANTS[case.setting.variant]
    cotangent, *arrays = (torch.from_dlpack(x).clone() for x in _heads_first(case, operands))
    options = variant.options(torch, torch.tensor(variant.array(scores_shape(case)), device="cuda"))
    batch, _, queries, keys = scores_shape(case)
    masks = filter(
        None, [options.get("mask_mod"), case.setting.causal and (lambda b, h, i, j: j <= i)]
    )
    block_mask = flex.create_block_mask(flex.and_masks(*masks), batch, None, queries, keys)

    def forward(*arrays: Any) -> Any:
        attention = partial(flex.flex_attention, *arrays, options.get("score_mod"), block_mask)
        if "sinks" not in options:
            return attention()
        output, residual = attention(return_lse=True)
        return (output * torch.sigmoid(residual - options["sinks"][:, None])[..., None]).to(
            output.dtype
        )

    torch.compiler.reset()  # Otherwise PyTorch would stop compiling after a few cases.
    compiled = torch.compile(forward, dynamic=False)

    def passes() -> object:
        leaves = [x.detach().requires_grad_(case.setting.backward) for x in arrays]
        output = compiled(*leaves)
        return torch.autograd.grad(output, leaves, cotangent) if case.setting.backward else output

    return [partial(passes)]


def _in_mlx(mx: ModuleType, case: Case, operands: Operands) -> Calls:
    def forward(query: object, key: object, value: object, bias: object = None) -> object:
        mask = "causal" if case.setting.causal else bias
        scale = case.shape[-1] ** -0.5
        return mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask=mask)

    def passes(cotangent: object, *arrays: object) -> object:
        return mx.vjp(forward, arrays, [cotangent]) if case.setting.backward else forward(*arrays)

    return compiled_by_mlx(mx, passes, *_heads_first(case, operands))


def _timed(dtype: str, shape: Shape, **setting: object) -> Case:
    """By default, the keys have the same length and the same number of heads as the queries."""
    setting = {"keys": shape[1], "key_heads": shape[2], **setting}
    return Case(dtype, shape, None, setting=_TimedSetting(**setting))


_F32, _BF16 = inputs.FLOATS[:2]
_CPU_TRAINING = [
    *(_timed(dtype, (1, 1024, 12, 64), causal=True) for dtype in (_F32, _BF16)),
    *(_timed(dtype, (1, 4096, 8, 128), key_heads=2, causal=True) for dtype in (_F32, _BF16)),
    _timed(_F32, (8, 197, 12, 64), bias="shared"),
    _timed(_F32, (2, 1001, 6, 80), key_heads=2, causal=True),
    _timed(_F32, (3, 333, 5, 40), keys=777),
]
_CPU_DECODING = [
    _timed(_F32, (8, 1, 9, 64), key_heads=3, keys=2048),
    _timed(_F32, (8, 1, 9, 64), key_heads=3, keys=2048, filled=512),
    _timed(_BF16, (1, 1, 14, 80), key_heads=2, keys=9001),
]
_GPU_TRAINING = [
    _timed(_BF16, (4, 4096, 16, 128), causal=True),
    _timed(_BF16, (8, 1024, 12, 64), causal=True),
    _timed(_F32, (2, 4096, 16, 128), key_heads=4, causal=True),
    _timed(_BF16, (256, 385, 4, 32), bias="shared"),
    _timed(_BF16, (256, 385, 4, 32), bias="full"),
    _timed(_BF16, (3, 3001, 10, 80), key_heads=2, causal=True),
    _timed(_BF16, (7, 1111, 12, 64), keys=777),
]
_GPU_DECODING = [
    _timed(_BF16, (8, 1, 32, 128), key_heads=8, keys=8192),
    _timed(_BF16, (8, 1, 32, 128), key_heads=8, keys=8192, filled=2048),
    _timed(_BF16, (1, 1, 28, 128), key_heads=4, keys=30001),
]


def _with_backward(forward: list[Case]) -> list[Case]:
    return [_timed(case.dtype, case.shape, **vars(case.setting), backward=True) for case in forward]


_FORWARD = Benchmark(
    "attention",
    cpu=_CPU_TRAINING + _CPU_DECODING,
    gpu=_GPU_TRAINING + _GPU_DECODING,
    call=_in_jax,
    cudnn=partial(_in_jax, implementation="cudnn"),
    torch=_in_torch,
    mlx=_in_mlx,
    operands=_operands,
    least_bytes=_least_bytes,
    multiply_adds=_multiply_adds,
)
_BOTH_PASSES = _FORWARD._replace(
    name="attention+gradient",
    cpu=_with_backward(_CPU_TRAINING),
    gpu=_with_backward(_GPU_TRAINING),
    title="attention and its gradient",
)


_CPU_VARIANTS = [_timed(_F32, (1, 2048, 8, 64), causal=True, variant=name) for name in VARIANTS]
_GPU_VARIANTS = [
    *(_timed(_BF16, (2, 4096, 16, 64), causal=True, variant=name) for name in VARIANTS),
    *(
        _timed(_BF16, shape, causal=True, variant="none")
        for shape in [(2, 4096, 16, 128), (3, 3001, 10, 64)]
    ),
]
_VARIANTS = Benchmark(
    "attention variant",
    cpu=_CPU_VARIANTS,
    gpu=_GPU_VARIANTS,
    call=_variant_in_jax,
    jax=lambda _, case, operands: _variant_in_jax(in_plain_jax, case, operands),
    plain=partial(_variant_in_jax, name="none"),
    flex=_in_flex_attention,
    operands=_operands,
    least_bytes=_least_bytes,
    multiply_adds=_multiply_adds,
)
_BOTH_PASSES_OF_VARIANTS = _VARIANTS._replace(
    name="attention variant+gradient",
    cpu=_with_backward(_CPU_VARIANTS),
    gpu=_with_backward(_GPU_VARIANTS),
    title="attention's variants and their gradients",
)


BENCHMARKS = [_FORWARD, _BOTH_PASSES, _VARIANTS, _BOTH_PASSES_OF_VARIANTS]
