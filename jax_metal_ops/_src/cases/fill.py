"""The cases of the fills, including the random ones."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_metal_ops._src.cases import inputs, oracles
from jax_metal_ops._src.cases.builders import check_call, jitted
from jax_metal_ops._src.cases.entry import (
    Benchmark,
    Calls,
    Check,
    Comparison,
    Entry,
    Function,
    Workload,
)
from jax_metal_ops._src.cases.inputs import Case, Shape, short_and_long_rows, timed

_TIMED_VALUE = 3

_workload = partial(Workload, has_gradient=False, is_fill=True, layout=inputs.draw_rows)


def _in_torch(name: str, torch: ModuleType, case: Case, x: Array, **options: int) -> Calls:
    device = "cpu" if x.devices().pop().platform == "cpu" else "cuda"
    dtype = getattr(torch, case.dtype)
    return [partial(getattr(torch, name), case.shape, dtype=dtype, device=device, **options)]


def _in_mlx(fill: Function, mx: ModuleType, case: Case) -> Calls:
    make = partial(fill, shape=case.shape, dtype=getattr(mx, case.dtype))
    return [partial(lambda: mx.eval(make()))]


def _timed_constants(*shapes: Shape) -> list[Case]:
    small = [Case(dtype, (1024, 1024), None) for dtype in ("uint8", "float32")]
    dtypes = "uint8", "float32", "bfloat16"
    return small + [Case(dtype, shape, None) for shape in shapes for dtype in dtypes]


# The value is an argument of the program, so that XLA cannot fold the fill into a constant.
_FULL_BENCHMARK = Benchmark(
    "full",
    cpu={30: _timed_constants((4096, 1024))},
    gpu={30: _timed_constants((2**27,), (33000, 4099))},
    call=lambda f, case, value: jitted(lambda value: f(case.shape, value), value),
    torch=partial(_in_torch, "full", fill_value=_TIMED_VALUE),
    mlx=lambda mx, case, _: _in_mlx(partial(mx.full, vals=_TIMED_VALUE), mx, case),
    operands=lambda case: jnp.asarray(_TIMED_VALUE, case.dtype),
    passes=1,
)


def _constant(name: str, turn: int) -> Entry:
    check = check_call(name, short_and_long_rows(turn), lambda f, x: f(x.shape, x.dtype))
    return Entry(name, getattr(jnp, name), getattr(np, name), checks=[check])


def _sequence_oracle(
    shape: Shape, start: float, step: float, stop: float, dtype: DTypeLike
) -> np.ndarray:
    """It requires `stop` to be a whole number of steps from `start`."""
    return oracles.sequence(oracles.indices(shape), start, step, round((stop - start) / step) + 1)


def _cosines(shape: Shape, dtype: DTypeLike) -> Array:
    return jnp.cos(jnp.arange(math.prod(shape), dtype=np.float32)).astype(dtype).reshape(shape)


def _sparsify_in_jax(x: Array, start: int = 0) -> Array:
    pattern = jnp.asarray(oracles.SPARSITY_PATTERN)
    return jnp.where(pattern[(jnp.arange(x.size) + start) % pattern.size].reshape(x.shape), x, 0)


def _float_draw(name: str, torch_name: str, place: int, turn: int, *bounds: float) -> Entry:
    """PyTorch and MLX are timed with their own generators, whose bits differ from JAX's."""
    of_jax = getattr(jax.random, name)
    check = check_call(
        name,
        short_and_long_rows(turn),
        lambda f, x: f(jax.random.key(0), x.shape, x.dtype, *bounds),
    )
    benchmark = Benchmark(
        name,
        cpu={place: timed((4096, 1024), (4099, 1001), axis=None)},
        gpu={place: timed((2**27,), axis=None)},
        call=lambda f, case, key: jitted(f, key, shape=case.shape, dtype=case.dtype),
        torch=partial(_in_torch, torch_name),
        mlx=lambda mx, case, _: _in_mlx(getattr(mx.random, name), mx, case),
        operands=lambda _: jax.random.key(0),
        passes=1,
    )
    workload = _workload(name, lambda f, x, _, key: f(key, x.shape, x.dtype), kind=name)
    return Entry(f"random.{name}", of_jax, of_jax, [check], [benchmark], [workload])


def _compare_4_bit_draws(ours: Function, oracle: Function, case: Case) -> list[Comparison]:
    given = jax.random.key(0), case.shape, -7, 8
    return [Comparison(np.asarray(ours(*given, jnp.int4)).astype(np.int8), oracle(*given))]


def _checks(name: str, turn: int, call: Callable[[Function, np.ndarray], Array]) -> list[Check]:
    return [check_call(name, short_and_long_rows(turn), call)]


ENTRIES = [
    Entry(
        "full",
        jnp.full,
        np.full,
        benchmarks=[_FULL_BENCHMARK],
        workloads=[
            _workload("full", lambda f, x, _, key: f(x.shape, key[1].astype(x.dtype)), kind="full")
        ],
    ),
    _constant("zeros", turn=0),
    _constant("ones", turn=1),
    Entry(
        "sequence",
        None,
        _sequence_oracle,
        _checks("sequence", 2, lambda f, x: f(x.shape, 1, 0.1, stop=99, dtype=x.dtype)),
    ),
    Entry(
        "trig",
        _cosines,
        lambda shape, dtype: oracles.trig(oracles.indices(shape), "cos"),
        _checks("trig", 0, lambda f, x: f(x.shape, dtype=x.dtype)),
        workloads=[
            _workload(
                "trig", lambda f, x, *_: f(x.shape, dtype=x.dtype), kind="trig", is_drop_in=False
            )
        ],
    ),
    Entry(
        "sparsify",
        _sparsify_in_jax,
        lambda x: oracles.sparsify(oracles.indices(x.shape), x),
        _checks("sparsify", 1, lambda f, x: f(x)),
    ),
    _float_draw("uniform", "rand", 40, 2, -1.3, 2.9),
    _float_draw("normal", "randn", 41, 0),
    Entry(
        "random.randint",
        jax.random.randint,
        jax.random.randint,
        checks=[
            *_checks("randint", 1, lambda f, x: f(jax.random.key(0), x.shape, -7, 1000)),
            Check("randint4", short_and_long_rows(turn=1), _compare_4_bit_draws),
        ],
        workloads=[_workload("randint", lambda f, x, _, key: f(key, x.shape, 0, 100))],
    ),
    # It has no kernel of its own, and any set of distinct values is a right answer.
    Entry("random.unique", None, None),
]
