"""The tests that every build of the driver must pass. Each build supplies a `driver` fixture."""

import numpy as np
import pytest

from tests.cpu import cases, oracle
from tests.cpu.attention_suite import AttentionSuite
from tests.cpu.driver import REDUCTIONS, SOFTMAXES, STATISTICS, Call
from tests.cpu.fill_suite import FillSuite
from tests.cpu.pairwise_suite import PairwiseSuite
from tests.cpu.sample_suite import SampleSuite
from tests.cpu.top_k_suite import TopKSuite

F32 = np.dtype(np.float32)


class KernelSuite(AttentionSuite, FillSuite, PairwiseSuite, SampleSuite, TopKSuite):
    @pytest.mark.parametrize("tiles", cases.GEOMETRIES)
    @pytest.mark.parametrize("op", cases.OPS)
    def test_every_dtype(self, driver, op, tiles):
        for call in cases.every_dtype(op, tiles):
            oracle.check(call, driver.run(call))

    @pytest.mark.parametrize("op", [*SOFTMAXES, *REDUCTIONS])
    def test_special_values(self, driver, op):
        for call in cases.special_values(op):
            oracle.check(call, driver.run(call))

    @pytest.mark.parametrize("op", cases.OPS)
    def test_work_is_shared_between_threads(self, driver, op):
        for call, strategy in cases.split(op):
            reply = driver.run(call)
            oracle.check(call, reply)
            assert (reply.strategy, reply.scheduled > 0) == (strategy, True), str(call)

    @pytest.mark.parametrize("op", ["softmax", "softmax_tangent", "sum", "var", "max_with_index"])
    def test_same_bits_with_any_pool(self, driver, op):
        for call, _ in cases.split(op):
            driver.run_with_any_pool(call)

    @pytest.mark.parametrize(
        "op", [*SOFTMAXES, "logsumexp", "max", "argmax", "argmin", STATISTICS[0]]
    )
    @pytest.mark.parametrize("last", [0, -np.inf, np.inf, np.nan])
    def test_parts_with_nothing_but_minus_infinity(self, driver, op, last):
        x = np.full((270000, 2), -np.inf, F32)
        x[-2:] = last
        for call in (Call(op, x, (0,), F32), Call(op, x[:, 0], (0,), F32)):
            oracle.check(call, driver.run(call))

    @pytest.mark.parametrize("shape", [(10**7,), (10**7, 2), (2 * 10**6, 2, 5)])
    def test_long_sum_is_within_one_ulp(self, driver, shape):
        axes = tuple(range(0, len(shape), 2))
        reply = driver.run(Call("sum", np.full(shape, 0.1, F32), axes, F32))
        np.testing.assert_allclose(reply.values, float(F32.type(0.1)) * 10**7, rtol=0, atol=2**-4)

    @pytest.mark.parametrize(
        ("shape", "axis"), [((50, 9), 1), ((50, 99), 1), ((2, 200000), 1), ((200000, 2), 0)]
    )
    def test_variance_far_from_zero(self, driver, shape, axis):
        x = (1e6 + cases.generator("variance").normal(size=shape)).astype(F32)
        call = Call("var", x, (axis,), F32)
        oracle.check(call, driver.run(call))

    @pytest.mark.parametrize("op", SOFTMAXES)
    @pytest.mark.parametrize("length", [5, 100])
    def test_huge_scaled_logits(self, driver, op, length):
        x = np.full((3, length), 1.2345678e30, F32)
        x[:, 1] *= -1
        call = Call(op, x, (1,), F32, scale=np.array([[0.3], [-1.7], [1e-31]], F32))
        oracle.check(call, driver.run(call))

    @pytest.mark.parametrize("dtype", cases.FLOATS[1:3], ids=str)
    def test_half_precision_converts_exactly(self, driver, dtype):
        """Each value is added to zero, and to its successor, which gives a tie to round."""
        bits = np.arange(2**16, dtype=np.uint16)
        for other in (bits + 1, 0 * bits):
            x = np.stack([bits, other]).view(dtype)
            with np.errstate(all="ignore"):
                expected = x.astype(F32).sum(0).astype(dtype).astype(F32)
            reply = driver.run(Call("sum", x, (0,), dtype))
            np.testing.assert_array_equal(reply.values.astype(F32), expected)
