#pragma once

#include "csrc/families/problem.h"

namespace jmo {

struct TopKProblem : Problem {
  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_top_k",
                     {{"input", Role::kInput, "*rows length"},
                      {"values", Role::kResult, "*rows k"},
                      {"positions", Role::kResult, "*rows k", DType::kS32},
                      kWorkspace}};

  // One threadgroup sorts a row's results. With more than these, it could outlast a watchdog.
  static constexpr uint64_t kMostOnGpu = 1 << 15;

  explicit TopKProblem(const Call& call) : Problem(call, Family::kTopK) {
    if (axes.size() != 1 || axes[0] + size_t{1} != main.shape.size()) {
      throw InvalidArgument("top_k needs the last axis to be the only one");
    }
    if (k < 1 || k > geometry.line_length()) {
      throw InvalidArgument("top_k gives from one entry of a row to all of them");
    }
  }

  // On a GPU, an entry's key and its position must fit 64 bits together.
  bool has_gpu_kernel() const { return info(input).bytes <= 4 && k <= kMostOnGpu; }

  uint64_t workspace_allowance() const { return std::max<uint64_t>(bytes() / 10, kMiB); }

  const uint64_t k = call["values"].shape.back();
};

}  // namespace jmo
