// Scratch memory for Metal's kernels. Its private buffers are kept between calls, because Metal
// takes time to allocate and zero a buffer.
#pragma once

#include <Metal/Metal.hpp>

#include "csrc/gpu/metal/device.h"

namespace jmo::gpu::metal {

// Private GPU memory that one call has to itself. It starts with whatever an earlier call left
// there. Destroying the Workspace frees the memory for another call, so the GPU must have finished
// with it by then.
class Workspace {
 public:
  Workspace(const Device& device, size_t bytes);
  Workspace(const Workspace&) = delete;
  ~Workspace();

  const NS::SharedPtr<MTL::Buffer>& buffer() const { return buffer_; }

  // Returns where the memory starts in the buffer, which is a multiple of 16. The memory lies at
  // the end of the buffer, so that Metal's validation still catches a kernel that overruns it.
  size_t offset() const { return offset_; }

 private:
  NS::SharedPtr<MTL::Buffer> buffer_;
  size_t offset_;
};

}  // namespace jmo::gpu::metal
