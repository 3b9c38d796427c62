#include "csrc/metal/bindings.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace jmo::metal {
namespace {

constexpr uintptr_t kPageBytes = 16 * 1024;  // on all Apple silicon
constexpr size_t kOffsetAlignment = 16;

bool is_result(size_t slot) { return slot == kOutput || slot == kIndex; }

uintptr_t address(const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); }

// MSL forbids a kernel's buffers to overlap, and XLA passes one array twice for, say, jvp(f, x, x).
bool repeats_an_earlier(const Buffers& buffers, size_t slot) {
  const Buffer& a = buffers[slot];
  return std::any_of(buffers.begin(), buffers.begin() + slot, [&](const Buffer& b) {
    return b.bytes && address(a) < address(b) + b.bytes && address(b) < address(a) + a.bytes;
  });
}

// Whole pages, and the buffers that lie in them.
struct Span {
  uintptr_t begin;
  uintptr_t end;
  std::vector<size_t> slots;
};

// Buffers that share a page go into one span: Metal does not track hazards between two wrappers of
// the same memory. A misaligned or repeated buffer is left out, and so is copied.
std::vector<Span> page_spans(const Buffers& buffers) {
  std::vector<size_t> slots;
  for (size_t slot = 0; slot < kWorkspace; ++slot) {
    const bool aligned = address(buffers[slot]) % kOffsetAlignment == 0;
    if (buffers[slot].bytes && aligned && !repeats_an_earlier(buffers, slot)) slots.push_back(slot);
  }
  std::sort(slots.begin(), slots.end(),
            [&](size_t a, size_t b) { return address(buffers[a]) < address(buffers[b]); });
  std::vector<Span> spans;
  for (size_t slot : slots) {
    const uintptr_t first = address(buffers[slot]);
    const uintptr_t begin = first / kPageBytes * kPageBytes;
    const uintptr_t end = (first + buffers[slot].bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
    if (spans.empty() || spans.back().end <= begin) spans.push_back({begin, end, {}});
    spans.back().end = std::max(spans.back().end, end);
    spans.back().slots.push_back(slot);
  }
  return spans;
}

}  // namespace

Bindings::Bindings(MTL::Device* device, const Buffers& buffers, size_t workspace_bytes)
    : device_(device), buffers_(buffers) {
  share_pages();
  for (size_t slot = 0; slot < kWorkspace; ++slot) {
    const Buffer& host = buffers[slot];
    Binding& binding = bindings_[slot];
    if (!host.bytes || binding.buffer) continue;
    binding = {allocate(host.bytes, MTL::ResourceStorageModeShared), 0, true};
    if (!is_result(slot)) std::memcpy(binding.buffer->contents(), host.data, host.bytes);
  }

  // Metal wants every parameter bound, used or not. The unused ones each get a few bytes of their
  // own, ahead of the workspace.
  const auto spare =
      allocate(kWorkspace * kOffsetAlignment + std::max(workspace_bytes, kOffsetAlignment),
               MTL::ResourceStorageModePrivate);
  for (size_t slot = 0; slot < kSlotCount; ++slot) {
    if (!bindings_[slot].buffer) bindings_[slot] = {spare, slot * kOffsetAlignment, false};
  }
}

void Bindings::share_pages() {
  for (const Span& span : page_spans(buffers_)) {
    const size_t bytes = span.end - span.begin;
    if (bytes > device_->maxBufferLength()) continue;
    const auto wrapper = NS::TransferPtr(device_->newBuffer(
        reinterpret_cast<void*>(span.begin), bytes, MTL::ResourceStorageModeShared, nullptr));
    if (!wrapper) continue;
    for (size_t slot : span.slots) {
      bindings_[slot] = {wrapper, address(buffers_[slot]) - span.begin, false};
    }
  }
}

NS::SharedPtr<MTL::Buffer> Bindings::allocate(size_t bytes, MTL::ResourceOptions storage) const {
  const std::string size = std::to_string(bytes) + " bytes";
  if (bytes > device_->maxBufferLength()) {
    throw std::runtime_error("an array of " + size + " exceeds this GPU's maxBufferLength of " +
                             std::to_string(device_->maxBufferLength()));
  }
  auto buffer = NS::TransferPtr(device_->newBuffer(bytes, storage));
  if (!buffer) throw std::runtime_error("Metal could not allocate " + size);
  return buffer;
}

void Bindings::bind(MTL::ComputeCommandEncoder* encoder) const {
  for (size_t slot = 0; slot < kSlotCount; ++slot) {
    encoder->setBuffer(bindings_[slot].buffer.get(), bindings_[slot].offset, slot);
  }
}

void Bindings::fill_output(MTL::BlitCommandEncoder* encoder, uint8_t byte) const {
  const Binding& output = bindings_[kOutput];
  encoder->fillBuffer(output.buffer.get(), NS::Range(output.offset, buffers_[kOutput].bytes), byte);
}

void Bindings::copy_back() const {
  for (size_t slot = 0; slot < kSlotCount; ++slot) {
    if (bindings_[slot].copied && is_result(slot)) {
      std::memcpy(buffers_[slot].data, bindings_[slot].buffer->contents(), buffers_[slot].bytes);
    }
  }
}

}  // namespace jmo::metal
