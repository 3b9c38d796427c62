#pragma once

#include "csrc/families/problem.h"

namespace jmo {

struct SampleProblem : Problem {
  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_sample",
                     {{"input", Role::kData},
                      {"settings", Role::kFields, DType::kU32},
                      {"values", Role::kReduced},
                      {"positions", Role::kPositions, DType::kS32},
                      {"workspace", Role::kWorkspace, DType::kU8}}};

  explicit SampleProblem(const Call& call) : Problem(call, Family::kSample) {
    if (input == DType::kF64) throw InvalidArgument("sample takes at most 32-bit floats");
    if (searches < 0 || searches > 2) throw InvalidArgument("searches must be 0, 1 or 2");
  }

  // How many of top-k and top-p a row is expected to use. It changes no result.
  const int64_t searches = call.attribute_or<int64_t>("searches", 2);
};

}  // namespace jmo
