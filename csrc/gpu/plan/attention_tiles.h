// Chooses the sizes of attention's tiles, and which of them are staged in threadgroup memory. This
// is the host's side of kernels/attention/tiles.h.
#pragma once

#include <algorithm>

#include "csrc/families/attention.h"
#include "csrc/gpu/plan/config.h"
#include "csrc/gpu/plan/tuning.h"

namespace jmo::gpu {

// Describes what a kernel must keep while tiles pass it.
struct Needs {
  uint64_t rows;          // The threadgroups of one unit share this many rows.
  uint64_t passing_rows;  // This many rows pass each threadgroup.
  bool is_backward;       // It owns two tiles, and not only one.
  uint64_t scores;        // It holds this many grids of scores.
  bool sums_keys;         // It holds a grid of sums that is as wide as a key,
  bool sums_values;       // or one that is as wide as a value, or both.

  static Needs of_output(const AttentionShape& shape);
  static Needs of_query_gradient(const AttentionShape& shape);
  static Needs of_key_gradient(const AttentionShape& shape);
  static Needs of_bias_gradient(const AttentionShape& shape);

  // The gradient of the keys may cut a head into slices, and stages a normalizer for each passing
  // row.
  bool is_of_keys() const { return sums_keys && sums_values; }
  // The gradient of the bias has one stage, and writes its sums through threadgroup memory.
  bool is_of_bias() const { return !sums_keys && !sums_values; }
};

class Tiles {
 public:
  Tiles(const AttentionProblem& problem, const Tuning& tuning, const Needs& needs);

  uint64_t rows() const { return block_rows_ * blocks * simdgroups; }
  uint64_t shared_bytes() const;
  // A multiprocessor runs this many threadgroups at once.
  uint64_t groups_at_once() const;
  // A lane holds this many sums.
  uint64_t sums() const;
  // It saves at most this many floats between two chunks.
  uint64_t carried() const;
  // A threadgroup does this many multiply-adds, or other instructions, for each pair of an own row
  // and a passing row.
  uint64_t pair_products() const;
  // Adds the tiles' constants to a kernel's, which must otherwise be complete.
  void describe(Config& config) const;

  uint64_t simdgroups;
  uint64_t blocks = 1;
  uint64_t columns = 16;
  uint64_t slices = 1;

 private:
  void choose_slices();
  bool fit_jointly();
  bool fit_with_biases();
  bool fit(uint64_t fewest_columns);
  uint64_t column_limit() const;
  uint64_t slice(uint64_t head_size) const;
  uint64_t row_bytes(uint64_t head_size) const;
  uint64_t stage_bytes() const;
  uint64_t summed_width() const;

  const AttentionProblem& problem_;
  const AttentionShape& shape_ = problem_.shape;
  const Tuning& tuning_;
  const Needs needs_;
  const uint64_t element_bytes_;
  const uint64_t widest_head_ = std::max(shape_.head_size, shape_.value_size);
  const uint64_t block_rows_ = tuning_.tile_block_rows;
  bool is_joint_ = false;
  uint64_t stages_ = 0;
  bool stages_own_ = false;
  // An element of a staged bias has this size. It is 0 if the bias is not staged.
  uint64_t staged_bias_bytes_ = 0;
};

// Returns how many elements of a head of this size are loaded together.
uint64_t pack_width(const AttentionProblem& problem, const Tuning& tuning, uint64_t head_size);

// Returns the multiply-adds that all of a call's kernels do for each pair of a query and a key that
// the query sees. The count includes what is recomputed for each slice, and the padding of a head
// and of very few rows.
double products_for_each_pair(const AttentionProblem& problem, const Tuning& tuning);

}  // namespace jmo::gpu
