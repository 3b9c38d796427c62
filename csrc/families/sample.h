#pragma once

#include "csrc/families/problem.h"

namespace jmo {

struct SampleProblem : Problem {
  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_sample",
                     {{"input", Role::kInput, "*rows classes"},
                      {"settings", Role::kSetting, "*rows? words", DType::kU32},
                      {"values", Role::kResult, "*rows 2"},
                      {"positions", Role::kResult, "*rows", DType::kS32},
                      kWorkspace}};

  explicit SampleProblem(const Call& call) : Problem(call, Family::kSample) {
    if (input == DType::kF64) throw InvalidArgument("sample takes at most 32-bit floats");
    if (searches < 0 || searches > 2) throw InvalidArgument("searches must be 0, 1 or 2");
  }

  // The number of the filters top-k and top-p that a row is expected to use. It is a hint for the
  // planner, and changes no result.
  const int64_t searches = call.attribute_or<int64_t>("searches", 2);
};

}  // namespace jmo
