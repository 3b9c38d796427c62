#pragma once

#include "csrc/families/problem.h"

namespace jmo {

// The kernels know the scale and the lengths by their order, as operands 0 and 1 of each line.
struct SoftmaxProblem : Problem {
  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_softmax",
                     {{"input", Role::kData},
                      {"mask", Role::kBroadcast, DType::kBool, flagged},
                      {"scale", Role::kPerLine, {}, flagged},
                      {"lengths", Role::kPerRow, DType::kS32, flagged},
                      {"output", Role::kOutput},
                      {"workspace", Role::kWorkspace, DType::kU8}}};

  explicit SoftmaxProblem(const Call& call) : Problem(call, Family::kSoftmax) {}
};

// The derivatives of softmax.
struct TangentProblem : Problem {
  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_softmax_tangent",
                     {{"input", Role::kData},
                      {"tangent", Role::kData},
                      {"mask", Role::kBroadcast, DType::kBool, flagged},
                      {"scale", Role::kPerLine, {}, flagged},
                      {"lengths", Role::kPerRow, DType::kS32, flagged},
                      {"output", Role::kOutput},
                      {"workspace", Role::kWorkspace, DType::kU8}}};

  explicit TangentProblem(const Call& call) : Problem(call, Family::kTangent) {}
};

}  // namespace jmo
