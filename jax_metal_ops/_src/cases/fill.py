"""The cases of the fills, including the random ones."""

import math
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import inputs, oracles
from .calls import Calls, Function, jitted
from .entry import Benchmark, Check, Comparison, Entry, Workload
from .inputs import Case, Shape, timed

_TIMED_VALUE = 3

_workload = partial(Workload, has_gradient=False, is_fill=True, layout=inputs.draw_rows)


def _in_torch(name: str, torch: ModuleType, case: Case, x: Array, **options: int) -> Calls:
    device = "cpu" if x.devices().pop().platform == "cpu" else "cuda"
    fill = partial(getattr(torch, name), device=device, **options)
    return [partial(fill, case.shape, dtype=getattr(torch, case.dtype))]


def _in_mlx(fill: Function, mx: ModuleType, case: Case) -> Calls:
    make = partial(fill, shape=case.shape, dtype=getattr(mx, case.dtype))
    return [partial(lambda: mx.eval(make()))]


def _timed_constants(*shapes: Shape) -> list[Case]:
    small = [Case(dtype, (1024, 1024), None) for dtype in ("uint8", "float32")]
    dtypes = "uint8", "float32", "bfloat16"
    return small + [Case(dtype, shape, None) for shape in shapes for dtype in dtypes]


def _full() -> Entry:
    # The value is an argument of the program, so that XLA cannot fold the fill into a constant.
    benchmark = Benchmark(
        "full",
        cpu=_timed_constants((4096, 1024)),
        gpu=_timed_constants((2**27,), (33000, 4099)),
        call=lambda f, case, value: jitted(lambda value: f(case.shape, value), value),
        torch=partial(_in_torch, "full", fill_value=_TIMED_VALUE),
        mlx=lambda mx, case, _: _in_mlx(partial(mx.full, vals=_TIMED_VALUE), mx, case),
        operands=lambda case: jnp.asarray(_TIMED_VALUE, case.dtype),
        passes=1,
    )
    swept = _workload("full", lambda f, x, _, key: f(x.shape, key[1].astype(x.dtype)), kind="full")
    return Entry("full", jnp.full, np.full, benchmarks=[benchmark], workloads=[swept])


def _like(fill: Function, x: Array | np.ndarray, *_: object) -> Array:
    return fill(x.shape, dtype=x.dtype)


def _cosines(shape: Shape, dtype: np.dtype) -> Array:
    return jnp.cos(jnp.arange(math.prod(shape), dtype=np.float32)).astype(dtype).reshape(shape)


def _sequence(shape: Shape, start: float, step: float, stop: float, dtype: np.dtype) -> np.ndarray:
    """This oracle requires `stop` to be a whole number of steps from `start`."""
    return oracles.sequence(oracles.indices(shape), start, step, round((stop - start) / step) + 1)


def _sparsify(x: np.ndarray) -> np.ndarray:
    return oracles.sparsify(oracles.indices(x.shape), x)


def _float_draw(name: str, *bounds: float, torch_name: str, turn: int) -> Entry:
    """PyTorch and MLX are timed with their own generators, whose bits differ from JAX's."""
    of_jax = getattr(jax.random, name)
    check = Check.on_rows(name, turn, lambda f, x: f(jax.random.key(0), x.shape, x.dtype, *bounds))
    benchmark = Benchmark(
        name,
        cpu=timed((4096, 1024), (4099, 1001), axis=None),
        gpu=timed((2**27,), axis=None),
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


_SEQUENCE = Check.on_rows("sequence", 2, lambda f, x: f(x.shape, 1, 0.1, stop=99, dtype=x.dtype))

ENTRIES = [
    _full(),
    Entry("zeros", jnp.zeros, np.zeros, [Check.on_rows("zeros", 0, _like)]),
    Entry("ones", jnp.ones, np.ones, [Check.on_rows("ones", 1, _like)]),
    Entry("sequence", oracle=_sequence, checks=[_SEQUENCE]),
    Entry(
        "trig",
        _cosines,
        lambda shape, dtype: oracles.trig(oracles.indices(shape), "cos"),
        checks=[Check.on_rows("trig", 0, _like)],
        workloads=[_workload("trig", _like, kind="trig", is_drop_in=False)],
    ),
    Entry("sparsify", oracle=_sparsify, checks=[Check.on_rows("sparsify", 1, lambda f, x: f(x))]),
    _float_draw("uniform", -1.3, 2.9, torch_name="rand", turn=2),
    _float_draw("normal", torch_name="randn", turn=0),
    Entry(
        "random.randint",
        jax.random.randint,
        jax.random.randint,
        checks=[
            Check.on_rows("randint", 1, lambda f, x: f(jax.random.key(0), x.shape, -7, 1000)),
            Check("randint4", inputs.short_and_long_rows(turn=1), _compare_4_bit_draws),
        ],
        workloads=[_workload("randint", lambda f, x, _, key: f(key, x.shape, 0, 100))],
    ),
    # This function has no kernel of its own, and any set of distinct values is a right answer.
    Entry("random.unique"),
]
