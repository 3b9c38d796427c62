#pragma once

#include "csrc/families/problem.h"

namespace jmo {

struct TopKProblem : Problem {
  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_top_k",
                     {{"input", Role::kData},
                      {"values", Role::kSelected},
                      {"positions", Role::kSelected, DType::kS32},
                      {"workspace", Role::kWorkspace, DType::kU8}}};

  // One group sorts a row's results, and with more it could outlast a watchdog.
  static constexpr uint64_t kMostOnGpu = 1 << 15;

  explicit TopKProblem(const Call& call) : Problem(call, Family::kTopK) {
    if (axes.size() != 1 || axes[0] + size_t{1} != main.shape.size()) {
      throw InvalidArgument("top_k needs the last axis to be the only one");
    }
    if (main.shape.back() > int64_t{1} << 31) {
      throw InvalidArgument("the positions along the last axis do not fit int32");
    }
    const Argument& values = call["values"];
    Shape shape = main.shape;
    if (!values.shape.empty()) shape.back() = values.shape.back();
    values.expect(input);
    values.expect(shape);
    call["positions"].expect(shape);
    if (shape.back() < 1 || shape.back() > main.shape.back()) {
      throw InvalidArgument("top_k gives from one entry of a row to all of them");
    }
    k = shape.back();
  }

  // A key and a position share 64 bits there.
  bool has_gpu_kernel() const { return info(input).bytes <= 4 && k <= kMostOnGpu; }

  uint64_t workspace_allowance() const { return std::max<uint64_t>(bytes() / 10, kMiB); }

  uint64_t k = 0;
};

}  // namespace jmo
