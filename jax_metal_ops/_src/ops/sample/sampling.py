"""Draws a token from each row of logits."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src.core import arguments, cases, compat, dtypes, placement, transfers
from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.choice import Work
from jax_metal_ops._src.core.implementations import Choice, check_implementation, refuse_kernels
from jax_metal_ops._src.core.op import Op
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.ops.fill import fields
from jax_metal_ops._src.ops.random import keys
from jax_metal_ops._src.ops.sample import oracle, portable
from jax_metal_ops._src.ops.sample.benchmarks import TOP_K, TOP_P, TWINS

_LONGEST_ROW = 2**31 - 1


class Sample(Op):
    """Finds each row's peak and cutoff, and draws a position from above the cutoff."""

    target, takes_whole_lines = "jax_metal_ops_sample", True
    debugged_result = 1  # a NaN cutoff is no fault

    def result_types(self, x: Any, settings: Any, *, axes: Axes, **_: Any) -> list[Any]:
        return [
            placement.reduced(x, axes, (2,), dtype=dtypes.arithmetic(x.dtype)),
            placement.reduced(x, axes, dtype=np.dtype(np.int32)),
        ]

    def work(self, *types: Any, **params: Any) -> Work:
        work = super().work(*types, **params)
        return work if any(params["filters"]) else work._replace(kind="categorical")

    def portable(
        self,
        x: Array,
        settings: Array,
        *,
        axes: Axes,
        filters: Any,
        platform: str = "cpu",
        **_: Any,
    ) -> Any:
        """`filters` tells whether top-k and top-p can each have an effect."""
        reader, wide = fields.Reader(settings), dtypes.arithmetic(x.dtype)
        index = reader.index(x.shape, axes)
        u = keys.unit(reader.words(), index, np.dtype(np.float32))
        noise = -jnp.log(-jnp.log(jnp.maximum(u, np.finfo(np.float32).tiny)))
        temperature, *limits = (reader.number(dtype) for dtype in (wide, np.uint32, wide))
        top_k, top_p = (v if used else None for v, used in zip(limits, filters, strict=True))
        return portable.draw(x, noise, temperature, top_k, top_p, platform)

    def cuda_form(self, *_: Any, **__: Any) -> Any:
        return functools.partial(self.portable, platform="cuda")

    def answers(self, ours: cases.Ours, x: np.ndarray, *_: Any) -> tuple[Any, ...]:
        key = np.array([1, 2], np.uint32)
        expected = self.oracle(key, x, oracle.support(x, 1.0, 500, 0.7))
        return ours("sample")(key, x, top_k=500, top_p=0.7), expected


SAMPLE = Sample(
    "sample",
    oracle=oracle.sample,
    checks=cases.in_rows(turn=2),
    benchmarks=[TOP_P, TOP_K],
    twins=TWINS,
    costs_like="top_p",
)


def _checked(name: str, value: Any, is_valid: Callable[[Any], Any], expected: str) -> Any:
    value = arguments.array(f"sample's {name}", arguments.real(value))
    if dtypes.is_complex(jnp.result_type(value)):
        raise TypeError(f"sample: {name} must be real")
    if not arguments.is_traced(value) and not np.all(is_valid(np.asarray(value, np.float64))):
        raise ValueError(f"sample: {name} must be {expected}; got {value}")
    return value


def _static_top_k(top_k: Any) -> int:
    if arguments.is_traced(top_k):
        raise TypeError("sample: top_k must be known statically")
    if operator.index(top_k) < 1:
        raise ValueError(f"sample: top_k must be at least 1, or None; got {top_k}")
    return min(operator.index(top_k), _LONGEST_ROW)


@transfers.of_numbers_allowed
def sample(
    key: Any, logits: Any, temperature: Any, top_k: Any, top_p: Any, implementation: Choice
) -> Array:
    check_implementation(implementation)
    temperature = _checked(
        "temperature",
        temperature,
        lambda t: (t >= 0) & (t <= np.finfo("f4").max),
        "finite and at least 0",
    )
    if top_p is not None:
        top_p = _checked("top_p", top_p, lambda p: (p > 0) & (p <= 1), "in (0, 1], or None")
    top_k = None if top_k is None else _static_top_k(top_k)
    key, logits = keys.typed("sample", key), arguments.array("sample", logits)
    return _positions(key, logits, temperature, top_p, top_k, implementation)


def _per_row(name: str, value: Any, rows: tuple[Any, ...], dtype: np.dtype) -> Array:
    value = jnp.asarray(value).astype(dtype)
    if value.shape == (*rows, 1):
        value = value[..., 0]
    if not arguments.broadcasts_to(value.shape, rows):
        raise ValueError(
            f"sample: {name} of shape {value.shape} does not broadcast to the rows, {rows}"
        )
    return lax.broadcast_to_rank(value[..., None], len(rows) + 1)


@functools.partial(jax.jit, static_argnums=(4, 5), inline=compat.INLINE_EARLY)
def _positions(*operands: Any) -> Array:
    """The cutoffs stay inside, where their NaN cannot alarm jax_debug_nans."""
    return draw(*operands)[1]


def draw(
    key: Array, x: Array, temperature: Any, top_p: Any, top_k: int | None, implementation: Choice
) -> list[Array]:
    """Each row's peak and cutoff, and the position drawn from it."""
    x, temperature, top_p = lax.stop_gradient((arguments.logits("sample", x), temperature, top_p))
    if not x.shape or (isinstance(x.shape[-1], int) and x.shape[-1] > _LONGEST_ROW):
        raise ValueError(
            f"sample: logits need a last axis of under 2^31 entries; got shape {x.shape}"
        )
    rows = x.shape[:-1]
    if x.shape[-1] == 0:
        x = jnp.full((*rows, 1), -np.inf, x.dtype)
    wide = dtypes.arithmetic(x.dtype)
    temperature = _per_row("temperature", temperature, rows, wide)
    p = _per_row("top_p", 1 if top_p is None else top_p, rows, wide)

    if not keys.is_threefry(key):
        refuse_kernels(implementation, keys.OTHER_KEYS)
        return portable.draw(
            x,
            jax.random.gumbel(key, x.shape, np.float32),
            temperature,
            None if top_k is None else jnp.uint32(top_k),
            None if top_p is None else p,
        )
    if x.dtype == np.float64:
        refuse_kernels(implementation, "sampling in float64")
        implementation = "xla"
    keys.mark_used(key)
    first: Any = tuple(jnp.asarray(word)[..., None] for word in fields.row_starts(x.shape))
    settings = fields.pack([first, keys.words(key), temperature, top_k or 0, p], x.ndim)
    axes, filters = (x.ndim - 1,), (top_k is not None, top_p is not None)
    return bind(SAMPLE, x, settings, axes=axes, filters=filters, implementation=implementation)
