"""The fills' tests in suite.py."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from tests.cpu import cases, fill_cases, fill_oracle, settings
from tests.cpu.driver import FILLS


class FillSuite:
    @pytest.mark.parametrize("op", FILLS)
    def test_fill_of_every_dtype(self, driver, op):
        for call in fill_cases.every_dtype(op):
            fill_oracle.check(call, driver.run(call))

    @pytest.mark.parametrize("op", FILLS)
    def test_fill_with_any_pool(self, driver, op):
        for call in fill_cases.large(op):
            fill_oracle.check(call, driver.run_with_any_pool(call))

    @pytest.mark.parametrize("op", FILLS)
    def test_fill_in_pieces_equals_the_whole(self, driver, op):
        """Shards fill an array in pieces. These are so short that most vectors are partial."""
        rng = cases.generator(op, "pieces")
        for dtype in fill_cases.dtypes(op):
            whole = fill_cases.random_call(rng, op, dtype, (6, 200, 3), 1, (6, 1, 1))
            index, *fields = settings.unpack(whole)
            packed = settings.pack((6, 200, 1), index[..., :1], *fields)
            pieces = dataclasses.replace(whole, axes=(2,), settings=packed)
            with np.errstate(invalid="ignore"):
                actual, expected = (driver.run(c).values.astype("f8") for c in (pieces, whole))
            np.testing.assert_array_equal(actual, expected, str(whole))

    @pytest.mark.parametrize("op", FILLS)
    def test_fill_with_garbage_settings_writes_every_element(self, driver, op):
        rng = cases.generator(op, "garbage")
        for dtype in fill_cases.dtypes(op):
            call = fill_cases.random_call(rng, op, dtype, (100, 37), 1, (100, 1))
            call.settings = cases.garbage(rng, call.settings.shape)
            first, second = (driver.run(call, poison=byte).values for byte in (0x5A, 0xA5))
            assert first.tobytes() == second.tobytes(), str(call)

    @pytest.mark.parametrize(
        "geometry",
        [((12, 518), 1, (12, 1)), ((3, 4, 6), 1, (3, 4, 1)), ((7, 30011), 0, (1, 1))],
        ids=str,
    )
    def test_nibbles_are_the_low_halves_of_byte_draws(self, driver, geometry):
        draws = fill_cases.random_call(
            cases.generator("nibbles"), "randint", np.dtype("u1"), *geometry
        )
        dtype = np.dtype(ml_dtypes.uint4)
        call = dataclasses.replace(draws, op="randint4", x=draws.x.astype(dtype), output=dtype)
        packed = driver.run(call).values.view("u1")
        actual = np.stack([packed & 15, packed >> 4], 1).ravel()[: call.x.size]
        np.testing.assert_array_equal(actual, driver.run(draws).values & 15)

    def test_full_of_a_known_byte(self, driver):
        call = fill_cases.make("full", np.int16, (300001,), 0, 0x8181)
        fill_oracle.check(call, driver.run_with_any_pool(dataclasses.replace(call, byte=0x81)))

    @pytest.mark.parametrize("dtype", cases.FLOATS[1:3], ids=str)
    def test_sequence_rounds_half_precision_once(self, driver, dtype):
        """If these terms were rounded to float32 first, all would be halfway from 1 to `after`."""
        after = float(np.nextafter(*np.array([1, 2], dtype)))
        start, step = map(fill_cases.two_floats, [(1 + after) / 2 - 2.0**-40, 2.0**-40])
        reply = driver.run(fill_cases.make("sequence", dtype, (3,), 0, start, step, -1))
        assert reply.values.tolist() == [1, 1, after]

    def test_sequence_passes_through_zero(self, driver):
        start, step = map(fill_cases.two_floats, [0.7, -0.1])
        reply = driver.run(fill_cases.make("sequence", "f4", (8,), 0, start, step, -1))
        assert reply.values[7] == 0

    @pytest.mark.parametrize("sine", [0, 1])
    def test_trig_beside_its_zeros(self, driver, sine):
        """The indices are numerators of the closest fractions to multiples of pi / 2."""
        near = np.array([355, 573204, 122925461, 21053343141, 881156436695, 902209779836])[:, None]
        call = fill_cases.make("trig", "f4", (len(near), 5), near - 2, sine, 0)
        reply = driver.run(call)
        assert abs(reply.values).min() < 1e-10
        fill_oracle.check(call, reply)

    @pytest.mark.parametrize("dtype", cases.FLOATS, ids=str)
    @pytest.mark.parametrize("accurate", [0, 1])
    def test_normal_tails(self, driver, dtype, accurate):
        """With key 0, the two ranges hold the lowest float32 draw and an even rarer float64
        draw."""
        first = np.array([[4276093], [24820701]])
        zero, one = np.array([0, 1], settings.arithmetic(dtype))
        call = fill_cases.make("normal", dtype, (2, 2000), first, 0, zero, one, 0, accurate)
        reply = driver.run(call)
        assert abs(reply.values).max() > (5.4 if dtype.itemsize > 2 else 2.8)
        fill_oracle.check(call, reply)
