// Finds the largest tiles for attention that fit a GPU's registers and threadgroup memory.
#include "csrc/gpu/plan/attention_tiles.h"

#include <algorithm>

#include "csrc/gpu/plan/layout.h"

namespace jmo::gpu {
namespace {

// A joint product has this many rows and columns, and its factors start at multiples of this many
// bytes.
constexpr uint64_t kJointSize = 64, kJointAlignment = 1024;
// The functions are unrolled over a tile. If they have more steps than this, it has fewer columns.
constexpr uint64_t kFewSteps = 128;
// A score function of up to this many steps, such as ALiBi or a soft cap, needs hardly any
// registers.
constexpr uint64_t kLightSteps = 16;

uint64_t steps(const std::optional<Program>& function) {
  return function ? function->steps.size() : 0;
}

bool has_long_functions(const AttentionProblem& problem) {
  return steps(problem.score_function) + steps(problem.mask_function) > kFewSteps;
}

// Tells whether the scores need values from memory, or others that take many registers.
bool has_heavy_scores(const AttentionProblem& problem) {
  return problem.call["bias"] || problem.call["mask"] || problem.mask_function ||
         steps(problem.score_function) > kLightSteps || problem.shape.query_sums > 2;
}

bool is_plain(const AttentionProblem& problem) {
  return !has_heavy_scores(problem) && !problem.exact && !problem.score_function &&
         !problem.dropout_bits;
}

}  // namespace

Needs Needs::of_output(const AttentionShape& shape) {
  const uint64_t rows = uint64_t(shape.queries) * (shape.heads / shape.key_heads);
  return {rows, uint64_t(shape.keys), false, 1, false, true};
}

Needs Needs::of_query_gradient(const AttentionShape& shape) {
  return {of_output(shape).rows, uint64_t(shape.keys), true, 2, true, false};
}

Needs Needs::of_key_gradient(const AttentionShape& shape) {
  return {uint64_t(shape.keys), uint64_t(shape.queries), true, 2, true, true};
}

Needs Needs::of_bias_gradient(const AttentionShape& shape) {
  return {uint64_t(shape.queries), uint64_t(shape.keys), true, 3, false, false};
}

Tiles::Tiles(const AttentionProblem& problem, const Tuning& tuning, const Needs& needs)
    : problem_(problem), tuning_(tuning), needs_(needs), element_bytes_(info(problem.dtype).bytes) {
  stages_own_ = tuning.tile_own_staged;
  if (fit_jointly()) return;
  is_joint_ = false, columns = 16;
  choose_slices();
  simdgroups = std::min({tuning.tile_simdgroups, tuning.max_threads / kSimdWidth,
                         ceil_pow2(ceil_div(needs.rows, block_rows_))});

  // As threadgroup memory runs short, the bias is the first to stay in device memory, then the own
  // tiles, and finally the passing tiles too.
  if (fit_with_biases() || fit(32) || fit(16)) return;
  stages_own_ = false;
  if (fit(16)) return;
  blocks = 1, columns = 16, stages_ = 0;
}

void Tiles::choose_slices() {
  blocks = slices = 1;
  while (needs_.is_of_keys() && slice(widest_head_) > slice(1) && sums() > tuning_.tile_sums)
    ++slices;
}

bool Tiles::fit_jointly() {
  const uint64_t narrowest = std::min(shape_.head_size, shape_.value_size);
  if (!tuning_.tile_joint_from || narrowest < tuning_.tile_joint_from || element_bytes_ != 2 ||
      block_rows_ != 16 || !stages_own_ || needs_.is_of_bias() || has_long_functions(problem_) ||
      2 * std::min(needs_.rows, needs_.passing_rows) <= kJointSize) {
    return false;
  }
  is_joint_ = true, columns = kJointSize;
  choose_slices();
  const uint64_t most =
      needs_.is_backward ? tuning_.joint_gradient_simdgroups : tuning_.joint_simdgroups;
  for (simdgroups = std::min({most, tuning_.max_threads / kSimdWidth,
                              4 * ceil_pow2(ceil_div(needs_.rows, kJointSize))});
       simdgroups >= 4; simdgroups /= 2) {
    if (fit_with_biases() || fit(kJointSize)) return true;
  }
  return false;
}

bool Tiles::fit_with_biases() {
  const uint64_t bytes = info(problem_.call["bias"].dtype).bytes;
  if (!shape_.bias.query || !shape_.bias.key || !tuning_.aligned || shape_.keys * bytes % 16)
    return false;
  staged_bias_bytes_ = bytes;
  if (fit(is_joint_ ? kJointSize : 32)) return true;
  staged_bias_bytes_ = 0;
  return false;
}

uint64_t Tiles::column_limit() const {
  if (has_long_functions(problem_)) return 16;
  // A tile that is twice as wide halves the work of fetching, if it leaves room for as many groups.
  const uint64_t window = std::clamp<int64_t>(shape_.left + shape_.right, 0, shape_.keys);
  const bool is_wide = is_joint_ && !needs_.is_backward && window >= tuning_.joint_wide_from &&
                       widest_head_ <= kJointSize && !has_heavy_scores(problem_);
  return std::min(problem_.exact ? 32 : 32 * simdgroups,
                  is_wide ? 2 * kJointSize : tuning_.tile_columns);
}

// Tries tiles from the largest down, and returns whether one fits. A larger tile is worth more than
// a second stage.
bool Tiles::fit(uint64_t fewest_columns) {
  const bool is_tall = is_plain(problem_) && !is_joint_ &&
                       needs_.rows * slice(shape_.head_size) >= tuning_.tall_from;
  const uint64_t most_stages = std::min<uint64_t>(tuning_.tile_stages, needs_.is_of_bias() ? 1 : 2);
  const uint64_t most_columns =
      std::min(std::max<uint64_t>(ceil_pow2(needs_.passing_rows), 16), column_limit());
  if (!is_joint_) fewest_columns = std::min(fewest_columns, most_columns);
  const bool is_widest = is_joint_ && widest_head_ > 3 * kJointSize;
  const uint64_t most_bytes =
      std::min(is_widest ? tuning_.widest_tile_bytes : tuning_.tile_bytes, tuning_.shared_bytes);
  for (blocks = is_tall ? tuning_.tile_blocks : 1; blocks > 0; blocks /= 2) {
    for (columns = most_columns; columns >= fewest_columns; columns /= 2) {
      if (sums() > tuning_.tile_sums && (blocks > 1 || columns > 16)) continue;
      for (stages_ = most_stages; stages_ > 0; --stages_) {
        if (shared_bytes() <= most_bytes) return true;
      }
    }
  }
  return false;
}

uint64_t Tiles::slice(uint64_t head_size) const {
  const uint64_t unit = is_joint_ ? kJointSize : 16;
  return unit * ceil_div(head_size, unit * slices);
}

uint64_t Tiles::row_bytes(uint64_t head_size) const {
  return slices * slice(head_size) * element_bytes_ + (is_joint_ ? 0 : 16);
}

uint64_t Tiles::summed_width() const {
  return needs_.sums_keys * slice(shape_.head_size) + needs_.sums_values * slice(shape_.value_size);
}

uint64_t Tiles::sums() const {
  return blocks * block_rows_ * (summed_width() + needs_.scores * columns) / kSimdWidth;
}

uint64_t Tiles::carried() const {
  return sums() + blocks * block_rows_ / 8 * std::max(shape_.query_sums - 2, 0);
}

// Each own tile is multiplied by a passing tile over the whole head, and each grid of sums takes a
// product over its slice.
uint64_t Tiles::pair_products() const {
  const uint64_t depth =
      ceil_div(shape_.head_size, 16) + needs_.is_backward * ceil_div(shape_.value_size, 16);
  return 16 * depth + summed_width() + problem_.pair_cost();
}

uint64_t Tiles::stage_bytes() const {
  const bool is_of_keys = needs_.is_of_keys();
  const uint64_t tiles = stages_ ? row_bytes(shape_.head_size) + row_bytes(shape_.value_size) : 0;
  const uint64_t rest =
      is_of_keys ? 12 + 4 * problem_.query_fields.all() : 4 * problem_.key_fields.all();
  const uint64_t biases = is_of_keys ? columns * (rows() + 8) : rows() * (columns + 8);
  const uint64_t unit = is_joint_ ? kJointAlignment : 16;
  return unit * ceil_div(columns * (tiles + rest) + biases * staged_bias_bytes_, unit);
}

uint64_t Tiles::shared_bytes() const {
  const uint64_t own =
      row_bytes(shape_.head_size) + needs_.is_backward * row_bytes(shape_.value_size);
  const uint64_t tiles =
      stages_own_ * rows() * own + std::max<uint64_t>(stages_, 1) * stage_bytes();
  return std::max<uint64_t>(tiles, needs_.is_of_bias() ? 4 * rows() * (columns + 8) : 16);
}

uint64_t Tiles::groups_at_once() const {
  constexpr uint64_t kRegisters = 65536, kReservedBytes = 1024;
  // Besides the sums, registers hold addresses and the factors in flight. A lower estimate made the
  // kernels spill.
  const uint64_t if_alone =
      slice(widest_head_) / 2 + 20 * element_bytes_ * (problem_.exact ? 2 : 1);
  const bool has_extras = has_heavy_scores(problem_) || problem_.dropout_bits;
  const uint64_t if_joint = tuning_.joint_registers + 8 * (needs_.is_backward && has_extras);
  const uint64_t registers = sums() + (is_joint_ ? if_joint : if_alone);
  return std::max<uint64_t>(
      1, std::min({kRegisters / (std::min<uint64_t>(registers, 256) * simdgroups * kSimdWidth),
                   tuning_.multiprocessor_bytes / (shared_bytes() + kReservedBytes),
                   tuning_.multiprocessor_simdgroups / simdgroups}));
}

void Tiles::describe(Config& config) const {
  config.number("simdgroups", simdgroups);
  config.number("block_rows", block_rows_);
  config.number("blocks", blocks);
  config.number("sums", sums());
  config.number("carried", carried());
  config.number("columns", columns);
  config.number("stages", stages_);
  config.number("stage_bytes", stage_bytes());
  config.number("shared_bytes", shared_bytes());
  config.label += "_h" + std::to_string(shape_.head_size) + "_" + std::to_string(rows()) + "x" +
                  std::to_string(columns);
  config.flag("joint", is_joint_);
  config.flag("stages_own", stages_own_);
  config.flag("stages_bias", staged_bias_bytes_ > 0);

  const auto for_heads = [&](Config sized, uint64_t size) {
    sized.number("head_size", size);
    sized.number("width", pack_width(problem_, tuning_, size));
    sized.number("slice", slice(size));
    sized.number("padded_size", slices * slice(size));
    return sized;
  };
  config.definitions += for_heads(config, shape_.value_size).named("ValueConfig");
  config = for_heads(config, shape_.head_size);
  config.type("Values", "ValueConfig");
}

uint64_t pack_width(const AttentionProblem& problem, const Tuning& tuning, uint64_t head_size) {
  uint64_t width = 1;
  while (tuning.aligned && width * info(problem.dtype).bytes < 16 && head_size % (2 * width) == 0)
    width *= 2;
  return width;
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
