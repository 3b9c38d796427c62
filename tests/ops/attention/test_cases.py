"""Faults that other attention kernels have had.

Each case runs as written, and again padded to the lengths that reach each strategy. Most use a
ramp, in which the queries and keys are 0 and every element of value j is j. An output is then the
mean position of the keys that its query sees.
"""

import dataclasses
import functools
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests.backends import on_fast_kernels, on_gpus, only_on
from tests.ops.attention import harness
from tests.ops.attention.strategies import DECODING, SPLIT_KEYS, STRATEGIES, TILED, Layout, Sizes
from tests.reference import assert_close, assert_same_bits


def ramp(queries, keys, batch=1, heads=1, key_heads=None, size=4, dtype="float32"):
    sizes, dtype = Sizes(batch, queries, keys, heads, key_heads or heads, size), jnp.dtype(dtype)
    value = np.broadcast_to(np.arange(keys)[:, None, None], sizes.key).astype(dtype, order="C")
    return np.zeros(sizes.query, dtype), np.zeros(sizes.key, dtype), value


def padded(x, axis, length, old):
    """Lengthens an axis of `old` elements. One that broadcasts, or that `x` lacks, stays."""
    if x is None or x.ndim < -axis or x.shape[axis] != old:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, length - old
    return jnp.pad(x, widths)


def padded_attention(layout, query, key, value, bias=None, mask=None, **options):
    """Attention padded to the layout's lengths. The added keys and queries have no effect."""
    (batch, t, *_), s = query.shape, key.shape[1]
    queries, keys = max(layout.sizes.queries, t), max(layout.sizes.keys, s)
    bias, mask = (padded(padded(x, -1, keys, s), -2, queries, t) for x in (bias, mask))
    if keys > s:
        options.setdefault("key_value_seq_lengths", np.full(batch, s, np.int32))
    arrays = padded(query, -3, queries, t), padded(key, -3, keys, s), padded(value, -3, keys, s)
    return jax.tree.map(
        lambda x: x[:, :t], jmo.dot_product_attention(*arrays, bias, mask, **options)
    )


@dataclasses.dataclass
class Attend:
    backend: object
    layout: Layout | None

    def run(self, function, *arrays, **options):
        """Calls `function` with the attention to use as its first argument."""
        layout, attention = self.layout, jmo.dot_product_attention
        if layout:
            # The CPU splits long keys unless it has many blocks of queries.
            if layout.name == TILED.name and not self.backend.is_gpu and arrays[1].shape[1] > 500:
                layout = layout.resized(queries=1100)
            attention = functools.partial(padded_attention, layout)
        # Positions past 2048 do not fit TF32.
        with jax.default_matmul_precision("highest"):
            return self.backend.run(
                functools.partial(function, attention),
                *arrays,
                strategy=layout and layout.strategy,
                **options,
            )

    def __call__(self, *arrays, **options):
        return self.run(
            lambda attention, *x, **options: attention(*x, **options), *arrays, **options
        )

    def with_gradients(self, *arrays, **options):
        """Gives the output, then the gradients of the sum of each output's first element."""

        def differentiated(attention, *arrays, **options):
            output, pull_back = jax.vjp(functools.partial(attention, **options), *arrays)
            return output, *pull_back(jnp.zeros_like(output).at[..., 0].set(1))

        with self.backend.expecting_kernels(self.backend.named("attention_gradient")):
            return self.run(differentiated, *arrays, **options)


def worth_running(layout):
    """The XLA form has no strategies. A GPU has two: the cases as written take one, and DECODING
    takes the other, so the emulator needs no more."""

    def where(backend):
        return backend.name != "xla" and (layout is DECODING or not backend.is_emulated)

    return pytest.param(layout, marks=pytest.mark.backends(where=where), id=str(layout))


@pytest.fixture(params=[pytest.param(None, id="as_written"), *map(worth_running, STRATEGIES)])
def attend(request, backend):
    return Attend(backend, request.param and request.param.on(backend))


def assert_means(output, expected):
    """`expected` has an entry for each batch entry, query and head."""
    expected = np.reshape(expected, (*output.shape[:-1], 1)).astype(np.float64)
    assert_close(output, np.broadcast_to(expected, output.shape))


def assert_finite(arrays):
    assert all(np.isfinite(x).all() for x in arrays)


def test_a_query_with_no_live_key_gives_zero(attend):
    mask = np.array([[1, 1, 0, 0], [0, 0, 0, 0]], bool)
    output, *gradients = attend.with_gradients(*ramp(2, 4), mask=mask)
    assert_means(output, [0.5, 0])
    assert_finite(gradients)


def test_the_diagonal_starts_at_the_first_key(attend):
    assert_means(attend(*ramp(2, 5), is_causal=True), [0, 0.5])
    assert_means(attend(*ramp(4, 2), is_causal=True), [0, 0.5, 0.5, 0.5])
    assert_means(attend(*ramp(1, 5), is_causal=True), [0])
    assert_means(attend(*ramp(1, 5), is_causal=True, query_offset=4), [2])


def test_a_masks_batch_axis_is_not_matched_to_grouped_heads(attend):
    mask = np.arange(4) < np.reshape([2, 4], (2, 1, 1, 1))
    output = attend(*ramp(1, 4, batch=2, heads=4, key_heads=2), mask=mask)
    assert_means(output, np.repeat([0.5, 1.5], 4))


def test_inputs_transposed_under_jit(attend):
    query, key, value = ramp(3, 3, batch=2, heads=3)
    value += np.float32([[0, 10, 20], [100, 110, 120]])[:, None, :, None]

    def transposed(attention, *arrays, **options):
        return attention(*(x.swapaxes(1, 2) for x in arrays), **options)

    output = attend.run(transposed, *(x.swapaxes(1, 2).copy() for x in (query, key, value)))
    assert_means(output, np.repeat([[[1, 11, 21]], [[101, 111, 121]]], 3, 1))


@pytest.mark.parametrize("size", [5, 72, pytest.param(80, marks=pytest.mark.slow_if_emulated)])
def test_a_head_size_off_the_tile_keeps_its_tail(attend, size):
    query, key, value = ramp(1, 2, size=size)
    query[..., -1], key[:, 1, :, -1] = 1, np.sqrt(size) * np.log(3)
    output, of_query, *_ = attend.with_gradients(query, key, value)
    assert_means(output, [0.75])
    assert_close(of_query.ravel(), [0] * (size - 1) + [0.2059898])


def test_a_window_alone(attend):
    assert_means(attend(*ramp(5, 5), local_window_size=(2, 0)), [0, 0.5, 1, 2, 3])
    assert_means(attend(*ramp(5, 5), local_window_size=1), [0.5, 1, 2, 3, 3.5])


def test_key_lengths_without_query_lengths(attend):
    output = attend(*ramp(2, 4, batch=3), key_value_seq_lengths=np.int32([1, 3, 0]))
    assert_means(output, np.repeat([0, 1, 0], 2))


def test_nan_in_an_unused_slot_of_a_cache_stays_there(attend):
    for spoilt in (1, 2):
        arrays = ramp(1, 8)
        arrays[spoilt][:, 3:] = np.nan
        output, *gradients = attend.with_gradients(*arrays, key_value_seq_lengths=np.int32([3]))
        assert_means(output, [1])
        assert_finite(gradients)


@pytest.mark.parametrize(
    ("shape", "slope"), [((2, 2, 3, 2), 0.25), ((1, 2, 3, 2), 0.5), ((2, 1, 1, 2), 1.5), ((2,), 3)]
)
def test_a_bias_of_any_shape_and_dtype_has_a_gradient(attend, shape, slope):
    arrays = ramp(3, 2, batch=2, heads=2, dtype="bfloat16")
    *_, gradient = attend.with_gradients(*arrays, np.zeros(shape, np.float32))
    assert gradient.dtype == np.float32
    assert_close(gradient, np.broadcast_to([-slope, slope], shape))


def test_f16_is_summed_in_f32(attend, backend):
    query, key, value = ramp(1, 2, size=64, dtype="float16")
    assert_means(attend(query + 40, key + 40, value), [0.5])
    zeros = np.zeros((1, 1024 if backend.is_emulated else 65536, 1, 4), np.float16)
    assert_means(attend(zeros[:, :1], zeros, zeros + 100), [100])


def test_an_empty_part_of_the_keys_adds_nothing(attend):
    bias = np.full(4096, -np.inf, np.float32)
    bias[4000:4002] = 500
    output, residual = attend(*ramp(1, 4096), bias=bias, return_residual=True)
    assert_means(output, [4000.5])
    assert_close(residual, [[[500.69315]]], ulps=2)
    assert_means(attend(*ramp(1, 4096), key_value_seq_lengths=np.int32([3])), [1])


def test_left_padding_as_a_bias_of_minus_infinity(attend):
    """The padded queries see no key. A NaN for them would reach every token in the next layer."""

    def two_layers(attention, query, key, value, bias, **options):
        def outputs(*arrays):
            first = attention(*arrays, is_causal=True, **options)
            return attention(*arrays[:2], first, arrays[3], is_causal=True, **options)

        output, pull_back = jax.vjp(outputs, query, key, value, bias)
        return output, pull_back(jnp.ones_like(output))

    output, gradients = attend.run(two_layers, *ramp(4, 4), np.float32([-np.inf, -np.inf, 0, 0]))
    assert_means(output, [0, 0, 2, 2.25])
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_calls_merge_by_their_residuals(attend):
    """This is how ring attention is written. The second query sees no key in either call."""

    def merged(attention, query, key, value, bias, **options):
        def output(bias):
            halves = (slice(0, 2), slice(2, 4))
            options["return_residual"] = True
            parts = [
                attention(query, key[:, s], value[:, s], bias[:, s], **options) for s in halves
            ]
            outputs, residuals = map(jnp.stack, zip(*parts, strict=True))
            return jnp.sum(jax.nn.softmax(residuals, 0)[..., None] * outputs, 0)

        return output(bias), jax.grad(lambda bias: output(bias)[..., 0].sum())(bias)

    output, gradient = attend.run(merged, *ramp(2, 4), np.float32([[0] * 4, [-np.inf] * 4]))
    assert_means(output, [1.5, 0])
    assert_close(gradient, [[-0.375, -0.125, 0.125, 0.375], [0, 0, 0, 0]], scale=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sum_of_huge_values_does_not_overflow(attend, dtype):
    query, key, value = ramp(1, 700, dtype=dtype)
    value[...] = 1e37
    assert_close(attend(query, key, value), value[:, :1].astype(np.float64))


LONG = 65600


@pytest.mark.slow
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("layout", [TILED, SPLIT_KEYS], ids=str)
@on_fast_kernels
def test_a_mask_of_over_2_to_the_32_entries(backend, layout):
    layout.on(backend)
    mask = jax.jit(lambda: jnp.eye(LONG, dtype=bool))()
    with jax.default_matmul_precision("highest"):
        output = backend.run(jmo.dot_product_attention, *ramp(LONG, LONG), None, mask)
    assert_means(output, np.arange(LONG))


@only_on("cpu")
def test_the_far_corner_of_a_huge_mask(backend):
    """A window keeps the CPU kernel to the diagonal, so most of the mask's pages stay untouched."""
    pages = mmap.mmap(-1, LONG * LONG, mmap.MAP_PRIVATE)
    mask, last = np.frombuffer(pages, bool).reshape(LONG, LONG), np.arange(LONG - 300, LONG)
    mask[last, last] = True
    arrays = *ramp(LONG, LONG), None, jax.device_put(mask, may_alias=True)
    output = backend.run(jmo.dot_product_attention, *arrays, local_window_size=1)
    assert_means(output, np.arange(LONG) * mask.diagonal())


@pytest.mark.parametrize(
    "layout",
    [TILED, pytest.param(SPLIT_KEYS, marks=on_gpus)],
    ids=str,
)
def test_ten_backward_passes_give_the_same_bits(backend, layout):
    length = 17 if backend.is_emulated else 128 if backend.name == "xla" else 1024
    layout = dataclasses.replace(
        layout.on(backend),
        sizes=Sizes(1, length, length, 4, 1, 16),
        dtype="bfloat16",
        strategy=None,
    )
    arguments = harness.vectors(layout)
    first = harness.run(backend, layout, **arguments)
    for _ in range(9):
        jax.tree.map(assert_same_bits, harness.run(backend, layout, **arguments), first)
