"""Attention's output, residual and gradients on every implementation, compared with the oracle.

The emulator compiles a kernel for each dtype, head size, group, tile, and kind of bias and mask. To
keep those few, most tests share the three problems of STRATEGIES.
"""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from jax_metal_ops._src.cases.attention import oracle
from tests import data
from tests.backends import on_gpus, on_kernels, only_on
from tests.ops.attention import harness, strategies
from tests.ops.attention.harness import check, normal, vectors
from tests.ops.attention.strategies import (
    APPLE,
    ARRANGEMENTS,
    DECODING,
    SPLIT_KEYS,
    STRATEGIES,
    TILED,
    Layout,
    Sizes,
)
from tests.reference import assert_same_bits
from tests.strategies import for_each

LEAST, MOST = np.iinfo(np.int32).min, np.iinfo(np.int32).max

# On a GPU, DECODING splits the keys too, so the emulator leaves SPLIT_KEYS to the slow tier.
EACH_STRATEGY = [
    TILED,
    pytest.param(SPLIT_KEYS, marks=[on_kernels, pytest.mark.slow_if_emulated]),
    pytest.param(DECODING, marks=on_kernels),
]
every_strategy = for_each(EACH_STRATEGY)
ON_HOPPER = [pytest.param(each, marks=only_on("cuda")) for each in strategies.JOINT]


def options_for(layout, seed=0):
    """A value for each option. Together they leave visible keys in several parts of a split."""
    sizes, rng = layout.sizes, np.random.default_rng(seed)
    cached = max(sizes.keys - sizes.queries, 0)

    def per_entry(least, most):
        return rng.integers(least, most, sizes.batch, np.int32, endpoint=True)

    dense = dict(bias=normal(sizes.scores, layout.dtype, seed), mask=data.mask(sizes.scores, seed))
    return dict(
        {} if layout.takes_no_bias_or_mask else dense,
        scale=np.float32(rng.uniform(0.5, 2) / sizes.head_size**0.5),
        is_causal=True,
        query_seq_lengths=per_entry(sizes.queries // 2 + 1, sizes.queries),
        key_value_seq_lengths=per_entry(3 * sizes.keys // 4, sizes.keys),
        local_window_size=(int(rng.uniform(0.5, 0.75) * sizes.keys), int(rng.integers(40))),
        query_offset=per_entry(3 * cached // 4, cached),
    )


def only(options, *names):
    return {name: options[name] for name in names}


def some_options(layout, seed):
    """A random half of the options, with a bias and a mask that broadcast along random axes."""
    rng, options = np.random.default_rng([seed, 1]), options_for(layout, seed)
    for name in [] if layout.takes_no_bias_or_mask else ["bias", "mask"]:
        options[name] = options[name][tuple(slice(rng.choice([1, None])) for _ in range(3))]
    return {name: value for name, value in options.items() if rng.random() < 0.5}


OPTIONS = [(name,) for name in options_for(TILED) if name != "query_offset"]
OPTIONS += [(), ("is_causal", "query_offset")]


@every_strategy
@pytest.mark.parametrize("names", OPTIONS, ids=lambda names: "+".join(names) or "none")
def test_each_option_alone(backend, layout, names):
    check(backend, layout, **vectors(layout), **only(options_for(layout), *names))


@for_each(STRATEGIES + ARRANGEMENTS + ON_HOPPER)
def test_all_options_together(backend, layout):
    arguments = vectors(layout) | options_for(layout)
    results = check(backend, layout, **arguments)
    assert (results["residual"].astype(np.float32) > -1e4).mean() > 0.3


@for_each(STRATEGIES + ARRANGEMENTS[:2])
def test_the_residual_has_a_gradient(backend, layout):
    of_residual = normal(layout.sizes.query[:-1], layout.dtype, seed=7)
    check(backend, layout, **vectors(layout), **options_for(layout), residual_cotangent=of_residual)


@pytest.mark.parametrize(
    "layout",
    [
        TILED,
        pytest.param(
            dataclasses.replace(SPLIT_KEYS, tuning=SPLIT_KEYS.tuning | dict(part_steps=2)).resized(
                queries=70
            ),
            marks=pytest.mark.slow_if_emulated,
        ),
        *(pytest.param(each, marks=pytest.mark.slow_if_emulated) for each in ARRANGEMENTS),
        ON_HOPPER[0],
    ],
    ids=str,
)
@on_gpus
def test_cutting_a_walk_into_legs_changes_no_bit(backend, layout):
    arguments = vectors(layout) | options_for(layout)
    if not layout.takes_no_bias_or_mask:
        arguments["bias"] = arguments["bias"][:1, :1]  # Its gradient then has several terms.
    whole = harness.run(backend, layout.on(backend), **arguments)
    # The larger budgets give chunks of several steps.
    for products in 1, 2**16, 2**17:
        tuning = layout.tuning | strategies.CHUNKED | dict(group_products=products)
        chunked = dataclasses.replace(layout, tuning=tuning).on(backend)
        for name, result in harness.run(backend, chunked, **arguments).items():
            assert_same_bits(result, whole[name])


@for_each(
    EACH_STRATEGY
    + [pytest.param(each, marks=pytest.mark.slow_if_emulated) for each in ARRANGEMENTS]
    + ON_HOPPER
)
@pytest.mark.parametrize("seed", range(8))
def test_options_in_random_combinations(backend, layout, seed):
    check(backend, layout, **vectors(layout, seed), **some_options(layout, seed))


@every_strategy
@pytest.mark.parametrize("sizes", [(8, 3), (5, 40), (192, 128), (16, 256)], ids=str)
def test_values_have_a_head_size_of_their_own(backend, layout, sizes):
    layout = layout.resized(head_size=sizes[0], value_size=sizes[1])
    check(backend, layout, **vectors(layout), **options_for(layout))


@pytest.mark.parametrize("dtype", data.FLOATS)
@pytest.mark.parametrize("size", [1, 5, 32, 72, 128, 200, 256])
def test_head_sizes(backend, dtype, size):
    # The CPU has another kernel for few queries.
    for queries in [17, 1] if backend.name == "cpu" else [17]:
        layout = Layout("", Sizes(1, queries, 35, 2, 1, size), {}, None, dtype).on(backend)
        check(backend, layout, **vectors(layout), is_causal=True, query_offset=30 - queries)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (8, 129), (9, 31), (64, 65), (65, 63), (129, 33), (63, 128), (128, 64)],
)
def test_lengths_on_both_sides_of_a_tile(backend, queries, keys):
    layout = Layout("", Sizes(1, queries, keys, 1, 1, 16), {}, None, "bfloat16").on(backend)
    for offset in (keys, keys - queries):
        check(backend, layout, **vectors(layout), is_causal=True, query_offset=np.int32(offset))


# Each shape is once the bias's, and once the mask's.
KEPT_AXES = list(itertools.product([True, False], repeat=4))


@pytest.mark.parametrize(
    "i", range(16), ids=lambda i: "".join(np.where(KEPT_AXES[i], [*"BNTS"], "1"))
)
def test_every_broadcast_of_bias_and_mask(backend, i):
    tuning = APPLE | strategies.WHOLE | dict(tile_simdgroups=2)
    if sum(KEPT_AXES[i]) == 2:
        tuning |= strategies.SPLIT
    layout = Layout("", Sizes(2, 35, 18, 2, 1, 8), tuning, None, cpu_lengths=(35, 140)).on(backend)

    def shape(kept):
        """The shape of an operand that has those axes, without its leading ones."""
        return tuple(
            itertools.dropwhile((1).__eq__, np.where(kept, layout.sizes.scores, 1).tolist())
        )

    bias, mask = normal(shape(KEPT_AXES[i])), data.mask(shape(KEPT_AXES[(7 * i + 6) % 16]))
    check(backend, layout, **vectors(layout), bias=np.asarray(bias), mask=mask)


def test_a_bias_narrower_than_the_query(backend):
    layout = TILED.on(backend)
    check(backend, layout, **vectors(layout), bias=normal(layout.sizes.scores[1:], "bfloat16"))


@for_each(EACH_STRATEGY[:2])
@pytest.mark.parametrize("cells", [(2, 1, 3, 4), (1, 2, 3, 4), (2, 1, 1, 4)], ids=str)
def test_a_mask_with_empty_and_full_tiles(backend, layout, cells):
    side = 130 if backend.name == "cpu" else 64
    layout = layout.resized(queries=side + 66 if cells[2] > 1 else 37, keys=3 * side + 8)
    if not backend.is_gpu:
        layout = dataclasses.replace(layout, strategy=None)
    rng = np.random.default_rng(cells)
    mask = rng.random(cells) < 0.35
    mask = mask.repeat(side if cells[2] > 1 else 1, 2).repeat(side, 3)
    mask = mask[..., : layout.sizes.queries, : layout.sizes.keys].copy()
    # One entry that differs, in the corner of its tile, must keep that tile from being skipped.
    mask[0, 0, -1, side - 1] ^= True
    mask[-1, -1, 0, -1] ^= True
    check(backend, layout, **vectors(layout), mask=mask)


@every_strategy
def test_lengths_and_offsets_of_any_value(backend, layout):
    queries, keys = layout.sizes[1:3]
    entries = [
        (MOST, MOST, keys - queries),
        (LEAST, keys, 0),
        (queries, LEAST, 0),
        (queries + 1, keys + 1, MOST),
        (queries, keys, LEAST),
        (MOST, keys, MOST - queries + 1),
        (0, 0, 0),
        (-1, -1, -1),
        (1, 1, 0),
        (queries, keys, -queries - 4),
        (queries, keys, keys + 39),
        (queries, keys, keys + 40),
    ]
    names = "query_seq_lengths", "key_value_seq_lengths", "query_offset"
    for window in [(40, 5), (2**31 + 5, 2**31 - 1)]:
        for pair in np.int32(entries).reshape(-1, 2, 3)[: None if window[0] == 40 else 3]:
            options = dict(zip(names, pair.T.copy(), strict=True))
            check(backend, layout, **vectors(layout), **options, local_window_size=window)


@every_strategy
@pytest.mark.parametrize("names", [(), ("bias", "mask")], ids=["plain", "biased"])
def test_a_scale_of_any_sign_and_size(backend, layout, names):
    options = only(options_for(layout), "is_causal", "query_offset", *names)
    for scale in np.float32([0, -0.5, 1e-32]):
        check(backend, layout, **vectors(layout), **options, scale=scale)


@every_strategy
@pytest.mark.real_xla
def test_huge_scores(backend, layout):
    """Products of small integers are exact, and so are their ties."""
    arguments = vectors(layout)
    arguments |= {name: np.round(arguments[name]) for name in ("query", "key")}
    for scale in np.float32([64, 2**100, -(2**110)]):
        check(backend, layout, **arguments, scale=scale, exact_scores=True)


@every_strategy
def test_whole_rows_of_a_huge_negative_bias(backend, layout):
    """Such a bias often stands in for a mask. Those rows' queries are 0, so the sums are exact."""
    arguments, bias = vectors(layout), normal(layout.sizes.scores)
    for entry, huge in enumerate([-1e9, np.finfo(np.float32).min]):
        bias[entry, :, :, 3:90:2] = bias[entry, :, ::2] = huge
        arguments["query"][entry, ::2] = 0
    check(backend, layout, **arguments, bias=bias)


@every_strategy
def test_minus_infinity_in_the_bias_hides_a_key(backend, layout):
    bias = normal(layout.sizes.scores)
    bias[0, ..., :-3] = bias[1, ..., 2:] = bias[0, 1, 1] = -np.inf
    arguments = vectors(layout)
    results = check(backend, layout, **arguments, bias=bias)
    assert not results["output"][0, 1, 1].any()


@every_strategy
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_row_without_a_softmax_is_nan_and_spoils_no_other(backend, layout, fault):
    arguments = vectors(layout) | dict(bias=normal(layout.sizes.scores))
    clean = harness.run(backend, layout, **arguments)
    arguments["bias"][0, 1, 1, -5] = fault
    results = harness.run(backend, layout, **arguments)

    assert np.isnan(results["output"][0, 1, 1]).all()
    assert not np.isfinite(results["residual"][0, 1, 1])
    assert np.isnan(results["query"][0, 1, 1]).all()
    for name in ("output", "residual", "query"):
        others = np.ones(results[name].shape, bool)
        others[0, 1, 1] = False
        assert_same_bits(results[name][others], clean[name][others])
    for name in ("key", "value", "bias"):
        assert_same_bits(results[name][1], clean[name][1])


@for_each(EACH_STRATEGY + ARRANGEMENTS[:4])
def test_what_is_hidden_may_hold_anything(backend, layout):
    sizes, options = layout.sizes, options_for(layout)
    # The window hides the first keys. The last are hidden by causality, or by the length.
    options["query_offset"] = np.int32([options["local_window_size"][0] + 3, -1])[: sizes.batch]
    options["key_value_seq_lengths"][0] = options["query_offset"][0] + sizes.queries // 3
    options["query_seq_lengths"][0] = sizes.queries - 1
    limits = {name: v for name, v in options.items() if name not in ("bias", "mask", "scale")}
    live = oracle.live_pairs(sizes.scores, **limits)
    queries, keys = ~live.any((1, 3)), ~live.any((1, 2))
    assert queries.any() and keys.any() and live.any()

    for junk in (np.nan, np.inf):
        arguments = vectors(layout)
        arguments["query"][queries] = arguments["cotangent"][queries] = junk
        arguments["key"][keys] = arguments["value"][keys] = junk
        if not layout.takes_no_bias_or_mask:
            options["bias"][~(live & options["mask"])] = junk
        results = check(backend, layout, **arguments, **options)
        assert not (results["query"][queries].any() or results["key"][keys].any())


@every_strategy
def test_the_bits_repeat(backend, layout):
    arguments = vectors(layout) | options_for(layout)
    arguments["bias"] = arguments["bias"][:1, :, :1]
    first, second = (harness.run(backend, layout, **arguments) for _ in range(2))
    jax.tree.map(assert_same_bits, first, second)


@for_each(STRATEGIES[:2])
@only_on("cuda", "xla")
def test_the_highest_precision_is_that_of_f32(backend, layout):
    check(backend, layout, **vectors(layout), **only(options_for(layout), "bias"), highest=True)


@only_on("cuda")
def test_tf32_products_of_any_f32_are_near(backend):
    layout = TILED.on(backend)
    arguments = vectors(layout)
    results, expected = harness.run(backend, layout, **arguments), harness.exact(**arguments)
    for name, result in results.items():
        assert np.linalg.norm(result - expected[name]) < 2**-8 * np.linalg.norm(expected[name])


def large_layout(seed):
    rng = np.random.default_rng(seed)
    queries = int(rng.choice([1, 3, 100, 255, 256, 257, 385, 640]))
    keys = int(rng.choice([127, 256, 385, 776] if queries > 3 else [1000, 2048, 5001]))
    heads = [(1, 1), (3, 3), (4, 1), (6, 2), (8, 1)][rng.integers(5)]
    size = [64, 128, 32, 80, 256, 7, 96, 200, 1, 16, 72][seed % 11]
    sizes = Sizes(int(rng.integers(1, 3)), queries, keys, *heads, size)
    return Layout("", sizes, {}, None, data.FLOATS[seed % 3])


@pytest.mark.parametrize(
    "tuning",
    [{}, APPLE, APPLE | dict(group_products=2**18, launch_products=2**24), strategies.TALL],
    ids=["own", "apple", "apple_chunked", "tall"],
)
@pytest.mark.parametrize("seed", range(44))
@pytest.mark.backends(where=lambda backend: backend.is_gpu and not backend.is_emulated)
def test_larger_problems_on_a_gpu(backend, tuning, seed):
    # These are too small to fill a GPU, so they would all be split.
    tuning = tuning | (strategies.WHOLE if seed % 2 else {})
    layout = dataclasses.replace(large_layout(seed), tuning=tuning).on(backend)
    options = some_options(layout, seed)
    check(backend, layout, **vectors(layout, seed), **options, highest=seed % 4 == 3)


@pytest.mark.parametrize(
    "seeds", [[0], [1], [2], pytest.param(range(3, 44), marks=pytest.mark.slow)], ids=str
)
@only_on("cpu")
def test_larger_problems_on_the_cpu(backend, seeds):
    for seed in seeds:
        layout = large_layout(seed)
        check(backend, layout, **vectors(layout, seed), **some_options(layout, seed))
