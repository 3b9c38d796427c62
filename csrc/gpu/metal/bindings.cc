// Wraps the pages of XLA's arrays as Metal buffers, and copies the arrays that cannot be wrapped.
#include "csrc/gpu/metal/bindings.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace jmo::gpu::metal {
namespace {

constexpr uintptr_t kPageBytes = 16 * 1024;  // All Apple silicon has pages of this size.
constexpr size_t kOffsetAlignment = 16;

uintptr_t address(const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); }

// Returns whether buffer i overlaps an earlier one. MSL forbids a kernel's buffers to overlap, but
// XLA can pass one array twice, as in jvp(f, x, x).
bool repeats_an_earlier(const Buffers& buffers, size_t i) {
  const Buffer& a = buffers[i];
  return std::any_of(buffers.begin(), buffers.begin() + i, [&](const Buffer& b) {
    return b.bytes && address(a) < address(b) + b.bytes && address(b) < address(a) + a.bytes;
  });
}

// A run of whole pages, and the buffers that lie in it.
struct Span {
  uintptr_t begin;
  uintptr_t end;
  std::vector<size_t> members;
};

// Groups the buffers into spans. Buffers that share a page go into one span, because Metal does not
// track hazards between two wrappers of the same memory. A misaligned or repeated buffer is left
// out, and so will be copied.
std::vector<Span> page_spans(const Buffers& buffers) {
  std::vector<size_t> members;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].use == Buffer::kWorkspace) continue;
    const bool aligned = address(buffers[i]) % kOffsetAlignment == 0;
    if (buffers[i].bytes && aligned && !repeats_an_earlier(buffers, i)) members.push_back(i);
  }
  std::sort(members.begin(), members.end(),
            [&](size_t a, size_t b) { return address(buffers[a]) < address(buffers[b]); });
  std::vector<Span> spans;
  for (size_t i : members) {
    const uintptr_t first = address(buffers[i]);
    const uintptr_t begin = first / kPageBytes * kPageBytes;
    const uintptr_t end = (first + buffers[i].bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
    if (spans.empty() || spans.back().end <= begin) spans.push_back({begin, end, {}});
    spans.back().end = std::max(spans.back().end, end);
    spans.back().members.push_back(i);
  }
  return spans;
}

// Metal requires every parameter to be bound, whether it is used or not. Each unused parameter gets
// a few bytes of its own, ahead of the plan's workspace.
size_t unused_bytes(const Buffers& buffers) { return buffers.size() * kOffsetAlignment; }

}  // namespace

Bindings::Bindings(const Device& device, const Buffers& buffers, size_t workspace_bytes)
    : buffers_(buffers),
      workspace_(device, unused_bytes(buffers) + std::max(workspace_bytes, kOffsetAlignment)),
      bindings_(buffers.size()) {
  share_pages(device.handle());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto [use, data, bytes] = buffers[i];
    Binding& binding = bindings_[i];
    if (use == Buffer::kWorkspace) {
      binding = {workspace_.buffer(), workspace_.offset() + unused_bytes(buffers), false};
    } else if (!bytes) {
      binding = {workspace_.buffer(), workspace_.offset() + i * kOffsetAlignment, false};
    } else if (!binding.buffer) {
      binding = {device.allocate(bytes, MTL::ResourceStorageModeShared), 0, true};
      if (use == Buffer::kOperand) std::memcpy(binding.buffer->contents(), data, bytes);
    }
  }
}

void Bindings::share_pages(MTL::Device* device) {
  for (const Span& span : page_spans(buffers_)) {
    const size_t bytes = span.end - span.begin;
    if (bytes > device->maxBufferLength()) continue;
    const auto wrapper = NS::TransferPtr(device->newBuffer(
        reinterpret_cast<void*>(span.begin), bytes, MTL::ResourceStorageModeShared, nullptr));
    if (!wrapper) continue;
    for (size_t i : span.members) {
      bindings_[i] = {wrapper, address(buffers_[i]) - span.begin, false};
    }
  }
}

void Bindings::bind(MTL::ComputeCommandEncoder* encoder) const {
  for (size_t i = 0; i < bindings_.size(); ++i) {
    encoder->setBuffer(bindings_[i].buffer.get(), bindings_[i].offset, i + 1);
  }
}

void Bindings::fill_results(MTL::BlitCommandEncoder* encoder, uint8_t byte) const {
  for (size_t i = 0; i < bindings_.size(); ++i) {
    if (buffers_[i].use != Buffer::kResult) continue;
    const NS::Range range(bindings_[i].offset, buffers_[i].bytes);
    encoder->fillBuffer(bindings_[i].buffer.get(), range, byte);
  }
}

void Bindings::copy_back() const {
  for (size_t i = 0; i < bindings_.size(); ++i) {
    if (bindings_[i].copied && buffers_[i].use == Buffer::kResult) {
      std::memcpy(buffers_[i].data, bindings_[i].buffer->contents(), buffers_[i].bytes);
    }
  }
}

}  // namespace jmo::gpu::metal
