#pragma once

#include "csrc/families/problem.h"

namespace jmo {

// The kernels know the scale and the lengths by their order, as settings 0 and 1 of each line.
struct SoftmaxProblem : Problem {
  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_softmax",
                     {{"input", Role::kInput, "*array"},
                      {"mask", Role::kInput, "*array?", DType::kBool, flagged},
                      {"scale", Role::kSetting, "*outer? *inner=1", {}, flagged},
                      {"lengths", Role::kSetting, "*outer? 1", DType::kS32, flagged},
                      {"output", Role::kResult, "*array"},
                      kWorkspace}};

  explicit SoftmaxProblem(const Call& call, Family family = Family::kSoftmax)
      : Problem(call, family) {
    if (call["lengths"] && (axes.size() != 1 || axes[0] + size_t{1} != main.shape.size())) {
      throw InvalidArgument("the lengths need the last axis to be the only one reduced");
    }
  }
};

// The derivatives of softmax, which read a tangent besides the input.
struct TangentProblem : SoftmaxProblem {
  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_softmax_tangent",
                     {{"input", Role::kInput, "*array"},
                      {"tangent", Role::kInput, "*array"},
                      {"mask", Role::kInput, "*array?", DType::kBool, flagged},
                      {"scale", Role::kSetting, "*outer? *inner=1", {}, flagged},
                      {"lengths", Role::kSetting, "*outer? 1", DType::kS32, flagged},
                      {"output", Role::kResult, "*array"},
                      kWorkspace}};

  explicit TangentProblem(const Call& call) : SoftmaxProblem(call, Family::kTangent) {}
};

}  // namespace jmo
