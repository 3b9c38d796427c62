#pragma once

#include <memory>

#include "csrc/cpu/runtime.h"
#include "csrc/families/op.h"
#include "csrc/gpu/launch.h"
#include "csrc/gpu/plan/tuning.h"

namespace jmo {

// A checked call of any family, with the functions that plan it for each kind of device.
struct Work {
  const Call& call;
  Op op;
  uint64_t bytes;  // The main array's size. If it is 0, there is nothing to plan or run.
  bool has_gpu_kernel;
  std::function<uint64_t()> metal_size;  // See metal_sizes.h.
  std::function<gpu::Plan(const gpu::Tuning&)> plan_for_gpu;
  std::function<cpu::Job()> plan_for_cpu;
  std::shared_ptr<const void> problem;  // The functions above refer to this.

  std::string_view implementation() const {
    return call.attribute<std::string_view>("implementation");
  }

  // Gives the call's arrays, as a GPU's runtime takes them.
  gpu::Buffers buffers() const;

  // Both throw InvalidArgument if the call has no GPU kernel. The second plans for the alignment
  // and the workspace that XLA has given the call.
  gpu::Planner planner(gpu::Maker maker, bool aligned = true,
                       uint64_t workspace_bytes = UINT64_MAX) const;
  gpu::Planner cuda_planner() const;
};

}  // namespace jmo
