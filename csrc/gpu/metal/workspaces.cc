// The pool of private buffers from which workspaces are taken.
#include "csrc/gpu/metal/workspaces.h"

#include <algorithm>
#include <list>
#include <mutex>

namespace jmo::gpu::metal {
namespace {

constexpr size_t kSmallestBytes = 4096;
constexpr size_t kMostIdleBytes = 64 << 20;
constexpr size_t kMostIdleBuffers = 16;

// Holds the buffers that no call is using.
class IdleBuffers {
 public:
  using Pointer = NS::SharedPtr<MTL::Buffer>;

  // Removes and returns the smallest buffer that has at least `bytes` bytes, or null if there is
  // none.
  Pointer take(size_t bytes) {
    std::lock_guard lock(mutex_);
    auto best = buffers_.end();
    for (auto each = buffers_.begin(); each != buffers_.end(); ++each) {
      const size_t length = (*each)->length();
      if (length >= bytes && (best == buffers_.end() || length <= (*best)->length())) best = each;
    }
    return best == buffers_.end() ? Pointer() : remove(best);
  }

  // Keeps a buffer for later. To make room, this releases the buffers that have been idle for
  // longest.
  void add(const Pointer& buffer) {
    if (buffer->length() > kMostIdleBytes) return;
    std::lock_guard lock(mutex_);
    buffers_.push_back(buffer);
    bytes_ += buffer->length();
    while (bytes_ > kMostIdleBytes || buffers_.size() > kMostIdleBuffers) remove(buffers_.begin());
  }

 private:
  Pointer remove(std::list<Pointer>::iterator place) {
    const Pointer buffer = *place;
    bytes_ -= buffer->length();
    buffers_.erase(place);
    return buffer;
  }

  std::mutex mutex_;
  std::list<Pointer> buffers_;
  size_t bytes_ = 0;
};

// The pool is never destroyed, because XLA's threads may still run a handler while the process
// exits.
IdleBuffers& idle_buffers() {
  static auto* instance = new IdleBuffers;
  return *instance;
}

// Rounds up the size of a buffer that is small enough to be kept, so that calls which grow slowly
// seldom need another.
size_t length_for(size_t bytes) {
  size_t length = kSmallestBytes;
  while (length < bytes && length < kMostIdleBytes) length *= 2;
  return std::max(length, bytes);
}

}  // namespace

Workspace::Workspace(const Device& device, size_t bytes) : buffer_(idle_buffers().take(bytes)) {
  if (!buffer_) buffer_ = device.allocate(length_for(bytes), MTL::ResourceStorageModePrivate);
  offset_ = (buffer_->length() - bytes) / 16 * 16;
}

Workspace::~Workspace() { idle_buffers().add(buffer_); }

}  // namespace jmo::gpu::metal
