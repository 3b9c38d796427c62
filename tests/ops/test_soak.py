"""Over long runs and large arrays, no call hangs, no result changes and no memory leaks."""

import concurrent.futures
import ctypes
import sys

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests import data
from tests.backends import on_primary_backends

THREADS, CALLS = 8, 100_000
KEY = np.uint32([1, 2])
OPS = [
    lambda x, **k: jmo.softmax(x, is_causal=True, **k),
    lambda x, **k: jmo.var(x, 0, **k),
    lambda x, **k: jmo.argmax(x, **k),
    lambda x, **k: jmo.random.normal(KEY, x.shape, x.dtype, **k),
    lambda x, **k: jmo.sample(KEY, x, top_k=20, top_p=0.9, **k),
    lambda x, **k: jax.grad(lambda x: jmo.cross_entropy(x, np.int32(1), **k).sum())(x),
]
# The last two shapes are large enough to be shared among the CPU's threads, and split on a GPU.
SHAPES = [(1, 7), (33, 65), (5, 1001), (257, 24), (2, 9001), (3, 70_001), (300, 701)]


class Mallinfo(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def allocated_bytes():
    """The bytes that malloc has handed out. Unlike the resident size, they show a small leak."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Mallinfo
    words = mallinfo2().words
    return words[4] + words[7]  # hblkhd and uordblks


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads glibc's counters")
@pytest.mark.backends(where=lambda backend: backend.is_gpu or not backend.is_secondary)
def test_many_threads_for_a_long_time(backend):
    # The emulator is a thousand times slower.
    shapes = SHAPES[:2] if backend.is_emulated else SHAPES
    work = []
    for i, shape in enumerate(shapes):
        x = jax.numpy.asarray(data.values(shape, data.FLOATS[i % 3]))
        for op in OPS:
            compiled = (
                jax.jit(lambda x, op=op: op(x, implementation=backend.name)).lower(x).compile()
            )
            work.append((compiled, x, np.asarray(compiled(x)).tobytes()))

    def changed_results(seed, count):
        picks = (work[i] for i in np.random.default_rng(seed).integers(len(work), size=count))
        return sum(np.asarray(compiled(x)).tobytes() != first for compiled, x, first in picks)

    def soak(count):
        futures = [pool.submit(changed_results, seed, count // THREADS) for seed in range(THREADS)]
        assert sum(future.result(timeout=900) for future in futures) == 0

    # A `with` block would wait for a deadlocked thread after a failure.
    pool = concurrent.futures.ThreadPoolExecutor(THREADS)
    soak(CALLS // 10)
    before, launched = allocated_bytes(), sum(native.counts().values())
    soak(CALLS)
    assert sum(native.counts().values()) - launched >= CALLS
    # A leak of malloc's smallest block in every call would be 3 MB.
    assert allocated_bytes() - before < 2**20
    pool.shutdown()


@pytest.mark.parametrize("op", OPS)
@on_primary_backends
def test_memory_grows_in_proportion(backend, op):
    """`bench --scale 10` shows the same for time."""
    function = jax.jit(lambda x: op(x, implementation=backend.name))

    def temporary_bytes(rows):
        compiled = function.lower(jax.ShapeDtypeStruct((rows, 4096), np.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(40960) <= max(11 * temporary_bytes(4096), 40960 * 4096 * 4 / 100)
