// Gives a call's arrays to Metal as buffers.
#pragma once

#include <Metal/Metal.hpp>

#include <vector>

#include "csrc/gpu/launch.h"
#include "csrc/gpu/metal/device.h"
#include "csrc/gpu/metal/workspaces.h"

namespace jmo::gpu::metal {

// The buffers of one call, as Metal sees them. They share XLA's memory where Metal allows it, and
// are copies otherwise. They are never kept for a later call, because XLA frees memory and reuses
// its addresses.
class Bindings {
 public:
  Bindings(const Device& device, const Buffers& buffers, size_t workspace_bytes);

  void bind(MTL::ComputeCommandEncoder* encoder) const;
  void fill_results(MTL::BlitCommandEncoder* encoder, uint8_t byte) const;

  // Copies back the results that could not be written in place. The GPU must have finished.
  void copy_back() const;

 private:
  struct Binding {
    NS::SharedPtr<MTL::Buffer> buffer;
    size_t offset = 0;
    bool copied = false;
  };

  void share_pages(MTL::Device* device);

  const Buffers& buffers_;
  const Workspace workspace_;
  std::vector<Binding> bindings_;
};

}  // namespace jmo::gpu::metal
