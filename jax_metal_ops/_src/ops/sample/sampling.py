"""Draws a token from each row of logits."""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.arguments import Axes
from jax_metal_ops._src.backends import Choice, check_implementation, refuse_kernels
from jax_metal_ops._src.core import journal, placement, transfers
from jax_metal_ops._src.core.choice import Work
from jax_metal_ops._src.core.op import Op
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.ops.fill import fields
from jax_metal_ops._src.ops.random import keys
from jax_metal_ops._src.ops.sample import portable
from jax_metal_ops._src.ops.sample.portable import Filters

_LONGEST_ROW = 2**31 - 1


class Sample(Op):
    """Finds each row's peak and cutoff, and draws a position from above the cutoff."""

    target, attributes = "jax_metal_ops_sample", [("searches", np.int64)]
    takes_whole_lines, costs_like = True, "top_p"
    debugged_result = 1  # a NaN cutoff is no fault

    def result_types(self, x: Any, settings: Any, *, axes: Axes, **_: Any) -> list[Any]:
        return [
            placement.reduced(x, axes, (2,), dtype=dtypes.arithmetic(x.dtype)),
            placement.reduced(x, axes, dtype=np.dtype(np.int32)),
        ]

    def obstacle(self, on_gpu: bool, x: Any, *_: Any, **__: Any) -> str | None:
        return "sampling in float64" if x.dtype == np.float64 else None

    def work(self, *types: Any, **params: Any) -> Work:
        work = super().work(*types, **params)
        return work if params["searches"] else work._replace(kind="categorical")

    def portable(
        self, x: Array, settings: Array, *, axes: Axes, given: Any, platform: str = "cpu", **_: Any
    ) -> Any:
        """`given` tells which of the filters can have an effect."""
        reader, wide = fields.Reader(settings), dtypes.arithmetic(x.dtype)
        index = reader.index(x.shape, axes)
        u = keys.unit(reader.words(), index, np.dtype(np.float32))
        noise = -jnp.log(-jnp.log(jnp.maximum(u, np.finfo(np.float32).tiny)))
        held = (wide, np.uint32, wide, wide)[: settings.shape[-1] // 2 - 2]
        values = [reader.number(dtype) for dtype in held]
        filters = Filters(*(v if used else None for v, used in zip(values, given, strict=False)))
        return portable.draw(x, noise, filters, platform)

    def cuda_form(self, *_: Any, **__: Any) -> Any:
        return functools.partial(self.portable, platform="cuda")


SAMPLE = Sample("sample")
SAMPLE_WITH_MIN_P = Sample("sample_with_min_p")


def _checked(name: str, value: Any, is_valid: Callable[[Any], Any], expected: str) -> Any:
    value = arguments.array(f"sample's {name}", arguments.real(value))
    if dtypes.is_complex(jnp.result_type(value)):
        raise TypeError(f"sample: {name} must be real")
    if not arguments.is_traced(value) and not np.all(is_valid(np.asarray(value, np.float64))):
        raise ValueError(f"sample: {name} must be {expected}; got {value}")
    return value


def _checked_top_k(top_k: Any) -> Any:
    # One known integer may be of any type, and on any device.
    with contextlib.suppress(TypeError):
        top_k = int(operator.index(top_k))
    top_k = arguments.array("sample's top_k", top_k)
    if type(top_k) is not int and not jnp.issubdtype(jnp.result_type(top_k), jnp.integer):
        raise TypeError(f"sample: top_k must be an integer, or an array of them; got {top_k!r}")
    if not arguments.is_traced(top_k) and np.any(np.asarray(top_k) < -1):
        raise ValueError(f"sample: top_k must be at least 1, or 0 or -1 for no limit; got {top_k}")
    # With x64 off, jit would refuse or wrap a large one.
    if type(top_k) is int:
        return min(top_k, _LONGEST_ROW)
    is_long = isinstance(top_k, np.ndarray) and top_k.dtype.itemsize == 8
    return np.minimum(top_k, _LONGEST_ROW) if is_long else top_k


@transfers.of_numbers_allowed
def sample(key: Any, logits: Any, implementation: Choice, *filters: Any) -> Array:
    check_implementation(implementation)
    temperature, top_k, top_p, min_p = filters
    temperature = _checked(
        "temperature",
        temperature,
        lambda t: (t >= 0) & (t <= np.finfo("f4").max),
        "finite and at least 0",
    )
    if top_k is not None:
        top_k = _checked_top_k(top_k)
    if top_p is not None:
        top_p = _checked("top_p", top_p, lambda p: (p > 0) & (p <= 1), "in (0, 1], or None")
    if min_p is not None:
        min_p = _checked("min_p", min_p, lambda p: (p >= 0) & (p <= 1), "in [0, 1], or None")
    key, logits = keys.all_typed(key), arguments.array("sample", logits)
    return _positions(key, logits, Filters(temperature, top_k, top_p, min_p), implementation)


def _per_row(name: str, value: Any, rows: tuple[Any, ...], dtype: np.dtype) -> Array | None:
    if value is None:
        return None
    value = jnp.asarray(value)
    if name == "top_k":
        most = min(jnp.iinfo(value.dtype).max, _LONGEST_ROW)
        value, dtype = jnp.clip(value, 0, most), np.dtype(np.uint32)
    if value.shape == (*rows, 1):
        value = value[..., 0]
    if not arguments.broadcasts_to(value.shape, rows):
        raise ValueError(
            f"sample: {name} of shape {value.shape} does not broadcast to the rows, {rows}"
        )
    return lax.broadcast_to_rank(value.astype(dtype)[..., None], len(rows) + 1)


def _other_noise(key: Array, shape: tuple[Any, ...]) -> Array:
    if not key.shape:
        return jax.random.gumbel(key, shape, np.float32)
    # Under vmap, some kinds would draw every row from the first key.
    return lax.map(lambda key: _other_noise(key, shape[1:]), placement.split_only(key, ()))


@functools.partial(jax.jit, static_argnums=3, inline=compat.INLINE_EARLY)
def _positions(*operands: Any) -> Array:
    """The cutoffs stay inside, where their NaN cannot alarm jax_debug_nans."""
    return draw(*operands)[1]


def draw(key: Array, x: Array, filters: Filters, implementation: Choice) -> list[Array]:
    """Each row's peak and cutoff, and the position drawn from it."""
    x, filters = lax.stop_gradient((arguments.logits("sample", x), filters))
    if not x.shape or (isinstance(x.shape[-1], int) and x.shape[-1] > _LONGEST_ROW):
        raise ValueError(
            f"sample: logits need a last axis of under 2^31 entries; got shape {x.shape}"
        )
    rows, wide = x.shape[:-1], dtypes.arithmetic(x.dtype)
    if key.shape not in ((), rows):
        raise ValueError(
            f"sample accepts a single key, or one for each row, {rows}; got key shape {key.shape}"
        )
    if x.shape[-1] == 0:
        x = jnp.full((*rows, 1), -np.inf, x.dtype)
    filters = Filters(*(_per_row(*each, rows, wide) for each in filters._asdict().items()))

    if not keys.is_threefry(key):
        refuse_kernels(implementation, keys.OTHER_KEYS)
        values, positions = portable.draw(x, _other_noise(key, x.shape), filters)
        return [
            values,
            journal.noted(positions, "sample", f"there is no kernel for {keys.OTHER_KEYS}"),
        ]
    if lacking := SAMPLE.obstacle(False, x):
        refuse_kernels(implementation, lacking)
    keys.mark_used(key)
    # A row with a key of its own draws as if it were alone.
    counted = (fields.words(0) if key.shape else fields.row_starts(x.shape)), keys.words(key)
    settings: list[Any] = [tuple(jnp.asarray(word)[..., None] for word in w) for w in counted]
    temperature, top_k, top_p, min_p = filters
    settings += [temperature, 0 if top_k is None else top_k]
    settings += [jnp.ones((), wide) if top_p is None else top_p] + [min_p] * (min_p is not None)
    return bind(
        SAMPLE if min_p is None else SAMPLE_WITH_MIN_P,
        x,
        fields.pack(settings, x.ndim),
        axes=(x.ndim - 1,),
        given=tuple(value is not None for value in filters),
        searches=(top_k is not None) + (top_p is not None),
        implementation=implementation,
    )
