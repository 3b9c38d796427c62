// The Metal device, which compiles kernels and runs command buffers.
#pragma once

#include <Metal/Metal.hpp>

#include <functional>
#include <mutex>
#include <string>
#include <unordered_map>

#include "csrc/gpu/launch.h"

namespace jmo::gpu::metal {

// Every path into Metal must hold an autorelease pool, because XLA's threads have none of their
// own.
inline NS::SharedPtr<NS::AutoreleasePool> autorelease_pool() {
  return NS::TransferPtr(NS::AutoreleasePool::alloc()->init());
}

// The process's GPU, with its command queue and its compiled kernels. Any thread may use it.
class Device {
 public:
  // Returns the device. Metal starts only at the first call, because a process that has started
  // Metal cannot use it in a forked child.
  static Device& get();

  MTL::Device* handle() const { return device_.get(); }

  NS::SharedPtr<MTL::Buffer> allocate(size_t bytes, MTL::ResourceOptions storage) const;

  // Each of these two functions runs one command buffer, and waits for it. `encode` must not throw,
  // because Metal aborts if an encoder is released while it is open.
  void compute(const std::function<void(MTL::ComputeCommandEncoder*)>& encode) const;
  void blit(const std::function<void(MTL::BlitCommandEncoder*)>& encode) const;

  // Returns the kernel's pipeline, and compiles it on first use. The pipeline lives as long as the
  // process.
  MTL::ComputePipelineState* pipeline(const Kernel& kernel);

 private:
  struct Compiled {
    std::mutex mutex;
    NS::SharedPtr<MTL::ComputePipelineState> pipeline;
    // Metal's compiler is another process and can fail transiently, so a failed kernel is tried
    // again. The attempts are limited, so that a call that falls back to the CPU does not pay for a
    // compilation every time.
    int attempts_left = 3;
    std::string error;
  };

  Device();
  NS::SharedPtr<MTL::ComputePipelineState> compile(const Kernel& kernel) const;

  NS::SharedPtr<MTL::Device> device_;
  NS::SharedPtr<MTL::CommandQueue> queue_;
  std::mutex mutex_;
  std::unordered_map<std::string, Compiled> compiled_;
};

}  // namespace jmo::gpu::metal
