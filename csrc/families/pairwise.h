#pragma once

#include "csrc/core/call.h"
#include "csrc/families/op.h"
#include "csrc/formula/program.h"

namespace jmo {

// A reduction of a formula over all the columns, for each row. docs/ffi.md defines what it
// computes.
struct PairwiseProblem {
  static const Signature& kSignature;
  static constexpr uint64_t kMostSelected = 1024;
  // A GPU's thread keeps the entries that it has selected, for all the results, in its registers.
  static constexpr uint64_t kMostSelectedOnGpu = 128;

  // The groups of the formula's inputs. The shared inputs are the first words of the tables.
  enum Group { kRow, kColumn, kShared };

  // One of the three operands. Its sizes count words.
  struct Words {
    const Argument& array;
    uint64_t fields;        // Each point has this many, or the tables have this many in all.
    uint64_t entry_stride;  // This is 0 if all the batch entries share the operand.
  };

  // Checks the formula, and all else that the kernels rely on, and throws InvalidArgument.
  explicit PairwiseProblem(const Call& call);

  uint64_t bytes() const { return call["values"].bytes(); }
  bool has_gpu_kernel() const;

  // Lists the values that a kernel needs from the formula, one for each of its results.
  std::vector<Factors> terms() const;

  // Estimates the instructions that a GPU needs for one pair, with its share of the reduction.
  uint64_t pair_cost() const;
  double cost() const { return double(entries) * row_count * column_count * pair_cost(); }

  // Top-k takes its blocks of columns in steps of this many, modulo their count. In their own
  // order, sorted points would displace a selected entry at almost every column.
  uint64_t block_step(uint64_t blocks) const;

  const Call& call;
  const Op op;
  const Program program;
  const Words rows, columns, tables;
  const uint64_t entries, row_count, column_count;
  const uint64_t results;  // The formula has this many.
  const uint64_t slots;    // The op gives this many values for each of them.
};

}  // namespace jmo
