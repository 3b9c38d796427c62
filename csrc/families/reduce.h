#pragma once

#include "csrc/families/problem.h"

namespace jmo {

struct ReduceProblem : Problem {
  static bool has_values(const Call& call, const Operand&) {
    return info(op_of(call)).yields != Yields::kNothing;
  }
  static bool has_positions(const Call& call, const Operand&) { return info(op_of(call)).indexed; }

  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_reduce",
                     {{"input", Role::kData},
                      {"mask", Role::kBroadcast, DType::kBool, flagged},
                      {"values", Role::kReduced, {}, has_values},
                      {"positions", Role::kPositions, {}, has_positions},
                      {"workspace", Role::kWorkspace, DType::kU8}}};

  explicit ReduceProblem(const Call& call) : Problem(call, Family::kReduce) {}

  const double correction = call.attribute<double>("correction");
};

}  // namespace jmo
