#pragma once

#include <optional>

#include "csrc/core/call.h"
#include "csrc/families/op.h"
#include "csrc/formula/program.h"
#include "kernels/attention/params.h"

namespace jmo {

// Attention's sizes and strides, on whichever device. docs/ffi.md defines what it computes.
struct AttentionProblem {
  static const Signature& kSignature;
  static constexpr int64_t kMaxHeadSize = 256;
  static constexpr int64_t kMaxLength = int64_t{1} << 29;  // Sums of positions then fit an int.
  // The user's functions are unrolled over a tile, and their fields lie in registers.
  static constexpr int64_t kMaxSteps = 512, kMaxFields = 32;
  enum Group { kOfQuery, kOfKey };  // These are the groups of the functions' inputs.

  // A query or a key has this many fields for the functions.
  struct FieldCounts {
    int floats;
    int ints;

    int all() const { return floats + ints; }
  };

  // Checks the dtypes and limits that the kernels rely on, and throws InvalidArgument.
  explicit AttentionProblem(const Call& call) : AttentionProblem(call, Family::kAttention) {}

  uint64_t bytes() const { return call["query"].bytes(); }
  bool has_gpu_kernel() const { return true; }

  // Estimates the multiply-adds in one product of queries and keys. The values of the lengths and
  // the offsets are not known when a call is planned, so they do not count.
  double multiply_adds() const;

  // Estimates the instructions that the functions and dropout take for each pair.
  uint64_t pair_cost() const;

  // Counts the words that a function may take from a query or a key.
  int words(Group group) const {
    return (group == kOfKey ? 1 + key_fields.all() : query_fields.all()) + kPositionWords;
  }

  // Tells whether a gradient must be multiplied by the score function's derivative. It need not be
  // if the function only adds a bias.
  bool has_slope() const;

  // Counts the heads in which the mask function and the mask may differ: all of them, or one.
  int masked_heads() const { return heads_share_mask && !shape.mask.head ? 1 : shape.heads; }

  // Gives the place where a batch entry starts in an operand that may broadcast, in elements.
  uint64_t start(uint64_t entry, const Strides& strides) const;

  const Call& call;
  const Op op;
  const DType dtype;
  const bool exact;
  AttentionShape shape = {};
  const FieldCounts query_fields, key_fields;
  const std::optional<Program> score_function, mask_function;
  const bool heads_share_mask;  // The mask function gives the same in every head.
  const int dropout_bits;       // A draw has this many bits. It is 0 if there is no dropout.

 protected:
  AttentionProblem(const Call& call, Family family);

  Strides strides_of(std::string_view name) const;

 private:
  std::optional<Program> function_in(const std::string& attribute) const;
};

struct AttentionGradientProblem : AttentionProblem {
  static const Signature& kSignature;

  explicit AttentionGradientProblem(const Call& call);
};

}  // namespace jmo
