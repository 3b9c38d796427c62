#include "tests/gpu/metal/mock/buffer.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string>
#include <utility>

#include "tests/gpu/metal/mock/control.h"

namespace metal_mock {
namespace {

constexpr size_t kPageBytes = 16 << 10;
constexpr size_t kStorageShared = 0, kStoragePrivate = 2 << 4;

thread_local std::vector<HostArray> host_arrays;
thread_local uint64_t current_call = 0;

bool check_length(size_t length) {
  return require(length > 0, "a buffer is empty") &&
         require(length <= settings().max_buffer_length, "a buffer exceeds maxBufferLength");
}

}  // namespace

void set_host_arrays(std::vector<HostArray> arrays) {
  static std::atomic<uint64_t> calls = 0;
  current_call = ++calls;
  host_arrays = std::move(arrays);
}

const Class Buffer::kClass = {
    "MTLBuffer", {method<&Buffer::length>("length"), method<&Buffer::contents>("contents")}};
const Class Buffer::kPrivateClass = {"private MTLBuffer", kClass.methods};

Buffer::Buffer(const Class& type, size_t length)
    : Object(type),
      storage_(length / sizeof(Block) + 1),
      data_(reinterpret_cast<uint8_t*>(storage_.data())),
      length_(length) {
  std::memset(data_, emulator::kPoison, length);
}

Buffer* Buffer::allocate(size_t length, size_t options) {
  const bool known = require(options == kStorageShared || options == kStoragePrivate,
                             "a buffer is neither shared nor private, or is untracked");
  if (!known || !check_length(length) || settings().fail_allocation) return nullptr;
  auto* buffer = new Buffer(options == kStoragePrivate ? kPrivateClass : kClass, length);
  if (buffer->is_private()) buffer->written_.resize(length);
  return buffer;
}

Buffer* Buffer::wrap(void* pointer, size_t length, size_t options, const void* deallocator) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const bool valid =
      require(address % kPageBytes == 0, "a no-copy pointer is not aligned to a 16 KiB page") &&
      require(length % kPageBytes == 0, "a no-copy length is not whole 16 KiB pages") &&
      require(options == kStorageShared, "a no-copy buffer is not shared, or is untracked") &&
      require(!deallocator, "a no-copy buffer would free memory that XLA owns") &&
      check_length(length);
  if (!valid || settings().fail_no_copy) return nullptr;
  return new Buffer(static_cast<uint8_t*>(pointer), length);
}

Buffer* Buffer::holding(const void* bytes, size_t length) {
  auto* buffer = new Buffer(kClass, length);
  std::memcpy(buffer->data_, bytes, length);
  return buffer;
}

// Metal returns null for a private buffer. The mock records the violation but returns the memory,
// so that the test does not crash.
void* Buffer::contents() {
  require(!is_private(), "the host asks for a private buffer's contents");
  return data_;
}

bool Buffer::shares_a_page_with(const Buffer& other) const {
  return is_no_copy() && other.is_no_copy() && data_ < other.data_ + other.length_ &&
         other.data_ < data_ + length_;
}

emulator::Span Buffer::span(size_t offset) {
  if (is_private() && std::exchange(last_call_, current_call) != current_call) {
    std::memset(data_, emulator::kPoison, length_);
    std::memset(written_.data(), false, length_);
  }
  emulator::Span span{data_ + offset, length_ - offset, is_private() ? &written_[offset] : nullptr};
  if (!is_no_copy() || host_arrays.empty()) return span;
  size_t owned = 0;
  for (const HostArray& array : host_arrays) {
    if (array.data <= span.data && span.data < array.data + array.bytes) {
      owned = std::max<size_t>(owned, array.data + array.bytes - span.data);
    }
  }
  span.size = std::min(span.size, owned);
  return span;
}

}  // namespace metal_mock
