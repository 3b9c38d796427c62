"""Score and mask functions, sinks and dropout on every implementation, compared with the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.ops.attention.xla_form import blocks
from tests.backends import XLA, enable_x64, on_gpus, on_kernels
from tests.ops.attention import functions, strategies
from tests.ops.attention.functions import MASKS, SCORES, Function, by_name, check
from tests.ops.attention.harness import normal, vectors
from tests.ops.attention.strategies import ARRANGEMENTS, STRATEGIES, TILED, Layout, Sizes
from tests.ops.attention.test_values import (
    EACH_STRATEGY,
    ON_HOPPER,
    every_strategy,
    options_for,
    some_options,
)
from tests.reference import assert_same_bits
from tests.strategies import for_each

KEY = np.array([7, 2**32 - 5], np.uint32)
DROPOUT = dict(dropout_rate=0.3, dropout_key=KEY)


def sinks_for(layout):
    return dict(sinks=3 * normal(layout.sizes.heads, seed=3))


def everything(layout):
    """Every option at once. The mask function leaves pairs wherever the others do."""
    chosen = dict(score=by_name("learned cap"), hider=by_name("dilated by head"))
    return chosen | vectors(layout) | options_for(layout) | sinks_for(layout) | DROPOUT


@every_strategy
@pytest.mark.parametrize("score", SCORES, ids=str)
def test_each_score_function(backend, layout, score):
    check(backend, layout, score, **vectors(layout))


FIXED_SLOPES = Function("fixed slopes", lambda xp, _, s, b, h, i, j: s + 0.02 / (h + 1) * (j - i))


@for_each([TILED, *ON_HOPPER])
@pytest.mark.parametrize("score", [FIXED_SLOPES, by_name("positions"), by_name("table")], ids=str)
def test_a_function_that_only_adds_a_bias(backend, layout, score):
    """Its backward pass needs no derivative of the function, and so takes a path of its own."""
    check(backend, layout, score, **vectors(layout), is_causal=True)


@every_strategy
@pytest.mark.parametrize("hider", MASKS, ids=str)
def test_each_mask_function(backend, layout, hider):
    check(backend, layout, None, hider, **vectors(layout))


@every_strategy
@pytest.mark.parametrize("options", [sinks_for, lambda _: DROPOUT], ids=["sinks", "dropout"])
def test_sinks_or_dropout_alone(backend, layout, options):
    check(backend, layout, **vectors(layout), **options(layout))


@for_each(
    STRATEGIES
    + [pytest.param(x, marks=pytest.mark.slow_if_emulated) for x in ARRANGEMENTS]
    + ON_HOPPER
)
def test_everything_together(backend, layout):
    results = check(backend, layout, **everything(layout))
    assert results["output"].any(-1).mean() > 0.3


@for_each(EACH_STRATEGY + ON_HOPPER)
@pytest.mark.parametrize("seed", range(12))
def test_random_combinations(backend, layout, seed):
    rng = np.random.default_rng([seed, 2])
    score, hider = ([*each, None][rng.integers(len(each) + 1)] for each in (SCORES, MASKS[:-1]))
    more = {} if rng.random() < 0.5 else sinks_for(layout)
    more |= {} if rng.random() < 0.5 else DROPOUT
    check(
        backend, layout, score, hider, **vectors(layout, seed), **some_options(layout, seed), **more
    )


@on_gpus
@for_each([TILED, ON_HOPPER[0]])
def test_cutting_a_walk_into_chunks_changes_no_bit(backend, layout):
    whole = functions.run(backend, layout, **everything(layout))
    chunked = dataclasses.replace(layout, tuning=layout.tuning | strategies.CHUNKED).on(backend)
    for name, result in functions.run(backend, chunked, **everything(layout)).items():
        assert_same_bits(result, whole[name])


@on_gpus
@pytest.mark.parametrize("hider", MASKS[:3], ids=str)
def test_a_mask_function_without_a_summary(backend, hider):
    layout = dataclasses.replace(TILED, tuning=TILED.tuning | dict(summary_from=2**30)).on(backend)
    check(backend, layout, None, hider, **vectors(layout))


@on_gpus
def test_a_summary_with_larger_cells_and_long_runs_of_hidden_tiles(backend):
    tuning = strategies.APPLE | strategies.WHOLE | dict(summary_bytes=1)
    layout = Layout("", Sizes(1, 70, 1300, 1, 1, 8), tuning).on(backend)
    hider = Function("ends", lambda xp, _, b, h, i, j: (j < 5 - i) | (j > 1220 + i))
    check(backend, layout, None, hider, **vectors(layout))


@on_kernels
def test_tiles_that_the_mask_function_hides_are_not_read(backend):
    """A NaN value would survive a weight of zero, in any tile that was multiplied."""
    layout = Layout("", Sizes(1, 20, 700, 2, 1, 8), strategies.APPLE | strategies.WHOLE, None).on(
        backend
    )
    hider = Function("ends", lambda xp, _, b, h, i, j: (j < 100) | (j >= 600 + i))
    arguments = vectors(layout)
    arguments["value"][:, 256:512] = arguments["key"][:, 256:512] = np.nan
    check(backend, layout, None, hider, **arguments)


@for_each([TILED])
@pytest.mark.parametrize("array", [np.float32(0.5), normal(90)], ids=["scalar", "table"])
def test_what_a_function_makes_of_a_hidden_pair_is_ignored(backend, layout, array):
    def apply(xp, w, s, b, h, i, j):
        return s * xp.sqrt(i - j + 1.0) / 8 + (w[abs(i - j) % 90] if w.ndim else w) * xp.log(
            i - j + 1.0
        )

    check(backend, layout, Function("", apply, lambda _: array), **vectors(layout), is_causal=True)


@for_each([TILED])
def test_a_cap_does_not_bring_back_a_key_that_the_bias_hides(backend, layout):
    bias = np.where(normal(layout.sizes.scores) > 0, np.float32(-np.inf), 0)
    check(backend, layout, by_name("soft cap"), **vectors(layout), bias=bias)


@for_each([TILED])
@pytest.mark.parametrize("with_sinks", [False, True], ids=["cap", "sinks"])
def test_a_bias_for_each_query_has_a_gradient(backend, layout, with_sinks):
    options = sinks_for(layout) if with_sinks else dict(score=by_name("soft cap"))
    bias = normal((*layout.sizes.scores[1:3], 1))
    results = check(backend, layout, **vectors(layout), **options, bias=bias)
    assert abs(results["bias"]).max() > 0.1


@every_strategy
def test_extreme_sinks_and_queries_with_no_key(backend, layout):
    lengths = np.int32([0, layout.sizes.keys])
    for sinks in [-np.inf, 90], [-200, 0]:
        sinks = np.resize(np.float32(sinks), layout.sizes.heads)
        check(backend, layout, **vectors(layout), sinks=sinks, key_value_seq_lengths=lengths)


@for_each([TILED])
def test_dropout_draws_64_bits_as_jax_does_with_x64(backend, layout):
    with enable_x64(True):
        check(backend, layout, by_name("soft cap"), **vectors(layout), **DROPOUT)


def test_f64_keeps_its_digits(on_the_cpu):
    layout = dataclasses.replace(TILED, dtype="float64").on(XLA)
    arguments = everything(layout) | dict(
        residual_cotangent=np.float64(normal(layout.sizes.query[:-1]))
    )
    arguments |= {name: np.float64(arguments[name]) for name in ("scale", "sinks")}
    with enable_x64(True):
        check(XLA, layout, **arguments, of_score=np.float64(1.5))


@pytest.mark.parametrize("queries", [48, 53])
@pytest.mark.parametrize("score", ["two for each query", "one for each key", "table"])
def test_the_xla_form_in_several_blocks(on_the_cpu, monkeypatch, queries, score):
    monkeypatch.setattr(blocks, "_SCORES_ON_CPU", 1)
    monkeypatch.setattr(blocks, "_SCORES_ELSEWHERE", 1)
    monkeypatch.setattr(blocks, "_LEAST_QUERIES", 16)
    layout = Layout("", Sizes(2, queries, 61, 4, 2, 8, 5), {}, None)
    check(XLA, layout, **everything(layout) | dict(score=by_name(score)))


def ramp(queries, keys, size=4, value_size=4):
    """Zero queries and keys, and values whose elements are their positions."""
    q, k = (np.zeros((n, 1, size), np.float32) for n in (queries, keys))
    return q, k, np.arange(keys, dtype=np.float32).reshape(-1, 1, 1).repeat(value_size, 2)


def first_output_and_gradients(backend, values, scores, **options):
    """Takes the scores as the bias, and differentiates in them and in the values."""
    q, k, _ = ramp(1, len(values))

    def function(v, bias, implementation):
        def output(v, bias):
            given = dict(options, implementation=implementation)
            return jmo.dot_product_attention(q, k, v[:, None, None], bias, **given).sum()

        return jax.value_and_grad(output, (0, 1))(v, bias)

    with jax.default_matmul_precision("highest"):
        return backend.run(function, np.float32(values), np.float32(scores))


def test_the_cap_comes_before_the_mask(backend):
    options = dict(score_mod=lambda s, *_: 2 * jnp.tanh(s / 2), mask_mod=lambda b, h, i, j: j < 2)
    output, (_, of_scores) = first_output_and_gradients(backend, [0, 1, 100], [0, 1, 0], **options)
    np.testing.assert_allclose([output, *of_scores], [0.7159041, -0.2033854, 0.1599520, 0], 2e-6)


def test_dropouts_gradient_uses_the_weights_before_it(backend):
    keys = (jax.random.key(seed) for seed in range(200))
    key = next(k for k in keys if jax.random.bernoulli(k, 0.75, (4,)).tolist() == [1, 0, 1, 1])
    options = dict(dropout_rate=0.25, dropout_key=key)
    output, gradients = first_output_and_gradients(backend, [3, 6, 9, 12], [0] * 4, **options)
    np.testing.assert_allclose(output, 8, 1e-6)
    np.testing.assert_allclose(gradients, [[1 / 3, 0, 1 / 3, 1 / 3], [-1, -2, 1, 2]], 1e-5)


def test_a_captured_table_has_a_gradient(backend):
    def loss(table, implementation):
        def score_mod(s, b, h, i, j):
            return s + table[i - j + 2]

        output = jmo.dot_product_attention(
            *ramp(3, 3), score_mod=score_mod, implementation=implementation
        )
        return output[..., 0].sum()

    with jax.default_matmul_precision("highest"):
        gradient = backend.run(jax.grad(loss), np.zeros(5, np.float32))
    np.testing.assert_allclose(gradient, [1 / 3, 1 / 3, 0, -1 / 3, -1 / 3], atol=1e-6)


def test_the_scale_comes_from_the_head_size_of_the_keys(backend):
    q, k, v = ramp(1, 2, 16, 3)
    q[..., -1], k[1, :, -1] = 1, 4 * np.log(3)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(
            backend.run(jmo.dot_product_attention, q, k, v), [[[0.75] * 3]], 1e-6
        )


@pytest.mark.parametrize("reach", [3, 2**20, -(2**30)])
def test_an_index_out_of_range_means_what_it_does_in_jax(backend, reach):
    table, (q, k, v) = jnp.asarray(normal(11)), ramp(9, 40)
    i, j = np.indices((9, 40), np.int32)

    def bias(i, j):
        return table[(i - j) * reach] + table.at[i * j].get(mode="fill", fill_value=1)

    with jax.default_matmul_precision("highest"):
        actual = backend.run(
            jmo.dot_product_attention, q, k, v, score_mod=lambda s, b, h, i, j: s + bias(i, j)
        )
    weights = np.exp(np.float64(bias(i, j)))
    np.testing.assert_allclose(actual[:, 0, 0], weights @ np.arange(40) / weights.sum(1), 1e-5)
