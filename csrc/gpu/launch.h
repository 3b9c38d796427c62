// The interface between the GPU planners, which turn a problem into launches, and the Metal and
// CUDA runtimes, which run them. Neither side knows anything else about the other.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace jmo::gpu {

// Text whose copies share its memory. A plan may have thousands of launches of one long kernel.
class SharedText {
 public:
  SharedText(std::string text = {}) : text_(std::make_shared<const std::string>(std::move(text))) {}
  SharedText(const char* text) : SharedText(std::string(text)) {}

  const std::string& operator*() const { return *text_; }

 private:
  std::shared_ptr<const std::string> text_;
};

// One specialisation of an entry point. Every entry point takes its constants as buffer 0, and then
// the call's buffers in order, of which it may leave out the last. Its remaining arguments are the
// threadgroup memory, and the indices of the threadgroup, the SIMD group and the lane.
struct Kernel {
  // This file defines the entry point, under the name KERNEL_NAME.
  const char* file;
  // Profilers show this name.
  std::string name;
  // The file includes this text as "specialization.h".
  SharedText specialization;
  // A threadgroup has this many threads. Metal's text sees the number as KERNEL_THREADS.
  uint32_t threads;
  // A multiprocessor's registers should hold this many groups, or any number if it is 0.
  uint32_t groups_at_once;

  // Returns a cache key, which differs whenever the compiled code does.
  std::string key() const { return file + name + *specialization + std::to_string(threads); }
};

struct Launch {
  Kernel kernel;
  std::vector<unsigned char> constants;
  uint32_t groups;
  uint32_t shared_bytes;  // This size of threadgroup memory is a multiple of 16, and never zero.
};

// Metal has 31 buffer indices, and the constants take one.
inline constexpr size_t kMaxBuffers = 30;
// With the buffers' pointers, this much still fits in CUDA's 4 KiB of arguments.
inline constexpr size_t kMaxConstantBytes = 3584;

struct Plan {
  std::string_view strategy;
  // Each launch sees what the launches before it wrote.
  std::vector<Launch> launches;
  uint64_t workspace_bytes = 0;
  // If this is set, a blit or a memset writes this byte to every result.
  std::optional<uint8_t> byte;
  // This is set if the kernels rely on the layout in kernels/prelude/matrix.h.
  bool uses_matrices = false;
  // This is set if a watchdog might end the launches, were they submitted together.
  bool is_long = false;
};

struct Buffer {
  enum Use { kOperand, kResult, kWorkspace };

  Use use;
  void* data;
  size_t bytes;  // The size is zero if the call does not have this buffer.
};

using Buffers = std::vector<Buffer>;

// The most threads and threadgroup memory that the device allows one threadgroup, and what it can
// do.
struct Limits {
  uint64_t threads = 1024;
  uint64_t shared_bytes = UINT64_MAX;
  bool has_joint_products = true;  // Only Hopper has those of kernels/prelude/cuda_joint.h.
};

// Makes a plan within the limits. A runtime may call the planner again, with lower limits, once it
// has compiled a kernel and learnt that kernel's own limits.
using Planner = std::function<Plan(const Limits&)>;

}  // namespace jmo::gpu
