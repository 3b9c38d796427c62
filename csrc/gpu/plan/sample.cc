// The GPU planner for sampling, which finds each row's cutoff and then draws from the row.
#include <optional>

#include "csrc/gpu/plan/planners.h"
#include "csrc/gpu/plan/reduce.h"
#include "csrc/gpu/plan/search.h"

namespace jmo::gpu {
namespace {

constexpr uint64_t kFewestParts = 4;  // It takes this many parts to repay a launch for each round.

// Gives each threadgroup one row, or one part of a row.
void form_searches(Layout& layout, uint64_t most_threads, uint64_t most_depth = 0) {
  layout.form_teams(1, most_threads, 0, most_depth);
  layout.threads = layout.lanes = std::max(layout.lanes, kSimdWidth);
  layout.cut_tiles(layout.depth);
  layout.params.line_groups = layout.params.lines;
  layout.op = {};
}

// Returns the workspace for one row's Handover. kernels/sample/cutoff.h asserts that it is enough.
uint64_t handover_bytes(const Histogram& histogram) { return 64 + 3 * 8 * histogram.bins; }

void describe(Layout& layout, const Histogram& histogram) {
  histogram.describe(layout.config);
  layout.config.number("handover_bytes", handover_bytes(histogram));
}

// Returns the most rounds that one search can take. An f16 is ranked as an f32 with 10 bits of
// fraction, so its ranks have 19 bits.
uint64_t rounds(DType dtype, uint64_t bins) {
  const int bits = dtype == DType::kF32 ? 32 : dtype == DType::kF16 ? 19 : 16;
  return ceil_div(bits, __builtin_ctzll(bins));
}

// Plans searches in which several threadgroups share a row, if that pays. Each round depends on the
// one before, so each is a launch.
std::optional<Plan> find_cutoffs_in_parts(Layout layout, const SampleProblem& problem) {
  const Tuning& t = layout.tuning;
  Params& p = layout.params;
  form_searches(layout, t.search_threads, layout.full_depth(t.search_depth));
  const uint64_t parts = layout.parts();
  const bool is_idle = p.lines * t.stream_threads * kFewestParts <= t.busy_threads;
  if (!is_idle || parts < 2) return {};

  const uint64_t room = std::min(problem.workspace_allowance(), t.workspace_bytes);
  Histogram histogram = Histogram::of(layout, sizeof(uint64_t));
  const auto fits = [&] {
    return parts * layout.bytes_per_part() + p.lines * handover_bytes(histogram) <= room;
  };
  const auto needs_fewer = [&] {
    return rounds(problem.input, histogram.bins / 2) == rounds(problem.input, histogram.bins);
  };
  while (histogram.bins > layout.threads && (!fits() || needs_fewer())) histogram.bins /= 2;
  const uint64_t steps = problem.searches * rounds(problem.input, histogram.bins);
  if (!fits() || p.inner_dim.size < (steps + 2) * t.split_search_from) return {};
  describe(layout, histogram);

  Plan plan = layout.launch_parts("Cutoff");
  plan.workspace_bytes += p.lines * handover_bytes(histogram);
  for (; p.step < steps; ++p.step) {
    layout.launch(plan, "Cutoff", p.lines * p.parts, histogram.bytes());
  }
  p.part_tiles = p.tiles;
  layout.launch(plan, "Cutoff", p.lines, histogram.bytes());
  return plan;
}

Plan find_cutoffs(Layout layout, const SampleProblem& problem) {
  if (const auto plan = find_cutoffs_in_parts(layout, problem)) return *plan;
  form_searches(layout, layout.tuning.stream_threads);
  Histogram histogram = Histogram::of(layout, sizeof(uint64_t));
  while (histogram.bins > layout.threads &&
         layout.scratch_bytes + histogram.bytes() > layout.tuning.shared_bytes) {
    histogram.bins /= 2;
  }
  describe(layout, histogram);
  Plan plan;
  layout.launch(plan, "Cutoff", layout.params.lines, histogram.bytes());
  return plan;
}

}  // namespace

Plan plan(const SampleProblem& problem, const Tuning& tuning) {
  Layout layout = reduction_layout(problem, tuning, "kernels/sample/sample.metal", false);
  layout.config.number("fields", info(problem.op).fields);
  const Plan cutoffs = find_cutoffs(layout, problem);
  // The tiles are shallower than a fill's, so that a few rows still spread over many threadgroups.
  layout.form_teams(1, tuning.part_threads, 0, ceil_div(layout.busy_depth(), 2));
  Plan plan = launch_reduction(layout, "Sample");
  plan.launches.insert(plan.launches.begin(), cutoffs.launches.begin(), cutoffs.launches.end());
  plan.strategy = cutoffs.workspace_bytes ? "split_search"
                  : plan.workspace_bytes  ? "split_sample"
                                          : "sample";
  plan.workspace_bytes = std::max(plan.workspace_bytes, cutoffs.workspace_bytes);
  return plan;
}

}  // namespace jmo::gpu
