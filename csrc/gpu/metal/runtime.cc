// Fits a plan to the limits of its compiled kernels, and runs it on Metal.
#include "csrc/gpu/metal/runtime.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "csrc/core/counters.h"
#include "csrc/gpu/metal/bindings.h"
#include "csrc/gpu/metal/device.h"
#include "csrc/gpu/metal/matrices.h"

namespace jmo::gpu::metal {
namespace {

static_assert(kMaxConstantBytes <= 4096, "setBytes takes no more");

struct CompiledPlan {
  Plan plan;
  std::vector<MTL::ComputePipelineState*> pipelines;  // There is one pipeline for each launch.
};

// Returns the threadgroup memory that a launch may ask for, beside the pipeline's static memory.
// Metal's shader validation is reported to double what a kernel uses.
uint64_t shared_room(const Device& device, uint64_t static_bytes) {
  static const char* const setting = std::getenv("MTL_SHADER_VALIDATION");
  const bool validates = setting && std::string_view(setting) != "0";
  const uint64_t all = device.handle()->maxThreadgroupMemoryLength();
  return (all - std::min(all, static_bytes)) / (validates ? 2 : 1);
}

// Makes a plan and compiles its kernels. A pipeline's limits are known only once it is compiled, so
// the plan may have to be made again within them.
CompiledPlan compile_plan(Device& device, const Planner& planner) {
  Limits limits;
  limits.shared_bytes = shared_room(device, 0);
  while (limits.threads >= 32) {
    CompiledPlan compiled{planner(limits), {}};
    if (compiled.plan.uses_matrices) require_matrices(device);
    for (const Launch& launch : compiled.plan.launches) {
      MTL::ComputePipelineState* pipeline = device.pipeline(launch.kernel);
      const uint64_t room = shared_room(device, pipeline->staticThreadgroupMemoryLength());
      const bool cramped = launch.shared_bytes > room;
      if (cramped && room < limits.shared_bytes) {
        limits.shared_bytes = room;
        break;
      }
      // If the planner already knew how much memory there was, only smaller groups can take less.
      if (cramped || launch.kernel.threads > pipeline->maxTotalThreadsPerThreadgroup()) {
        while (limits.threads >= launch.kernel.threads) limits.threads /= 2;
        break;
      }
      compiled.pipelines.push_back(pipeline);
    }
    if (compiled.pipelines.size() == compiled.plan.launches.size()) return compiled;
  }
  throw std::runtime_error("this GPU cannot run the kernel in groups of even 32 threads");
}

// An encoder is serial, so each dispatch sees what the one before it wrote. The watchdog of macOS
// times whole command buffers, so a long plan takes one command buffer for each launch.
void run_launches(const Device& device, const Bindings& bindings, const CompiledPlan& compiled) {
  const std::vector<Launch>& launches = compiled.plan.launches;
  const size_t together = compiled.plan.is_long ? 1 : launches.size();
  for (size_t first = 0; first < launches.size(); first += together) {
    device.compute([&](MTL::ComputeCommandEncoder* encoder) {
      bindings.bind(encoder);
      for (size_t i = first; i < first + together; ++i) {
        const Launch& launch = launches[i];
        encoder->setComputePipelineState(compiled.pipelines[i]);
        encoder->setBytes(launch.constants.data(), launch.constants.size(), 0);
        encoder->setThreadgroupMemoryLength(launch.shared_bytes, 0);
        encoder->dispatchThreadgroups(MTL::Size(launch.groups, 1, 1),
                                      MTL::Size(launch.kernel.threads, 1, 1));
      }
    });
  }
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
  const Bindings bindings(device, buffers, compiled.plan.workspace_bytes);
  if (const auto byte = compiled.plan.byte) {
    device.blit([&](MTL::BlitCommandEncoder* encoder) { bindings.fill_results(encoder, *byte); });
  } else {
    run_launches(device, bindings, compiled);
  }
  bindings.copy_back();
  count("metal", compiled.plan.strategy);
}

}  // namespace jmo::gpu::metal
