// Finds the largest tiles for attention that fit a GPU's registers and threadgroup memory.
#include "csrc/gpu/plan/attention_tiles.h"

#include <algorithm>

#include "csrc/gpu/plan/layout.h"

namespace jmo::gpu {

Needs Needs::of_output(const AttentionShape& shape) {
  const uint64_t rows = uint64_t(shape.queries) * (shape.heads / shape.key_heads);
  return {rows, uint64_t(shape.keys), 1, 1, 1};
}

Needs Needs::of_query_gradient(const AttentionShape& shape) {
  return {of_output(shape).rows, uint64_t(shape.keys), 2, 2, 1};
}

Needs Needs::of_key_gradient(const AttentionShape& shape) {
  return {uint64_t(shape.keys), uint64_t(shape.queries), 2, 2, 2};
}

Needs Needs::of_bias_gradient(const AttentionShape& shape) {
  return {uint64_t(shape.queries), uint64_t(shape.keys), 2, 3, 0};
}

Tiles::Tiles(const AttentionProblem& problem, const Tuning& tuning, const Needs& needs)
    : problem_(problem), tuning_(tuning), needs_(needs), element_bytes_(info(problem.dtype).bytes) {
  const uint64_t depth = ceil_div(problem.shape.head_size, 16);
  for (slice_ = 16 * depth; needs.is_of_keys() && slice_ > 16 && sums() > tuning.tile_sums;) {
    slice_ = 16 * ceil_div(depth, ++slices);
  }
  simdgroups = std::min({tuning.tile_simdgroups, tuning.max_threads / kSimdWidth,
                         ceil_pow2(ceil_div(needs.rows, tuning.tile_block_rows))});

  // As threadgroup memory runs short, the bias is the first to stay in device memory, then the own
  // tiles, and finally the passing tiles too.
  stages_own_ = tuning.tile_own_staged;
  const uint64_t bias_bytes = info(problem.call["bias"].dtype).bytes;
  if (problem.shape.bias.query && problem.shape.bias.key && tuning.aligned &&
      problem.shape.keys * bias_bytes % 16 == 0) {
    staged_bias_bytes_ = bias_bytes;
    if (fit(32)) return;
    staged_bias_bytes_ = 0;
  }
  if (fit(32) || fit(16)) return;
  stages_own_ = false;
  if (fit(16)) return;
  blocks = 1, columns = 16, stages_ = 0;
}

// Tries tiles from the largest down, and returns whether one fits. A larger tile is worth more than
// a second stage.
bool Tiles::fit(uint64_t fewest_columns) {
  const bool has_registers = !problem_.call["bias"] && !problem_.call["mask"] && !problem_.exact;
  const uint64_t most_blocks =
      has_registers && needs_.rows * slice_ >= tuning_.tall_from ? tuning_.tile_blocks : 1;
  const uint64_t most_stages = std::min<uint64_t>(tuning_.tile_stages, needs_.is_of_bias() ? 1 : 2);
  const uint64_t most_columns =
      std::min({std::max<uint64_t>(ceil_pow2(needs_.passing_rows), 16),
                problem_.exact ? 32 : 32 * simdgroups, tuning_.tile_columns});
  for (blocks = most_blocks; blocks > 0; blocks /= 2) {
    for (columns = most_columns; columns >= std::min(fewest_columns, most_columns); columns /= 2) {
      if (sums() > tuning_.tile_sums && (blocks > 1 || columns > 16)) continue;
      for (stages_ = most_stages; stages_ > 0; --stages_) {
        if (shared_bytes() <= std::min(tuning_.tile_bytes, tuning_.shared_bytes)) return true;
      }
    }
  }
  return false;
}

uint64_t Tiles::sums() const {
  const uint64_t rows_in_share = blocks * tuning_.tile_block_rows;
  return rows_in_share * (needs_.vectors * slice_ + needs_.scores * columns) / kSimdWidth;
}

// Each own tile is multiplied by a passing tile over the whole head, and each grid of sums takes a
// product over its slice.
uint64_t Tiles::pair_products() const {
  return needs_.owned * 16 * ceil_div(problem_.shape.head_size, 16) + needs_.vectors * slice_;
}

uint64_t Tiles::shared_bytes() const {
  const uint64_t pitch = slices * slice_ * element_bytes_ + 16;
  const uint64_t biases = needs_.is_of_keys() ? columns * (rows() + 8) : rows() * (columns + 8);
  const uint64_t stage = 2 * columns * pitch + biases * staged_bias_bytes_;
  const uint64_t tiles = stages_own_ * needs_.owned * rows() * pitch + stages_ * stage;
  if (needs_.is_of_keys()) return tiles + std::max<uint64_t>(stages_, 1) * columns * 16;
  return std::max<uint64_t>(tiles, needs_.is_of_bias() ? 4 * rows() * (columns + 8) : 16);
}

uint64_t Tiles::groups_at_once() const {
  constexpr uint64_t kRegisters = 65536, kReservedBytes = 1024;
  // Besides the sums, registers hold addresses and the factors in flight. A lower estimate made the
  // kernels spill.
  const uint64_t registers = sums() + slice_ / 2 + 20 * element_bytes_ * (problem_.exact ? 2 : 1);
  return std::max<uint64_t>(
      1, std::min({kRegisters / (std::min<uint64_t>(registers, 256) * simdgroups * kSimdWidth),
                   tuning_.multiprocessor_bytes / (shared_bytes() + kReservedBytes),
                   tuning_.multiprocessor_simdgroups / simdgroups}));
}

void Tiles::describe(Config& config) const {
  config.number("block_rows", tuning_.tile_block_rows);
  config.number("blocks", blocks);
  config.number("sums", sums());
  config.number("columns", columns);
  config.number("slice", slice_);
  config.number("padded_size", slices * slice_);
  config.number("stages", stages_);
  config.number("shared_bytes", shared_bytes());
  config.label += "_" + std::to_string(rows()) + "x" + std::to_string(columns);
  config.flag("stages_own", stages_own_);
  config.flag("stages_bias", staged_bias_bytes_ > 0);
}

double products_for_each_pair(const AttentionProblem& problem, const Tuning& tuning) {
  const auto of = [&](const Needs& needs) {
    const Tiles tiles(problem, tuning, needs);
    const double padding = std::max(1.0, double(tiles.rows()) / needs.rows) *
                           std::max(1.0, double(tiles.columns) / needs.passing_rows);
    return padding * tiles.slices * tiles.pair_products();
  };
  const AttentionShape& shape = problem.shape;
  if (problem.op == Op::kAttention) return of(Needs::of_output(shape));
  return of(Needs::of_query_gradient(shape)) + of(Needs::of_key_gradient(shape)) +
         (problem.call["bias_gradient"] ? of(Needs::of_bias_gradient(shape)) : 0);
}

}  // namespace jmo::gpu
