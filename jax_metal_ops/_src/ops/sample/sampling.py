"""Draws a token from each row of logits."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dispatch, dtypes, primitives, sharding
from jax_metal_ops._src.ops.fill import Output, fields
from jax_metal_ops._src.ops.random import UNIFORM, keys
from jax_metal_ops._src.primitives import LineParams, Op, bind
from jax_metal_ops._src.typing import ArrayLike, Aval, Choice, Shape, T

from . import crossovers, xla_form
from .xla_form import Filters

_LONGEST_ROW = 2**31 - 1
_NOISE = np.dtype(np.float32)
_SHORT_ROWS = "rows this short need only their noise from a kernel"


class Operands(NamedTuple, Generic[T]):
    input: T
    settings: T


Arrays = Operands[Array]
Types = Operands[Aval]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleParams(LineParams):
    given: tuple[bool, ...]  # For each of the `Filters`, it tells whether the call gives that one.
    searches: int  # The number of cutoffs to search for: one for top-k, and one for top-p.

    def attributes(self) -> dict[str, object]:
        return super().attributes() | {"searches": np.int64(self.searches)}


def _gumbel(u: Array) -> Array:
    """Turns draws from [0, 1) into the noise that `jax.random.categorical` adds."""
    return -jnp.log(-jnp.log(jnp.maximum(u, np.finfo(_NOISE).tiny)))


class Sample(Op[Arrays, Types, SampleParams]):
    """Finds each row's max and its cutoff, and draws a position from those above the cutoff."""

    target = "jax_metal_ops_sample"
    counts_elements = True
    debugged_result = 1  # A NaN cutoff is no fault.

    def result_types(self, x: Types, params: SampleParams) -> list[Aval]:
        wide = dtypes.arithmetic(x.input.dtype)
        return [
            sharding.reduced_type(x.input, params.axes, (2,), dtype=wide),
            sharding.reduced_type(x.input, params.axes, dtype=np.dtype(np.int32)),
        ]

    def unsupported(self, x: Types, params: SampleParams, on_gpu: bool) -> str | None:
        return "sampling in float64" if x.input.dtype == np.float64 else None

    def work(self, x: Types, params: SampleParams) -> dispatch.Work:
        table = self.crossovers if params.searches else crossovers.CATEGORICAL
        return super().work(x, params)._replace(crossovers=table)

    def xla_form_on_cuda(self, x: Arrays, params: SampleParams) -> list[Array]:
        return self.xla_form(x, params, "cuda")

    def xla_form(self, x: Arrays, params: SampleParams, platform: str = "cpu") -> list[Array]:
        reader, wide = fields.Reader(x.settings), dtypes.arithmetic(x.input.dtype)
        index = reader.index(x.input.shape, params.axes)
        noise = _gumbel(keys.unit(reader.words(), index, _NOISE))
        # After `first` and the key, the settings hold the filters. Only one op has min-p.
        held = (wide, np.uint32, wide, wide)[: x.settings.shape[-1] // 2 - 2]
        values = zip(map(reader.number, held), params.given, strict=False)
        filters = Filters(*(value if is_given else None for value, is_given in values))
        return xla_form.draw(x.input, noise, filters, platform)


SAMPLE = Sample("sample", crossovers.TOP_P)
SAMPLE_WITH_MIN_P = Sample("sample_with_min_p", crossovers.TOP_P)


_HOTTEST = float(np.finfo(np.float32).max)
# For each real-valued filter, these are the test of its values, and how an error describes them.
_RANGES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "temperature": (lambda t: (t >= 0) & (t <= _HOTTEST), "finite and at least 0"),
    "top_p": (lambda p: (p > 0) & (p <= 1), "in (0, 1], or None"),
    "min_p": (lambda p: (p >= 0) & (p <= 1), "in [0, 1], or None"),
}


def _checked(name: str, given: object) -> ArrayLike:
    is_valid, expected = _RANGES[name]
    if type(given) is float and is_valid(given):
        return given  # The checks below would take as long as a small eager call does.
    value = arguments.array(f"sample's {name}", arguments.real(given))
    if dtypes.is_complex(jnp.result_type(value)):
        raise TypeError(f"sample: {name} must be real")
    if not arguments.is_traced(value) and not np.all(is_valid(np.asarray(value, np.float64))):
        raise ValueError(f"sample: {name} must be {expected}; got {value}")
    return value


def _checked_top_k(top_k: Any) -> ArrayLike:
    # A single known integer may be of any type, and on any device.
    with contextlib.suppress(TypeError):
        top_k = int(operator.index(top_k))
    top_k = arguments.array("sample's top_k", top_k)
    if type(top_k) is not int and not jnp.issubdtype(jnp.result_type(top_k), jnp.integer):
        raise TypeError(f"sample: top_k must be an integer, or an array of them; got {top_k!r}")
    if not arguments.is_traced(top_k) and np.any(np.asarray(top_k) < -1):
        raise ValueError(f"sample: top_k must be at least 1, or 0 or -1 for no limit; got {top_k}")
    # With x64 off, jit would refuse or wrap a large integer.
    if type(top_k) is int:
        return min(top_k, _LONGEST_ROW)
    is_long = isinstance(top_k, np.ndarray) and top_k.dtype.itemsize == 8
    return np.minimum(top_k, _LONGEST_ROW) if is_long else top_k


@arguments.allows_scalar_transfers
def sample(
    key: ArrayLike, logits: ArrayLike, implementation: Choice, *filters: ArrayLike | None
) -> Array:
    arguments.check_implementation(implementation)
    temperature, top_k, top_p, min_p = filters
    temperature = _checked("temperature", temperature)
    top_k = None if top_k is None else _checked_top_k(top_k)
    top_p = None if top_p is None else _checked("top_p", top_p)
    min_p = None if min_p is None else _checked("min_p", min_p)
    key, logits = keys.checked(key), arguments.array("sample", logits)
    return _positions(key, logits, Filters(temperature, top_k, top_p, min_p), implementation)


def _per_row(name: str, value: ArrayLike | None, rows: Shape, dtype: np.dtype) -> Array | None:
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


def _other_noise(key: Array, shape: Shape) -> Array:
    if not key.shape:
        return jax.random.gumbel(key, shape, np.float32)
    # Under vmap, some kinds of key would draw every row from the first key.
    return lax.map(lambda key: _other_noise(key, shape[1:]), sharding.split_only(key, ()))


def _has_short_rows(x: Array, filters: Filters) -> bool:
    """Tells whether the rows are too short for the op, which adds about 50 bytes to each."""
    specs = (compat.explicit_spec(compat.typeof(each)) for each in jax.tree.leaves((x, filters)))
    if not arguments.is_static(x.shape) or any(map(any, specs)):
        return False
    searches = filters.top_k is not None or filters.top_p is not None
    longest = crossovers.LONGEST_PAIRED_ROW["cpu"] if searches else crossovers.SHORTEST_ROW - 1
    return x.shape[-1] <= longest


@compat.inlined_jit(static_argnums=3)
def _positions(key: Array, x: Array, filters: Filters, implementation: Choice) -> Array:
    """Drops the cutoffs inside the jit, where a NaN among them cannot alarm jax_debug_nans."""
    return draw(keys.wrapped(key), x, filters, implementation)[1]


def draw(key: Array, x: Array, filters: Filters, implementation: Choice) -> list[Array]:
    """Gives each row's max and cutoff, and the position drawn from it."""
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
        marked = primitives.without_kernel("sample", implementation, keys.OTHER_KEYS)
        values, positions = xla_form.draw(x, _other_noise(key, x.shape), filters)
        return [values, marked(positions)]
    if implementation is None and not key.shape and _has_short_rows(x, filters):
        u = UNIFORM.apply(key, 0, 1, Output(x.shape, _NOISE, None), whole=False)
        values, positions = xla_form.draw(x, _gumbel(u), filters)
        return [values, primitives.handed_over(positions, "sample", _SHORT_ROWS)]
    keys.mark_used(key)
    # A row with a key of its own draws as if it were alone.
    counted = (fields.words(0) if key.shape else fields.row_starts(x.shape)), keys.words(key)
    settings: list[fields.Field] = [
        (jnp.asarray(low)[..., None], jnp.asarray(high)[..., None]) for low, high in counted
    ]
    temperature, top_k, top_p, min_p = filters
    settings += [temperature, 0 if top_k is None else top_k]
    settings += [jnp.ones((), wide) if top_p is None else top_p] + [min_p] * (min_p is not None)
    params = SampleParams(
        implementation=implementation,
        axes=(x.ndim - 1,),
        given=tuple(value is not None for value in filters),
        searches=(top_k is not None) + (top_p is not None),
    )
    op = SAMPLE if min_p is None else SAMPLE_WITH_MIN_P
    return bind(op, Operands(x, fields.pack(settings, x.ndim)), params)
