// Chooses the sizes of attention's tiles, and which of them are staged in threadgroup memory. This
// is the host's side of kernels/attention/tiles.h.
#pragma once

#include "csrc/families/attention.h"
#include "csrc/gpu/plan/config.h"
#include "csrc/gpu/plan/tuning.h"

namespace jmo::gpu {

// Describes what a kernel must keep while tiles pass it.
struct Needs {
  uint64_t rows;          // The threadgroups of one unit share this many rows.
  uint64_t passing_rows;  // This many rows pass each threadgroup.
  uint64_t owned;         // A threadgroup has this many tiles of its own.
  uint64_t scores;        // It holds this many grids of scores.
  uint64_t vectors;       // It holds this many grids of sums that are as wide as a head.

  static Needs of_output(const AttentionShape& shape);
  static Needs of_query_gradient(const AttentionShape& shape);
  static Needs of_key_gradient(const AttentionShape& shape);
  static Needs of_bias_gradient(const AttentionShape& shape);

  // The gradient of the keys may cut a head into slices, and stages a normalizer for each passing
  // row.
  bool is_of_keys() const { return vectors == 2; }
  // The gradient of the bias has one stage, and writes its sums through threadgroup memory.
  bool is_of_bias() const { return vectors == 0; }
};

class Tiles {
 public:
  Tiles(const AttentionProblem& problem, const Tuning& tuning, const Needs& needs);

  uint64_t rows() const { return tuning_.tile_block_rows * blocks * simdgroups; }
  uint64_t shared_bytes() const;
  // A multiprocessor runs this many threadgroups at once.
  uint64_t groups_at_once() const;
  // A lane holds this many sums.
  uint64_t sums() const;
  // A threadgroup does this many multiply-adds for each pair of an own row and a passing row.
  uint64_t pair_products() const;
  void describe(Config& config) const;

  uint64_t simdgroups;
  uint64_t blocks = 1;
  uint64_t columns = 16;
  uint64_t slices = 1;

 private:
  bool fit(uint64_t fewest_columns);

  const AttentionProblem& problem_;
  const Tuning& tuning_;
  const Needs needs_;
  const uint64_t element_bytes_;
  uint64_t slice_;
  uint64_t stages_ = 0;
  bool stages_own_ = false;
  // An element of a staged bias has this size. It is 0 if the bias is not staged.
  uint64_t staged_bias_bytes_ = 0;
};

// Returns the multiply-adds that all of a call's kernels do for each pair of a query and a key that
// the query sees. The count includes what is recomputed for each slice, and the padding of a head
// and of very few rows.
double products_for_each_pair(const AttentionProblem& problem, const Tuning& tuning);

}  // namespace jmo::gpu
