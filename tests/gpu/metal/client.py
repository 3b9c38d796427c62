"""Sends Objective-C messages straight to the mock, so that tests can break Metal's rules."""

import contextlib
import ctypes
from collections.abc import Iterator

import numpy as np

from tests.gpu.metal import mock

PAGE = 16 * 1024
SHARED, PRIVATE = 0, 2 << 4
VERSION_3_1 = (3 << 16) + 1
COMPLETED, FAILED = 4, 5


class Size(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("width", "height", "depth")]


def call(function: str, *arguments) -> int:
    """Calls one of the mock's C functions. Its result and each int argument are one word wide."""
    words = (ctypes.c_size_t(a) if isinstance(a, int) else a for a in arguments)
    pointer = mock.library()[function]
    pointer.restype = ctypes.c_size_t
    return pointer(*words)


def send(receiver: int, selector: str, *arguments) -> int:
    return call("objc_msgSend", receiver, selector.encode(), *arguments)


def new(class_name: str) -> int:
    return send(send(call("objc_lookUpClass", class_name.encode()), "alloc"), "init")


def string(text: str) -> int:
    strings = call("objc_lookUpClass", b"NSString")
    return send(strings, "stringWithCString:encoding:", text.encode(), 4)


def describe(error: int) -> str:
    return ctypes.string_at(send(send(error, "localizedDescription"), "UTF8String")).decode()


def pages(count: int) -> np.ndarray:
    memory = np.zeros((count + 1) * PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][: count * PAGE]


def kernel_text(body: str, declarations: str = "") -> str:
    """Returns a kernel named `test`. Errors place its body at line 1 of a file named `body`."""
    return f"""#include <metal_stdlib>
using namespace metal;
{declarations}
[[kernel]] void test(const device uint* in [[buffer(0)]], device uint* out [[buffer(1)]],
                     constant uint& count [[buffer(2)]], threadgroup uint* tile [[threadgroup(0)]],
                     uint i [[thread_position_in_grid]], uint t [[thread_index_in_threadgroup]],
                     uint group [[threadgroup_position_in_grid]],
                     uint threads [[threads_per_threadgroup]]) {{
#line 1 "body"
{body}
}}
"""


class Client:
    """The steps of one correct use of Metal. Every object that it creates is autoreleased."""

    def __init__(self):
        self.device = send(call("MTLCreateSystemDefaultDevice"), "autorelease")
        self.options = send(new("MTLCompileOptions"), "autorelease")
        send(self.options, "setFastMathEnabled:", 0)
        send(self.options, "setLanguageVersion:", VERSION_3_1)
        self.commands = send(self.make("newCommandQueue"), "commandBuffer")
        self.encoder = send(self.commands, "computeCommandEncoder")
        self.error = ctypes.c_size_t()

    def make(self, selector: str, *arguments) -> int:
        return send(send(self.device, selector, *arguments), "autorelease")

    def library(self, text: str) -> int:
        selector = "newLibraryWithSource:options:error:"
        return self.make(selector, string(text), self.options, ctypes.byref(self.error))

    def pipeline(self, text: str) -> int:
        library = self.library(text)
        assert library, describe(self.error.value)
        function = send(send(library, "newFunctionWithName:", string("test")), "autorelease")
        return self.make("newComputePipelineStateWithFunction:error:", function, 0)

    def buffer(self, length: int, options: int = SHARED) -> int:
        return self.make("newBufferWithLength:options:", length, options)

    def wrap(self, address: int, length: int, options: int = SHARED, deallocator: int = 0) -> int:
        selector = "newBufferWithBytesNoCopy:length:options:deallocator:"
        return self.make(selector, address, length, options, deallocator)

    def bind(self, buffer: int, index: int, offset: int = 0) -> None:
        send(self.encoder, "setBuffer:offset:atIndex:", buffer, offset, index)

    def share(self, length: int, index: int = 0) -> None:
        send(self.encoder, "setThreadgroupMemoryLength:atIndex:", length, index)

    def prepare(self, text: str, count: int) -> np.ndarray:
        """Sets up a kernel from `kernel_text`, with `count` words in each of its arrays.

        The array `in` holds 0, 1, 2 and so on. The result is a view of `out`.
        """
        send(self.encoder, "setComputePipelineState:", self.pipeline(text))
        arrays = []
        for index in range(2):
            buffer = self.buffer(4 * count)
            self.bind(buffer, index)
            words = (ctypes.c_uint32 * count).from_address(send(buffer, "contents"))
            arrays.append(np.ctypeslib.as_array(words))
        arrays[0][:] = np.arange(count)
        send(self.encoder, "setBytes:length:atIndex:", np.uint32(count).tobytes(), 4, 2)
        self.share(256)
        return arrays[1]

    def dispatch(self, groups: int, threads: int, height: int = 1) -> None:
        selector = "dispatchThreadgroups:threadsPerThreadgroup:"
        send(self.encoder, selector, Size(groups, height, 1), Size(threads, 1, 1))

    def finish(self) -> int:
        """Runs the encoded commands, and returns the command buffer's status."""
        send(self.encoder, "endEncoding")
        send(self.commands, "commit")
        send(self.commands, "waitUntilCompleted")
        return send(self.commands, "status")


@contextlib.contextmanager
def connect() -> Iterator[Client]:
    pool = new("NSAutoreleasePool")
    try:
        yield Client()
    finally:
        send(pool, "release")
