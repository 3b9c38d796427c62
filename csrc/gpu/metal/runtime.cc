#include "csrc/gpu/metal/runtime.h"

#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "csrc/core/counters.h"
#include "csrc/gpu/metal/bindings.h"
#include "csrc/gpu/metal/device.h"

namespace jmo::gpu::metal {
namespace {

static_assert(kMaxConstantBytes <= 4096, "setBytes takes no more");

struct CompiledPlan {
  Plan plan;
  std::vector<MTL::ComputePipelineState*> pipelines;  // one for each launch
};

// Shader validation is reported to double a kernel's threadgroup memory.
uint64_t shared_bytes_taken(const Launch& launch, const MTL::ComputePipelineState& pipeline) {
  static const char* const setting = std::getenv("MTL_SHADER_VALIDATION");
  const bool validates = setting && std::string_view(setting) != "0";
  return pipeline.staticThreadgroupMemoryLength() + launch.shared_bytes * (validates ? 2 : 1);
}

// A pipeline's limits are known only once it is compiled, so a plan may need making again. Smaller
// groups also take less threadgroup memory.
CompiledPlan compile_plan(Device& device, const Planner& planner) {
  Limits limits;
  limits.shared_bytes = device.handle()->maxThreadgroupMemoryLength();
  while (limits.threads >= 32) {
    CompiledPlan compiled{planner(limits), {}};
    for (const Launch& launch : compiled.plan.launches) {
      MTL::ComputePipelineState* pipeline = device.pipeline(launch.kernel);
      if (launch.kernel.threads > pipeline->maxTotalThreadsPerThreadgroup() ||
          shared_bytes_taken(launch, *pipeline) > limits.shared_bytes) {
        while (limits.threads >= launch.kernel.threads) limits.threads /= 2;
        break;
      }
      compiled.pipelines.push_back(pipeline);
    }
    if (compiled.pipelines.size() == compiled.plan.launches.size()) return compiled;
  }
  throw std::runtime_error("this GPU cannot run the kernel in groups of even 32 threads");
}

template <typename Object>
Object* created(Object* object) {
  if (!object) throw std::runtime_error("Metal could not create a command buffer");
  return object;
}

// In these two, nothing may throw while the encoder is open: Metal aborts if it is released so.

void encode_fill(MTL::CommandBuffer* commands, const Bindings& bindings, uint8_t byte) {
  MTL::BlitCommandEncoder* encoder = created(commands->blitCommandEncoder());
  bindings.fill_results(encoder, byte);
  encoder->endEncoding();
}

void encode_launches(MTL::CommandBuffer* commands, const Bindings& bindings,
                     const CompiledPlan& compiled) {
  MTL::ComputeCommandEncoder* encoder = created(commands->computeCommandEncoder());
  bindings.bind(encoder);
  // The encoder is serial, so each dispatch sees what the one before wrote.
  for (size_t i = 0; i < compiled.plan.launches.size(); ++i) {
    const Launch& launch = compiled.plan.launches[i];
    encoder->setComputePipelineState(compiled.pipelines[i]);
    encoder->setBytes(launch.constants.data(), launch.constants.size(), 0);
    encoder->setThreadgroupMemoryLength(launch.shared_bytes, 0);
    encoder->dispatchThreadgroups(MTL::Size(launch.groups, 1, 1),
                                  MTL::Size(launch.kernel.threads, 1, 1));
  }
  encoder->endEncoding();
}

}  // namespace

bool is_built() { return true; }

std::string device_name() {
  const auto pool = autorelease_pool();
  const char* name = Device::get().handle()->name()->utf8String();
  return name ? name : "unnamed GPU";
}

void run(const Planner& planner, const Buffers& buffers) {
  const auto pool = autorelease_pool();
  Device& device = Device::get();
  const CompiledPlan compiled = compile_plan(device, planner);
  const Bindings bindings(device.handle(), buffers, compiled.plan.workspace_bytes);

  MTL::CommandBuffer* commands = created(device.queue()->commandBuffer());
  if (compiled.plan.byte) {
    encode_fill(commands, bindings, *compiled.plan.byte);
  } else {
    encode_launches(commands, bindings, compiled);
  }
  commands->commit();
  commands->waitUntilCompleted();
  if (commands->status() != MTL::CommandBufferStatusCompleted) {
    throw std::runtime_error("a Metal command buffer failed: " + describe(commands->error()));
  }
  bindings.copy_back();
  count("metal", compiled.plan.strategy);
}

}  // namespace jmo::gpu::metal
