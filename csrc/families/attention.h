#pragma once

#include "csrc/core/call.h"
#include "csrc/families/op.h"
#include "kernels/attention/params.h"

namespace jmo {

// Attention's sizes and strides, on whichever device. docs/ffi.md defines what it computes.
struct AttentionProblem {
  static const Signature& kSignature;
  static constexpr int64_t kMaxHeadSize = 256;
  static constexpr int64_t kMaxLength = int64_t{1} << 29;  // Sums of positions then fit an int.

  // Checks the dtypes and limits that the kernels rely on, and throws InvalidArgument.
  explicit AttentionProblem(const Call& call) : AttentionProblem(call, Family::kAttention) {}

  uint64_t bytes() const { return call["query"].bytes(); }
  bool has_gpu_kernel() const { return true; }

  // Estimates the multiply-adds in one product of queries and keys. The values of the lengths and
  // the offsets are not known when a call is planned, so they do not count.
  double multiply_adds() const;

  // Gives the place where a batch entry starts in an operand that may broadcast, in elements.
  uint64_t start(uint64_t entry, BatchOperand operand) const;

  const Call& call;
  const Op op;
  const DType dtype;
  const bool exact;
  AttentionShape shape = {};

 protected:
  AttentionProblem(const Call& call, Family family);

  // Records an argument's strides along the batch axes, and returns those along its last three.
  ScoreStrides note_strides(const Argument& argument, BatchOperand operand);
};

struct AttentionGradientProblem : AttentionProblem {
  static const Signature& kSignature;

  explicit AttentionGradientProblem(const Call& call);
};

}  // namespace jmo
