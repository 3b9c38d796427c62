#include "csrc/ffi/work.h"

namespace jmo {

gpu::Planner Work::planner(gpu::Maker maker, bool aligned, uint64_t workspace_bytes) const {
  if (!has_gpu_kernel) {
    const bool selects = op == Op::kTopK || op == Op::kPairwiseTopK;
    throw InvalidArgument(selects ? "top_k has no GPU kernel for 64 bits, or for such a k"
                                  : "there is no GPU kernel for float64");
  }
  return [=](const gpu::Limits& limits) {
    gpu::Tuning tuning = gpu::tuning_for(maker, limits);
    tuning.aligned = aligned;
    tuning.workspace_bytes = workspace_bytes;
    return plan_for_gpu(tuning);
  };
}

gpu::Buffers Work::buffers() const {
  gpu::Buffers buffers;
  for (const Argument& argument : call.arguments) {
    const Role role = argument.declared->role;
    const auto use = role == Role::kWorkspace ? gpu::Buffer::kWorkspace
                     : is_result(role)        ? gpu::Buffer::kResult
                                              : gpu::Buffer::kOperand;
    buffers.push_back({use, argument.data, argument.bytes()});
  }
  return buffers;
}

gpu::Planner Work::cuda_planner() const {
  bool aligned = true;
  uint64_t workspace_bytes = 0;
  for (const Argument& argument : call.arguments) {
    if (!argument || argument.declared->role == Role::kSetting) continue;
    const bool holds_packs = reinterpret_cast<uintptr_t>(argument.data) % 16 == 0;
    if (argument.declared->role != Role::kWorkspace) {
      aligned &= holds_packs;
    } else if (holds_packs) {
      workspace_bytes = argument.bytes();
    }
  }
  return planner(gpu::Maker::kNvidia, aligned, workspace_bytes);
}

}  // namespace jmo
