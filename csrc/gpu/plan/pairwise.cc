// The GPU planner for reductions over all pairs.
#include <algorithm>

#include "csrc/gpu/plan/formula.h"
#include "csrc/gpu/plan/layout.h"
#include "csrc/gpu/plan/planners.h"
#include "kernels/pairwise/params.h"

namespace jmo::gpu {
namespace {

constexpr const char* kFile = "kernels/pairwise/pairwise.metal";
// The loop of a thread is unrolled to at most about this many instructions.
constexpr uint64_t kLoopCost = 768;
// A lane takes at least this many columns, or merging the lanes would cost more than they save.
constexpr uint64_t kLaneColumns = 8;
// A lane of the merge takes about this many parts.
constexpr uint64_t kLaneParts = 8;
// A batch of bands saves at most this much, so the workspace does not grow with the points.
constexpr uint64_t kMostWorkspace = 64 << 20;
// The watchdog's budget leads to at most this many parts, so that their merge is short too.
constexpr uint64_t kMostParts = 1024;
// A pass with no more results than this is never cut into several.
constexpr uint64_t kFewestResults = 16;

// Estimates the registers that a thread needs for one row, with the states of this many results.
uint64_t row_registers(const PairwiseProblem& p, uint64_t results) {
  const uint64_t state = p.op == Op::kPairwiseTopK         ? 2 * p.slots + 1
                         : p.op == Op::kPairwiseStatistics ? 5
                                                           : 3;
  return p.rows.fields * p.program.word_bytes() / 4 + results * state;
}

// Plans one pass over the pairs, which gives some consecutive results of the formula.
class Builder {
 public:
  Builder(const PairwiseProblem& problem, const Tuning& tuning, uint64_t first_result,
          std::vector<Factors> terms)
      : problem_(problem), tuning_(tuning), first_result_(first_result), terms_(std::move(terms)) {
    shape_threads();
    shape_tiles();
    cut_parts();
  }

  void add_to(Plan& plan) {
    plan.strategy = is_split() ? "split_pairwise" : "pairwise";
    const double passes = ceil_div(problem_.results, terms_.size());
    plan.is_long |=
        passes * bands() * params_.parts * legs_ * group_cost() > tuning_.launch_products;
    const uint64_t most_groups = std::clamp<uint64_t>(tuning_.launch_products / group_cost(), 1,
                                                      tuning_.max_grid_threads / threads_);
    uint64_t batch = std::min(bands(), std::max<uint64_t>(most_groups / params_.parts, 1));
    if (is_split()) {
      batch = std::min(batch, std::max<uint64_t>(room() / (params_.parts * band_bytes()), 1));
      plan.workspace_bytes = std::max(plan.workspace_bytes, batch * params_.parts * band_bytes());
    }
    batch = ceil_div(bands(), ceil_div(bands(), batch));

    const uint64_t merge_lanes =
        std::min(ceil_pow2(ceil_div(params_.parts, kLaneParts)), kSimdWidth);
    const Kernel walk = walking_kernel(), merge = merging_kernel(merge_lanes);
    for (params_.first_band = 0; params_.first_band < bands(); params_.first_band += batch) {
      params_.bands = std::min(batch, bands() - params_.first_band);
      for (uint64_t leg = 0; leg < legs_; ++leg) {
        params_.first_tile = leg * params_.parts * params_.part_tiles;
        launch(plan, walk, uint64_t{params_.bands} * params_.parts, most_groups,
               tile_ * column_bytes());
      }
      if (!is_split()) continue;
      const uint64_t lines = params_.bands * band_rows() * terms_.size();
      launch(plan, merge, ceil_div(lines * merge_lanes, threads_),
             tuning_.max_grid_threads / threads_, 16);
    }
  }

 private:
  bool selects() const { return problem_.op == Op::kPairwiseTopK; }
  bool is_split() const { return params_.parts > 1 || legs_ > 1; }
  uint64_t word_bytes() const { return problem_.program.word_bytes(); }
  uint64_t band_rows() const { return threads_ / lanes_ * rows_; }
  uint64_t bands() const { return problem_.entries * ceil_div(problem_.row_count, band_rows()); }
  uint64_t state_bytes() const { return selects() ? 8 * problem_.slots : 2 * word_bytes(); }
  uint64_t band_bytes() const { return band_rows() * terms_.size() * state_bytes(); }
  uint64_t room() const { return std::min(tuning_.workspace_bytes, kMostWorkspace); }

  // Columns are padded, so that a thread reads them in as few accesses as it can.
  uint64_t column_bytes() const {
    const uint64_t bytes = problem_.columns.fields * word_bytes();
    return bytes <= 8 ? bytes : ceil_div(bytes, 16) * 16;
  }

  // The watchdog must allow for the worst order of columns, in which many of them are selected.
  uint64_t tile_cost() const {
    const uint64_t inserts = selects() ? terms_.size() * problem_.slots : 0;
    return band_rows() * tile_ * (problem_.pair_cost() + inserts) + tile_ * column_bytes();
  }

  uint64_t group_cost() const { return tile_cost() * params_.part_tiles; }

  // Each thread takes as many rows as its registers hold, since they share the loads of a column.
  // If that would leave threads with no row, or the GPU with too few threads, then it takes fewer,
  // and at last threads share a row.
  void shape_threads() {
    const PairwiseProblem& p = problem_;
    const uint64_t registers = row_registers(p, terms_.size());
    // A thread that inserts an entry holds up its SIMD group, so top-k prefers more threads.
    const uint64_t most = selects() && p.columns.fields <= 16 ? 1 : tuning_.pair_rows;
    threads_ = std::min(tuning_.pair_threads, tuning_.max_threads);
    while (2 * rows_ <= most && 2 * rows_ * registers <= tuning_.pair_registers &&
           2 * rows_ * p.pair_cost() <= kLoopCost) {
      rows_ *= 2;
    }
    const bool is_small = p.cost() < tuning_.pair_small_cost;
    const auto pads_much = [&] {
      return 4 * ceil_div(p.row_count, band_rows()) * band_rows() > 5 * p.row_count;
    };
    while (rows_ > 1 && (is_small || pads_much())) rows_ /= 2;
    const uint64_t most_lanes = std::min({kSimdWidth, p.column_count / (kLaneColumns * p.slots),
                                          tuning_.shared_bytes / column_bytes()});
    const auto is_idle = [&] { return is_small && bands() * threads_ < tuning_.busy_threads; };
    while (threads_ > kSimdWidth &&
           threads_ / 2 >= p.row_count * std::max<uint64_t>(most_lanes, 1)) {
      threads_ /= 2;
    }
    while (2 * lanes_ <= most_lanes && (pads_much() || is_idle())) lanes_ *= 2;
  }

  void shape_tiles() {
    const uint64_t inserts = selects() ? 6 * terms_.size() * problem_.slots : 0;
    const uint64_t column_cost = rows_ * (problem_.pair_cost() + inserts);
    const uint64_t bytes = std::min(tuning_.pair_tile_bytes, tuning_.shared_bytes);
    tile_ = lanes_;
    while (2 * tile_ <= tuning_.pair_tile * lanes_ && 2 * tile_ * column_bytes() <= bytes)
      tile_ *= 2;
    while (2 * run_ <= std::min(tuning_.pair_run, tile_ / lanes_) &&
           2 * run_ * column_cost <= kLoopCost) {
      run_ *= 2;
    }
    while (tile_ > run_ * lanes_ && tile_cost() > tuning_.group_products) tile_ /= 2;
  }

  // The columns are cut into parts to fill the GPU, and to keep each threadgroup's work short.
  // If that would take too many parts, each is walked in several legs, which share a saved state.
  void cut_parts() {
    const PairwiseProblem& p = problem_;
    const uint64_t tiles = ceil_div(p.column_count, tile_);
    // Each part of a selection starts afresh, and inserts the most while its entries are poor.
    const uint64_t wanted = selects() ? tuning_.pair_selecting_threads : tuning_.pair_busy_threads;
    const uint64_t shortest = lanes_ * tuning_.pair_part_columns * (selects() ? p.slots : 1);
    const uint64_t to_fill = std::min(wanted / (bands() * threads_), p.column_count / shortest);
    const uint64_t most_tiles = std::max<uint64_t>(tuning_.group_products / tile_cost(), 1);
    const uint64_t needed = ceil_div(tiles, std::min(most_tiles, tiles));
    const uint64_t with_room = std::max<uint64_t>(room() / band_bytes(), 1);
    const bool can_save = tuning_.workspace_bytes >= band_bytes();
    const uint64_t cuts = can_save ? std::max(std::min(to_fill, with_room), needed) : 1;
    params_.part_tiles = ceil_div(tiles, cuts);
    const uint64_t stretches = ceil_div(tiles, params_.part_tiles);
    legs_ = ceil_div(stretches, std::min(with_room, std::max(to_fill, kMostParts)));
    params_.parts = ceil_div(stretches, legs_);
    params_.tile_step = p.block_step(params_.part_tiles) % params_.part_tiles;
    params_.rows = p.row_count;
    params_.columns = p.column_count;
    params_.row_stride = p.rows.entry_stride;
    params_.column_stride = p.columns.entry_stride;
    params_.table_stride = p.tables.entry_stride;
    params_.entry_bands = ceil_div(p.row_count, band_rows());
  }

  Config common_config(uint64_t lanes) const {
    const DType dtype = problem_.call["values"].dtype;
    Config config;
    config.type("Input", dtype);
    config.type("Output", info(dtype).msl);
    config.flag("wide", false);
    config.number("threads", threads_);
    config.number("lanes", lanes);
    config.number("band_rows", band_rows());
    config.number("results", terms_.size());
    config.number("first_result", first_result_);
    config.number("all_results", problem_.results);
    config.number("slots", problem_.slots);
    if (first_result_) config.label += "_from" + std::to_string(first_result_);
    return config;
  }

  std::string operator_type() const { return std::string(info(problem_.op).msl) + "<Config>"; }

  Kernel walking_kernel() const {
    const int64_t shared_fields = problem_.program.fields[PairwiseProblem::kShared];
    Config config = common_config(lanes_);
    config.type("Words", word_bytes() == 8 ? "U64" : "U32");
    config.number("rows", rows_);
    config.number("run", run_);
    config.number("tile", tile_);
    config.number("row_fields", problem_.rows.fields);
    config.number("column_fields", problem_.columns.fields);
    config.number("column_pitch", column_bytes() / word_bytes());
    config.number("shared_fields", std::max<int64_t>(shared_fields, 1));
    config.number("state_bytes", state_bytes());
    config.flag("has_shared", shared_fields > 0);
    config.flag("split", is_split());
    config.flag("has_legs", legs_ > 1);
    config.label += "_r" + std::to_string(rows_) + "_l" + std::to_string(lanes_);
    config.definitions = formula_text("Formula", problem_.program, terms_);
    return {kFile, std::string(info(problem_.op).name) + config.label,
            config.specialization("Pairwise<Config, Formula, " + operator_type() + ">"),
            static_cast<uint32_t>(threads_), 0};
  }

  Kernel merging_kernel(uint64_t lanes) const {
    const Config config = common_config(lanes);
    return {kFile, std::string(info(problem_.op).name) + "_merge" + config.label,
            config.specialization("MergeParts<Config, " + operator_type() + ">"),
            static_cast<uint32_t>(threads_), 0};
  }

  void launch(Plan& plan, const Kernel& kernel, uint64_t groups, uint64_t most, uint64_t shared) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(&params_);
    for (uint64_t first = 0; first < groups; first += most) {
      params_.first_group = first;
      plan.launches.push_back({kernel,
                               {bytes, bytes + sizeof params_},
                               static_cast<uint32_t>(std::min(most, groups - first)),
                               static_cast<uint32_t>(ceil_div(shared, 16) * 16)});
    }
  }

  const PairwiseProblem& problem_;
  const Tuning& tuning_;
  const uint64_t first_result_;
  const std::vector<Factors> terms_;
  uint64_t threads_ = 0;
  uint64_t rows_ = 1;   // Each thread takes this many rows.
  uint64_t lanes_ = 1;  // This many threads share those rows.
  uint64_t tile_ = 0;   // A tile has this many columns.
  uint64_t run_ = 1;    // A thread takes this many of them in each turn of its loop.
  uint64_t legs_ = 1;   // A part is walked in this many launches.
  PairwiseParams params_ = {};
};

}  // namespace

Plan plan(const PairwiseProblem& problem, const Tuning& tuning) {
  // States that spill out of the registers cost far more than computing the formula again.
  uint64_t most = problem.results;
  while (most > kFewestResults && 2 * row_registers(problem, most) > 3 * tuning.pair_registers) {
    most = ceil_div(most, 2);
  }
  const std::vector<Factors> terms = problem.terms();
  Plan plan;
  for (uint64_t first = 0; first < terms.size(); first += most) {
    const uint64_t end = std::min<uint64_t>(first + most, terms.size());
    Builder(problem, tuning, first, {terms.begin() + first, terms.begin() + end}).add_to(plan);
  }
  return plan;
}

}  // namespace jmo::gpu
