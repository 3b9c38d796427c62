#pragma once

#include "csrc/families/problem.h"

namespace jmo {

struct FillProblem : Problem {
  static bool has_input(const Call& call, const Operand&) { return info(op_of(call)).inputs; }

  static inline const Signature& kSignature =
      *new Signature{"jax_metal_ops_fill",
                     {{"input", Role::kInput, "*rows columns", {}, has_input},
                      {"settings", Role::kSetting, "*rows? words", DType::kU32},
                      {"output", Role::kResult, "*rows columns"},
                      kWorkspace}};

  explicit FillProblem(const Call& call) : Problem(call, Family::kFill) {
    for (int64_t axis : axes) period *= main.shape[axis];
    if (info(input).kind == Kind::kNibbles) count_in_bytes();
    const auto known = call.attribute<int64_t>("byte");
    if (known == -1) return;
    if (op != Op::kFull || known < 0 || known > UINT8_MAX) {
      throw InvalidArgument("the attribute 'byte' must be -1, or for full, from 0 to 255");
    }
    byte = known;
  }

  // An element's index is its line's `first` plus its offset in the array, modulo this.
  uint64_t period = 1;

  // Every byte of the result has this value, if the caller knows that they are all alike.
  std::optional<uint8_t> byte;

  // The op `uniform` leaves its product unrounded where XLA would do the same.
  const bool fused = op == Op::kUniform && call.fuses && call.fuses(output);

 private:
  // A fill's lines are contiguous, so they have one dimension.
  void count_in_bytes() {
    if (geometry.line_length() % 2 != 0 && geometry.lines() > 1) {
      throw InvalidArgument("several lines of 4-bit elements must each have an even length");
    }
    geometry.reduced.back().size = (geometry.reduced.back().size + 1) / 2;
    for (Dim& dim : geometry.kept) dim.stride /= 2;
    period = (period + 1) / 2;
  }
};

}  // namespace jmo
