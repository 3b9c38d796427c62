"""The tests of top_k in suite.py."""

import numpy as np
import pytest

from jax_metal_ops._src.cases.oracles import top_k as oracle
from tests.cpu.driver import Request
from tests.data import rows_to_rank

# Threads share the first of these shapes by rows, and the second by parts of each row.
SHARED = [(12, 20_001), (3, 530_003)]


def run(driver, x, k, **pool):
    """Checks the results, and returns the strategy and the number of tasks given to the pool."""
    results = dict(values=(x.dtype, (len(x), k)), positions=("int32", (len(x), k)))
    request = Request("jax_metal_ops_top_k", "top_k", dict(axes=(1,)), [x], results)
    label = f"top {k} of {x.dtype}{x.shape}"
    strategy, written, scheduled = driver.send(request, label, **pool)
    values, positions = oracle(x, k)
    assert written["values"].tobytes() == values.tobytes(), label
    assert written["positions"].tobytes() == np.int32(positions).tobytes(), label
    return strategy, scheduled


class TopKSuite:
    @pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "int64"])
    def test_top_k(self, driver, dtype):
        for length in (1, 7, 63, 64, 65, 130, 1000, 9001):
            x = rows_to_rank(length, dtype)
            for k in {min(k, length) for k in (1, 8, 31, 32, 33, 64, 65, 499, length)}:
                assert run(driver, x, k)[0] == "top_k"

    def test_top_k_with_any_pool(self, driver):
        for (rows, length), strategy in zip(SHARED, ("top_k", "split_top_k"), strict=True):
            x = rows_to_rank(length, "float32")[:rows]
            assert run(driver, x, 70, threads=0) == (strategy, 0)
            assert run(driver, x, 70, threads=7, delayed=True)[1] > 0
