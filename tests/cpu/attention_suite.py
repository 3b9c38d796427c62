"""Attention's tests in suite.py. Each case checks both the forward and the backward pass."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest

from jax_metal_ops._src.cases.attention import oracle
from tests.cpu import cases
from tests.cpu.driver import Request
from tests.ffi import attention as by_hand

F32 = np.dtype(np.float32)
DTYPES = cases.FLOATS[:3]
OPEN = 2**40
INT32 = np.iinfo(np.int32)
FLAGGED = ("bias", "mask", "query_lengths", "key_lengths", "offsets")


@dataclass
class Outcome:
    strategy: str  # This is the strategy of the forward pass.
    arrays: dict[str, np.ndarray]
    scheduled: int  # This counts the tasks of whichever pass gave the pool fewer.


@dataclass
class Case:
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    cotangent: np.ndarray
    scale: float
    window: tuple[int, int] = (OPEN, OPEN)
    flagged: dict[str, np.ndarray] = field(default_factory=dict)
    extras: by_hand.Extras = field(default_factory=by_hand.Extras)

    def __str__(self) -> str:
        sides = {k: a.shape if k in FLAGGED[:2] else a.ravel() for k, a in self.flagged.items()}
        return f"{self.query.dtype}{self.query.shape} on {self.key.shape}, {self.window}, {sides}"

    @property
    def scores(self) -> tuple[int, ...]:
        batch, queries, heads, _ = self.query.shape
        return batch, heads, queries, self.key.shape[1]

    def give(self, **per_entry) -> "Case":
        for name, values in per_entry.items():
            self.flagged[name] = np.array(values, np.int32).reshape(-1, 1, 1, 1)
        return self

    def options(self) -> dict:
        """Returns the options that hide keys, under the names that the oracle uses."""
        names = "mask", "query_seq_lengths", "key_value_seq_lengths", "query_offset"
        given = dict(zip(names, map(self.flagged.get, FLAGGED[1:]), strict=True))
        return given | dict(local_window_size=self.window)

    def spoil_what_is_hidden(self) -> "Case":
        live = oracle.live_pairs(self.scores, **self.options() | dict(mask=None))[:, 0]
        self.query[~live.any(2)] = self.cotangent[~live.any(2)] = np.nan
        self.key[~live.any(1)], self.value[~live.any(1)] = np.inf, np.nan
        return self

    def run(self, driver, **pool) -> Outcome:
        attributes = {f"has_{name}": name in self.flagged for name in FLAGGED}
        attributes |= dict(left=self.window[0], right=self.window[1], exact=False)
        attributes["has_bias_gradient"] = attributes["has_bias"]
        operands = [self.query, self.key, self.value, np.full((1, 1, 1, 1), self.scale, F32)]
        operands += [self.flagged[name] for name in FLAGGED if name in self.flagged]
        operands += self.extras.operands.values()

        def send(op, more, results):
            request = Request(
                f"jax_metal_ops_{op}",
                op,
                attributes | self.extras.attributes(op),
                operands + more,
                results,
            )
            return driver.send(request, str(self), **pool)

        like = {name: (x.dtype, x.shape) for name, x in vars(self).items() if type(x) is np.ndarray}
        results = dict(output=like.pop("cotangent"), statistics=(F32, (*self.scores[:3], 2)))
        strategy, saved, forward = send("attention", [], results)
        results = like | dict(sums=(F32, (*self.scores[:3], self.extras.query_sums)))
        if (bias := self.flagged.get("bias")) is not None:
            results["bias"] = bias.dtype, (*bias.shape[:3], self.scores[3])
        _, found, backward = send("attention_gradient", [*saved.values(), self.cotangent], results)
        return Outcome(strategy, saved | found, min(forward, backward))

    @np.errstate(all="ignore")
    def check(self, outcome: Outcome) -> None:
        found = {name: array.astype(np.float64) for name, array in outcome.arrays.items()}
        bias = self.flagged.get("bias")
        bias = None if bias is None else np.broadcast_to(bias, found["bias"].shape)
        arrays = self.query, self.key, self.value, bias
        options = self.options() | dict(scale=self.scale) | self.extras.options
        output = oracle.attention(*arrays, **options)
        residual = oracle.terms(*arrays, **options).logsumexp.swapaxes(1, 2)
        expected = oracle.gradients(self.cotangent, *arrays, **options)._asdict()
        expected |= dict(output=output, residual=residual, sinks=None)
        if self.extras.query_sums > 2:
            t = oracle.terms(*arrays, **options)
            terms = oracle.pulled_back(t, self.cotangent, None)[0] * np.tanh(t.scores)
            expected["floats"], found["floats"] = (
                np.where(t.live, terms, 0).sum(-1),
                found["sums"][..., 2],
            )

        row_max, total = np.moveaxis(found["statistics"], -1, 0)
        found["residual"] = (row_max + np.log(total)).swapaxes(1, 2)
        found["scale"] = found["sums"][..., 1].sum()
        # The tolerance is wide because the gradients are computed from the rounded output, and some
        # of them are long sums whose terms cancel.
        unit = max(4 * float(ml_dtypes.finfo(self.query.dtype).eps), 2e-5)
        for name, wanted in expected.items():
            if wanted is None:
                continue
            size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            size += np.linalg.norm(found["sums"]) if name == "scale" else 0
            error = {"residual": 2e-5, "scale": 2 * unit}.get(name, unit)
            if name == "bias":
                error = max(error, float(ml_dtypes.finfo(bias.dtype).eps))
            np.testing.assert_allclose(
                found[name], wanted, 0, error * np.nan_to_num(size), err_msg=f"{name} of {self}"
            )


def make(rng, shape: tuple[int, ...], dtype=F32, value_size=None, **options) -> Case:
    batch, queries, keys, heads, key_heads, size = shape
    q, g = (
        rng.normal(size=(batch, queries, heads, n)).astype(dtype)
        for n in (size, value_size or size)
    )
    k, v = (
        rng.normal(size=(batch, keys, key_heads, n)).astype(dtype)
        for n in (size, value_size or size)
    )
    return Case(q, k, v, g, float(F32.type(size**-0.5)), **options)


def with_random_options(rng, case: Case) -> Case:
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def broadcast():
        return tuple(pick(1, size, size) for size in case.scores)

    batch, _, queries, keys = case.scores
    case.scale *= pick(1, 1, 1, -1, 0)
    case.window = pick(OPEN, OPEN, 0, 5, 40, 140), pick(OPEN, OPEN, 0, 0, 9, -3)
    if pick(True, False):
        case.flagged["bias"] = rng.normal(size=broadcast()).astype(pick(*DTYPES))
    if pick(True, False):
        shape = broadcast()
        holes = rng.random(shape) < pick(0, 0.3, 0.97)
        ends = rng.integers(shape[3] + 1, size=(2, *shape[:3], 1))
        position = np.arange(shape[3])
        case.flagged["mask"] = ~holes & (position >= ends[0] // 2) & (position <= ends[1])
    for name, most in dict(query_lengths=queries, key_lengths=keys, offsets=keys).items():
        if pick(True, False, False):
            case.give(**{name: rng.integers(-2, most + 3, pick(1, batch))})
    return case.spoil_what_is_hidden()


# Each shape is (batch, queries, keys, heads, key heads, head size). The sizes lie around those of a
# band, a block of rows, a tile of keys and one part of a split.
SHAPES = {
    "attention": [
        (2, 17, 1, 1, 1, 1),
        (3, 9, 7, 4, 2, 5),
        (2, 33, 31, 2, 2, 72),
        (1, 16, 17, 2, 1, 256),
        (1, 43, 129, 3, 1, 20),
        (1, 131, 260, 1, 1, 8),
    ],
    "decoding": [(2, 1, 3, 2, 2, 3), (11, 1, 70, 9, 3, 72), (2, 4, 600, 4, 1, 13)],
    "split_attention": [(1, 18, 530, 2, 2, 7)],
}


def shared_cases():
    """Yields cases that are large enough for several threads in both passes."""
    rng = cases.generator("attention", "shared")
    yield make(rng, (1, 140, 300, 2, 1, 8), window=(OPEN, 0)).give(offsets=100), "attention"
    yield make(rng, (1, 350, 400, 3, 1, 4), window=(200, 0)), "attention"
    yield (
        make(rng, (3, 260, 130, 3, 3, 2), window=(OPEN, 0)).give(key_lengths=[130, 0, 77]),
        "attention",
    )
    yield make(rng, (1, 130, 600, 1, 1, 4)), "split_attention"
    yield make(rng, (3, 1700, 3, 3, 3, 2)).give(query_lengths=[1700, 0, 900]), "attention"
    case = make(rng, (1, 270, 300, 2, 1, 8))
    case.extras = by_hand.everything(rng, case.scores)
    yield case, "attention"
    for shape, bias, strategy in [
        ((4, 70, 140, 2, 2, 4), (1, 2, 1, 140), "attention"),
        ((1, 1300, 19, 2, 1, 4), (1, 2, 1, 19), "attention"),
        ((1, 40, 1100, 1, 1, 8), (1, 1, 40, 1100), "split_attention"),
        ((1, 1, 1700, 8, 2, 16), (1, 1, 1, 1), "decoding"),
    ]:
        yield make(rng, shape, flagged=dict(bias=rng.normal(size=bias).astype(F32))), strategy


class AttentionSuite:
    @pytest.mark.parametrize("strategy", SHAPES)
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_attention(self, driver, dtype, strategy):
        rng = cases.generator("attention", dtype.name, strategy)
        for shape in SHAPES[strategy]:
            varied = [with_random_options(rng, make(rng, shape, dtype)) for _ in range(5)]
            for case in (make(rng, shape, dtype), *varied):
                outcome = case.run(driver)
                case.check(outcome)
                assert outcome.strategy == strategy, str(case)

    @pytest.mark.parametrize("strategy", SHAPES)
    def test_attention_with_functions_sinks_and_dropout(self, driver, strategy):
        rng = cases.generator("attention", "functions", strategy)
        for shape in SHAPES[strategy]:
            plain, varied = (make(rng, shape, F32, rng.integers(1, 40)) for _ in range(2))
            for case in (plain, with_random_options(rng, varied)):
                case.extras = by_hand.everything(rng, case.scores)
                case.check(case.run(driver))

    def test_attention_has_the_same_bits_with_any_pool(self, driver):
        for case, strategy in shared_cases():
            pools = [(1, False), (2, False), (16, False), (7, True)]
            outcomes = [
                case.run(driver, threads=threads, delayed=delayed) for threads, delayed in pools
            ]
            case.check(outcomes[0])
            bits = {b"".join(a.tobytes() for a in outcome.arrays.values()) for outcome in outcomes}
            last = outcomes[-1]
            assert (len(bits), last.strategy, last.scheduled > 0) == (1, strategy, True), str(case)

    @pytest.mark.parametrize("queries", [2, 20])
    @pytest.mark.parametrize("window", [(OPEN, 0), (3, 2), (2**31, 2**31), (-(2**31) + 3, OPEN)])
    def test_attention_with_extreme_lengths_and_offsets(self, driver, queries, window):
        low, high = INT32.min, INT32.max
        case = make(cases.generator("attention"), (5, queries, 19, 1, 1, 3), window=window)
        case.give(query_lengths=[high, high, high, low, 1], key_lengths=[high, high, low, high, 9])
        case.give(offsets=[low, high, 0, 0, -1]).spoil_what_is_hidden()
        case.check(case.run(driver))

    @pytest.mark.parametrize("shape", [(1, 3, 600, 1, 1, 4), (1, 17, 600, 1, 1, 4)])
    @pytest.mark.parametrize("special", [-np.inf, np.nan])
    def test_attention_with_special_scores(self, driver, shape, special):
        """The first query's scores are all special. The second query's only finite score is its
        last, and the mask hides every key from the third."""
        rng = cases.generator("attention", "special")
        case = make(rng, shape)
        bias, mask = np.zeros(case.scores, F32), rng.random(case.scores) < 0.7
        bias[..., 0, :], bias[..., 1, :-1] = special, -np.inf
        mask[..., 1, -1], mask[..., 2, :] = True, False
        case.flagged = dict(bias=bias, mask=mask)
        case.check(case.run(driver))

    @pytest.mark.parametrize("queries", [2, 20])
    @pytest.mark.parametrize("bias", [-1e9, np.finfo(F32).min])
    def test_attention_with_a_bias_that_swamps_the_scores(self, driver, queries, bias):
        case = make(cases.generator("attention", "swamped"), (1, queries, 600, 1, 1, 4))
        case.flagged["bias"] = np.full((1, 1, 1, 1), bias, F32)
        found = case.run(driver).arrays
        assert (found["statistics"] == (F32.type(bias), 600)).all()
        mean, share = case.value.mean(1, keepdims=True), case.cotangent.sum(1, keepdims=True) / 600
        np.testing.assert_allclose(found["output"] - mean, 0, atol=1e-6)
        np.testing.assert_allclose(found["value"] - share, 0, atol=1e-6)
