"""Checks that the emulator computes what a GPU would, and stops where that is undefined."""

import re

import ml_dtypes
import numpy as np
import pytest

from tests.gpu.metal import client, mock

pytestmark = pytest.mark.usefixtures("metal_mock")

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
DECLARATIONS = """
struct alignas(16) Pack { uint words[4]; };
constant uint table[2] = {5, 7};
inline void wait() { threadgroup_barrier(mem_flags::mem_none); }
inline uint add(threadgroup uint* word, uint value) {
  return atomic_fetch_add_explicit(reinterpret_cast<threadgroup atomic_uint*>(word), value,
                                   memory_order_relaxed);
}
inline device float* floats(device uint* words) { return reinterpret_cast<device float*>(words); }
inline simdgroup_float8x8 pair(float first, float second) {
  simdgroup_float8x8 matrix;
  matrix.thread_elements()[0] = first;
  matrix.thread_elements()[1] = second;
  return matrix;
}
"""
GROUPS, THREADS = 2, 64
INDEX = np.arange(GROUPS * THREADS, dtype=np.uint32)


def run(body, private_output=False):
    """Returns the kernel's output, or else the error of its command buffer."""
    with client.connect() as metal:
        out = metal.prepare(client.kernel_text(body, DECLARATIONS), INDEX.size)
        if private_output:
            metal.bind(metal.buffer(out.nbytes, client.PRIVATE), 1)
        metal.dispatch(GROUPS, THREADS)
        if metal.finish() == client.COMPLETED:
            return out.copy()
        error = client.describe(client.send(metal.commands, "error"))
    assert mock.take_violations() == [error]
    return error


def rounded(dtype):
    return (INDEX * np.float32(1.001)).astype(np.float32).astype(dtype).view(np.uint16)


RESULTS = {
    "out[i] = in[i] + count + 1000 * group + table[t % 2];": (
        INDEX + 128 + 1000 * (INDEX // 64) + 5 + INDEX % 2 * 2
    ),
    f"tile[t] = i; {BARRIER} out[i] = tile[63 - t];": INDEX ^ 63,
    "out[i] = i; threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);"
    "uint x = out[i ^ 32]; threadgroup_barrier(mem_flags::mem_device); out[i] = x;": INDEX ^ 32,
    "out[i] = uint(simd_shuffle_xor(float(i), 5));": INDEX ^ 5,
    "out[i] = simd_shuffle(ushort(i), (t + 1) % 32);": INDEX // 32 * 32 + (INDEX + 1) % 32,
    "out[i] = 2 * simd_all(i < 40) + simd_any(i < 40);": np.repeat([3, 1, 0, 0], 32),
    "out[i] = as_type<ushort>(bfloat(i * 1.001f));": rounded(ml_dtypes.bfloat16),
    "out[i] = as_type<ushort>(half(i * 1.001f));": rounded(np.float16),
    "out[i] = isnan(bfloat(as_type<float>(0x7f800001 + i)));": np.ones(128),
    "out[i] = as_type<uint>(as_type<float>(i) * 2.0f);": np.zeros(128),  # Subnormals flush to zero.
    "out[i] = threads + clz(uchar(i)) + 100 * ctz(i) + 10000 * popcount(i);": [
        72 - i.bit_length() + 100 * ((i & -i).bit_length() - 1 if i else 32) + 10000 * i.bit_count()
        for i in range(128)
    ],
    "out[i] = clamp(floor(precise::sqrt(i)), 2.0f, 9.0f);": np.sqrt(INDEX).astype(int).clip(2, 9),
    "out[i] = isinf(precise::exp(i)) + precise::log2(8.0f);": 3 + (INDEX > 88),
    f"tile[t] = 1; {BARRIER} add(tile + t % 2, t); {BARRIER} out[i] = tile[t % 2];": (
        1 + 992 + INDEX % 2 * 32
    ),
    "if (i > 0) out[i] = 0;": [0xFBFBFBFB] + [0] * 127,
    "float unset; out[i] = isnan(unset);": np.ones(128),
}


@pytest.mark.parametrize("body", RESULTS)
def test_computes(body):
    np.testing.assert_array_equal(run(body), RESULTS[body])


# On Apple's GPUs, these lanes hold the four pairs of adjacent elements in each row of a matrix.
APPLE_LANES = [
    [0, 1, 8, 9],
    [2, 3, 10, 11],
    [4, 5, 12, 13],
    [6, 7, 14, 15],
    [16, 17, 24, 25],
    [18, 19, 26, 27],
    [20, 21, 28, 29],
    [22, 23, 30, 31],
]


@pytest.mark.parametrize("row_major", [False, True])
def test_stores_loads_and_multiplies_matrices(row_major):
    body = """if (i >= 32) return;
    simdgroup_float8x8 a = pair(2 * t, 2 * t + 1), b = a;
    simdgroup_store(pair(t * t, 7), floats(out));
    simdgroup_load(b, floats(out));
    simdgroup_multiply_accumulate(a, a, b, pair(-1, t));
    simdgroup_store(a, floats(out) + 64);"""
    lanes = np.arange(32).reshape(8, 4) if row_major else np.array(APPLE_LANES)

    def pair(first, second):
        return np.stack(np.broadcast_arrays(first, second), -1).reshape(8, 8)

    with mock.settings(row_major_matrices=row_major):
        stored, product = run(body).view(np.float32).reshape(2, 8, 8)
    np.testing.assert_array_equal(stored, pair(lanes**2, 7))
    np.testing.assert_array_equal(
        product, pair(2 * lanes, 2 * lanes + 1) @ stored + pair(-1, lanes)
    )


FAULTS = {
    "out[i] = in[i + 1];": "out-of-bounds read of 4 bytes at offset 512 of in, which has 512",
    "out[int(i) - 1] = 0;": "out-of-bounds write of 4 bytes at offset -4 of out",
    "tile[t + 1] = 0;": "out-of-bounds write of 4 bytes at offset 256 of tile",
    "out[i] = (&count)[1];": "out-of-bounds read of 4 bytes at offset 4 of count",
    "Pack p = reinterpret_cast<const device Pack*>(in)[32];": "out-of-bounds read of 16",
    "Pack p = *reinterpret_cast<const device Pack*>(in + 1);": "not aligned to 16",
    "if (i == 0) *reinterpret_cast<device Pack*>(out + 2) = Pack{};": "not aligned to 16",
    "const_cast<device uint*>(in)[i] = 0;": "read-only memory",
    "out[i] = tile[t];": "unwritten memory",
    "if (group == 0) tile[t] = 1; out[i] = tile[t];": "group 1, .*unwritten memory",
    f"tile[t] = 0; {BARRIER} tile[t] = 1; out[i] = tile[t ^ 1];": "race with a",
    "tile[t] = i; wait(); out[i] = tile[t ^ 32];": "race with a write .* fences threadgroup",
    f"tile[t] = 0; {BARRIER} uint x = tile[0]; wait(); if (t == 0) tile[0] = x;": (
        "race with a read by other threads"
    ),
    "add(tile, 1);": "unwritten memory",
    "tile[t] = 0; wait(); add(tile, 1);": "race with a write",
    f"tile[t] = 0; {BARRIER} add(tile, 1); wait(); out[i] = tile[0];": "race with a sum",
    f"tile[t] = 0; {BARRIER} out[i] = tile[0]; wait(); add(tile, 1);": "race with a read",
    "tile[0] = t;": "race with a write by thread",
    f"out[i] = 0; {BARRIER} uint x = out[i ^ 1];": "race with a write .* fences device",
    "if (t == 0) out[0] = group;": "race with a write by another group",
    "if (i == 0) out[0] = 1; if (i == 64) out[1] = out[0];": "by another group",
    f"if (t < 32) {BARRIER}": "a barrier that not every thread reaches",
    f"if (t == 7) return; {BARRIER}": "a barrier that not every thread reaches",
    "if (t < 32) wait(); else wait();": "a barrier that not every thread reaches",
    "threadgroup_barrier(t < 32 ? mem_flags::mem_none : mem_flags::mem_device);": "flags differ",
    "if (t % 32 != 3) simd_shuffle_xor(i, 1);": "an inactive lane",
    "if (t % 2) simd_all(true); else simd_all(true);": "an inactive lane",
    "simd_shuffle_xor(i, t % 2);": "mask or a barrier's flags differ",
    "simd_shuffle(i, 32);": "a shuffle from lane 32",
    "auto m = pair(0, 0); if (t != 3) simdgroup_multiply_accumulate(m, m, m, m);": "inactive lane",
    "if (t % 2) simdgroup_store(pair(0, 0), floats(out));": "an inactive lane",
    "simdgroup_store(pair(0, 0), floats(out) + t % 2);": "a matrix's address",
    "auto m = pair(0, 0); simdgroup_load(m, floats(out) + 65);": "out-of-bounds read",
    "out[i] = pair(0, 0).thread_elements()[t % 3];": "beyond an array's bounds",
    "uint a[4] = {}; out[i] = a[t];": "beyond an array's bounds",
    "out[i] = 1 / t;": "division by zero",
    "out[i] = 1u << t;": "a shift by the width",
    "out[i] = int(INFINITY * in[1]);": "fits no integer",
    "out[i] = int(t) + 0x7fffffff;": "signed overflow",
    "out[i] = int(t) * 0x7fffffff;": "signed overflow",
    "out[i] = -int(t) - 0x7fffffff;": "signed overflow",
    "out[i] = -int(t << 31);": "signed overflow",
}


@pytest.mark.parametrize("body", FAULTS)
@pytest.mark.parametrize("seed", range(2))
def test_finds(body, seed):
    with mock.settings(seed=seed):
        assert re.search(FAULTS[body], run(body))


def test_finds_a_read_of_unwritten_workspace():
    assert "unwritten memory" in run("out[i] += 1;", private_output=True)
    assert not isinstance(run("out[i] = 0; out[i] += 1;", private_output=True), str)


def test_finds_a_hang():
    with mock.settings(fuel=100_000):
        assert "does not end" in run("while (in[0] == 0) {}")


def test_names_the_thread_and_line():
    assert re.search(r"group 1, .*\n  thread 63 is at body:3", run("\n\nout[i] = in[i + 1];"))


def test_the_seed_orders_groups_and_threads():
    def first_to_run(seed):
        with mock.settings(seed=seed):
            found = re.search(r"group (\d+).*thread (\d+)", run("in[count] + 0;"), re.DOTALL)
        return int(found[1]), *divmod(int(found[2]), 32)

    firsts = [first_to_run(seed) for seed in range(8)]
    assert first_to_run(3) == firsts[3]
    assert all(len(set(level)) > 1 for level in zip(*firsts, strict=True))
