"""Sampling's tests in suite.py. Each row is checked against a sort in float64."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from jax_metal_ops._src.cases import oracles
from tests.cpu import cases, settings
from tests.cpu.driver import Call, Reply
from tests.cpu.fill_cases import FIRSTS

F32 = np.dtype(np.float32)
DTYPES = cases.FLOATS[:3]


def make(rng, x, temperature, top_k, top_p) -> Call:
    """Returns a call with random keys. The last three arguments have a value for each row."""
    first = rng.choice(np.array(FIRSTS, np.uint64), len(x))
    key = rng.integers(2**64, size=len(x), dtype=np.uint64)
    fields = first, key, np.float32(temperature), np.uint64(top_k), np.float32(top_p)
    packed = settings.pack((len(x), 1), *(field.reshape(-1, 1) for field in fields))
    return Call("sample", x, (1,), F32, settings=packed)


def random_call(rng, dtype, rows: int, length: int) -> Call:
    def pick(*choices):
        return rng.choice(choices, rows)

    x = rng.normal(size=(rows, length)) * pick(1, 4, 1e-3)[:, None] + pick(0, 0, -30, 100)[:, None]
    # Rounding creates ties, and zeros of both signs.
    x = np.where(pick(0, 0, 1)[:, None], np.round(x), x)
    x[rng.random(x.shape) < pick(0, 0, 0.5, 0.99)[:, None]] = -np.inf
    top_k = pick(0, 0, 0, 1, 5, 50, length // 2, length - 1, length, 2**32 + 1)
    top_p = pick(1, 1, 0.01, 0.5, 0.9, 0.999)
    return make(rng, x.astype(dtype), pick(1, 1, 1, 0.7, 0.02, 30, 0), top_k, top_p)


@np.errstate(all="ignore")
def check(call: Call, reply: Reply) -> None:
    assert reply.strategy == "sample"
    x, (maxes, cutoffs) = call.x.astype(np.float64), reply.values.reshape(-1, 2).T
    np.testing.assert_array_equal(maxes, x.max(1), str(call))
    index, key, temperature, top_k, top_p = settings.unpack(call)
    u = oracles.unit(settings.words(key), index, F32)
    noise = -np.log(-np.log(np.maximum(u, np.finfo(F32).tiny)))
    temperature, top_p = (settings.number(field, F32) for field in (temperature, top_p))
    rows = zip(x, noise, cutoffs, reply.positions, temperature, top_k, top_p, strict=True)
    for row, arguments in enumerate(rows):
        assert _is_right(*arguments[:4], *(v.item() for v in arguments[4:])), (
            f"{call}, row {row}: {arguments[2:]}"
        )


def _is_right(x, noise, cutoff, position, temperature: float, top_k: int, top_p: float) -> bool:
    if not (x.max() > -np.inf and 0 <= temperature < np.inf) or np.isnan(top_p):
        return np.isnan(cutoff) and position == -1
    if temperature == 0:
        return cutoff == x.max() and position == x.argmax()

    top_k = top_k if 0 < top_k < np.sum(x > -np.inf) else None
    if top_k is None and top_p >= 1:
        allowed = cutoff == np.finfo(F32).min
    else:
        lowest, highest = (
            x[oracles.support(x, temperature, top_k, top_p + slack * (top_p < 1))].min()
            for slack in (1e-6, -1e-6)
        )
        allowed = lowest <= cutoff <= highest and cutoff in x
    totals = np.where(x >= cutoff, oracles.scores(x, temperature) + noise, -np.inf)
    return allowed and position >= 0 and totals[position] > totals.max() - 1e-5


class SampleSuite:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_sample(self, driver, dtype):
        rng = cases.generator("sample", dtype.name)
        for length in (1, 2, 7, 31, 32, 33, 300, 2047, 2049, 9001):
            call = random_call(rng, dtype, 40, length)
            check(call, driver.run(call))

    def test_sample_with_any_pool(self, driver):
        rng = cases.generator("sample")
        for shape in ((5, 50257), (700, 5)):
            call = random_call(rng, F32, *shape)
            check(call, driver.run_with_any_pool(call))

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_sample_of_special_values(self, driver, dtype):
        rng = cases.generator("sample", "special")
        largest = ml_dtypes.finfo(dtype).max
        values = [-0.0, 0.0, 1, -np.inf, np.inf, np.nan, largest, -largest]
        x = np.array(list(itertools.product(values, repeat=3)), dtype).repeat([1, 35, 1], 1)
        for top_k, top_p in itertools.product([0, 2, 36], [1, 0.6]):
            call = make(rng, x, 1, top_k, top_p)
            check(call, driver.run(call))

    def test_sample_with_garbage_settings(self, driver):
        rng = cases.generator("sample", "garbage")
        call = random_call(rng, F32, 600, 45)
        call.settings = cases.garbage(rng, call.settings.shape)
        check(call, driver.run(call))

    def test_sample_gives_a_tie_to_the_first(self, driver):
        """A draw has only 23 bits, so a long row has two positions with the same noise."""
        rng = cases.generator("sample", "tie")
        call = make(rng, np.full((1, 20000), -np.inf, F32), 1, 0, 1)
        index, key, *_ = settings.unpack(call)
        u = oracles.unit(settings.words(key), index, F32)[0]
        draws, counts = np.unique(u, return_counts=True)
        tied = np.flatnonzero(u == draws[counts > 1][0])
        call.x[0, tied] = 3
        assert driver.run(call).positions == tied[0]
