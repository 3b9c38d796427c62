"""Breaks each rule that the mock enforces, and checks that the mock reports it."""

import threading

import numpy as np
import pytest

from tests.gpu.metal import client, mock
from tests.gpu.metal.client import PAGE, PRIVATE, new, send

pytestmark = pytest.mark.usefixtures("metal_mock")

COPY = client.kernel_text("out[i] = in[i];")
MEMORY = client.pages(2)
START = MEMORY.ctypes.data


def assert_violates(rule):
    violations = mock.take_violations()
    assert len(violations) == 1 and rule in violations[0], violations


def test_a_lawful_run_works_and_leaks_nothing():
    with client.connect() as metal:
        metal.finish()
    before = mock.live_objects()
    with client.connect() as metal:
        metal.prepare(COPY, 64)
        metal.bind(metal.wrap(START, PAGE), 1, offset=64)
        metal.dispatch(2, 32)
        assert mock.live_objects()["MTLCommandBuffer"] == before["MTLCommandBuffer"] + 1
        assert metal.finish() == client.COMPLETED
    np.testing.assert_array_equal(MEMORY.view(np.uint32)[16:80], np.arange(64))
    assert mock.live_objects() == before


def test_dispatches_run_in_order_and_only_when_awaited():
    with client.connect() as metal:
        out = metal.prepare(client.kernel_text("out[i] = out[i] * 10 + count;"), 32)
        out[:] = 0
        for count in (1, 2, 3):
            send(metal.encoder, "setBytes:length:atIndex:", np.uint32(count).tobytes(), 4, 2)
            metal.dispatch(1, 32)
        send(metal.encoder, "endEncoding")
        send(metal.commands, "commit")
        assert out[0] == 0
        send(metal.commands, "waitUntilCompleted")
        assert (send(metal.commands, "status"), out[0]) == (client.COMPLETED, 123)


def set_bytes(metal, length):
    send(metal.encoder, "setBytes:length:atIndex:", bytes(length), length, 2)


def compile_with(metal, selector, value):
    send(metal.options, selector, value)
    metal.library(COPY)


def dead(metal):
    buffer = send(metal.device, "newBufferWithLength:options:", 16, 0)
    send(buffer, "release")
    return buffer


def divide_one_buffer(metal, output_offset):
    buffer = metal.buffer(1024)
    metal.bind(buffer, 0)
    metal.bind(buffer, 1, output_offset)


# Each key is part of a violation's message. Its function misuses an encoder that is ready to
# dispatch.
MISUSES = {
    "pointer is not aligned": lambda m: m.wrap(START + 4096, PAGE),
    "length is not whole": lambda m: m.wrap(START, 4096),
    "no-copy buffer is not shared": lambda m: m.wrap(START, PAGE, PRIVATE),
    "would free memory": lambda m: m.wrap(START, PAGE, deallocator=8),
    "exceeds maxBufferLength": lambda m: m.buffer(send(m.device, "maxBufferLength") + 1),
    "buffer is empty": lambda m: m.buffer(0),
    "is untracked": lambda m: m.buffer(16, 1 << 8),
    "private buffer's contents": lambda m: send(m.buffer(16, PRIVATE), "contents"),
    "fast math is on": lambda m: compile_with(m, "setFastMathEnabled:", 1),
    "fast math": lambda m: compile_with(m, "setMathMode:", 1),
    "math is on": lambda m: compile_with(m, "setMathFloatingPointFunctions:", 0),
    "not pinned": lambda m: compile_with(m, "setLanguageVersion:", 3 << 16),
    "invalid MSL": lambda m: m.library(client.kernel_text("double d;")),
    "nil function": lambda m: m.make("newComputePipelineStateWithFunction:error:", 0, 0),
    "pipeline is nil": lambda m: send(m.encoder, "setComputePipelineState:", 0),
    "buffer is nil or deallocated": lambda m: m.bind(dead(m), 0),
    "sent to a deallocated object": lambda m: send(dead(m), "length"),
    "does not recognise": lambda m: send(m.device, "newHeapWithDescriptor:", 0),
    "beyond an NSArray": lambda m: send(
        send(client.call("MTLCopyAllDevices"), "autorelease"), "objectAtIndex:", 1
    ),
    "beyond the argument table": lambda m: m.bind(m.buffer(16), 31),
    "offset is beyond": lambda m: m.bind(m.buffer(16), 0, offset=16),
    "more than 4 KiB": lambda m: set_bytes(m, 4097),
    "no multiple of 16": lambda m: m.share(24),
    "while another is open": lambda m: send(m.commands, "computeCommandEncoder"),
    "never ends": lambda m: send(m.commands, "waitUntilCompleted"),
    "dispatch is empty": lambda m: m.dispatch(0, 32),
    "2^32 threads": lambda m: m.dispatch(1 << 27, 32),
    "one-dimensional": lambda m: m.dispatch(1, 32, height=2),
    "whole SIMD groups": lambda m: m.dispatch(1, 48),
    # The mock reports the remaining misuses only at the next dispatch.
    "exceeds 32 KiB": lambda m: m.share(32 * 1024, index=1),
    "tile has no threadgroup memory": lambda m: m.share(0),
    "in is bound at a misaligned": lambda m: m.bind(m.buffer(1024), 0, offset=2),
    "count is bound at a misaligned": lambda m: m.bind(m.buffer(1024), 2, offset=16),
    "count is larger than": lambda m: set_bytes(m, 2),
    "share a page": lambda m: [m.bind(m.wrap(START, PAGE), index) for index in (3, 4)],
    "in aliases another": lambda m: divide_one_buffer(m, 0),
    "offset 64 of in, which has 64": lambda m: divide_one_buffer(m, 64),
}


@pytest.mark.parametrize("rule", MISUSES)
def test_misuse(rule):
    with client.connect() as metal:
        metal.prepare(client.kernel_text("out[i] = in[16];"), 32)
        MISUSES[rule](metal)
        metal.dispatch(1, 32)
        metal.finish()
    assert_violates(rule)


END, COMMIT, WAIT, STATUS = "endEncoding", "commit", "waitUntilCompleted", "status"
ORDERS = {
    "released without endEncoding": [],
    "used after endEncoding": [END, END],
    "with an encoder open": [COMMIT, END, WAIT, STATUS],
    "committed twice": [END, COMMIT, COMMIT, WAIT, STATUS],
    "made after commit": [END, COMMIT, WAIT, STATUS, "computeCommandEncoder"],
    "nothing waits": [END, COMMIT],
    "nothing checks": [END, COMMIT, STATUS, WAIT],
}


@pytest.mark.parametrize("rule", ORDERS)
def test_order(rule):
    with client.connect() as metal:
        for selector in ORDERS[rule]:
            send(metal.encoder if selector == END else metal.commands, selector)
    assert_violates(rule)


@pytest.mark.parametrize("rule", ["has no pipeline", "in has no buffer"])
def test_unprepared_dispatch(rule):
    with client.connect() as metal:
        if rule != "has no pipeline":
            send(metal.encoder, "setComputePipelineState:", metal.pipeline(COPY))
        metal.dispatch(1, 32)
        assert metal.finish() == client.FAILED
    assert_violates(rule)


def test_a_private_buffer_is_unwritten_again_in_the_next_call():
    def copy(source=None, target=None):
        with client.connect() as metal:
            metal.prepare(COPY, 32)
            metal.bind(source or target, 0 if source else 1)
            metal.dispatch(1, 32)
            return metal.finish()

    with client.connect() as owner:
        workspace = owner.buffer(128, client.PRIVATE)
        assert copy(target=workspace) == copy(source=workspace) == client.COMPLETED
        mock.library().metal_mock_start_call()
        assert copy(source=workspace) == client.FAILED
        owner.finish()
    assert_violates("unwritten memory")


def test_thread_limit():
    with mock.settings(max_threads=768), client.connect() as metal:
        metal.prepare(COPY, 1024)
        metal.dispatch(1, 768)
        metal.dispatch(1, 800)
        metal.finish()
    assert_violates("maxTotalThreadsPerThreadgroup")


def test_a_kernel_may_lower_its_thread_limit():
    text = COPY.replace("[[kernel]]", "[[kernel, max_total_threads_per_threadgroup(64)]]")
    with client.connect() as metal:
        assert send(metal.pipeline(text), "maxTotalThreadsPerThreadgroup") == 64
        metal.finish()


def test_math_mode_is_absent_from_macos_14():
    with mock.settings(macos_version=14), client.connect() as metal:
        send(metal.options, "setMathMode:", 0)
        metal.finish()
    assert_violates("needs macOS 15")


def test_invalid_text_gives_an_error_and_a_wrong_name_nil():
    with client.connect() as metal:
        assert not metal.library(client.kernel_text("float* p;"))
        assert "body:1: error: 'float *' needs" in client.describe(metal.error.value)
        assert not send(metal.library(COPY), "newFunctionWithName:", client.string("other"))
        metal.finish()
    assert_violates("invalid MSL")


def test_each_thread_needs_a_pool():
    with client.connect() as metal:
        thread = threading.Thread(target=lambda: send(client.string("text"), "release"))
        thread.start()
        thread.join()
        metal.finish()
    assert_violates("no pool in place")


def test_pools_nest():
    outer, inner = new("NSAutoreleasePool"), new("NSAutoreleasePool")
    send(outer, "release")
    send(inner, "release")
    assert_violates("out of order")


def test_an_autoreleased_object_is_not_the_callers_to_release():
    with client.connect() as metal:
        send(client.string("text"), "release")
        metal.finish()
    assert_violates("released once too often")
