#include "csrc/gpu/plan/planners.h"
#include "csrc/gpu/plan/reduce.h"

namespace jmo::gpu {
namespace {

constexpr uint64_t kMaxBins = 2048;  // three rounds settle an f32

// A group has a whole row, since each round of its selection depends on the one before.
Plan find_cutoffs(Layout layout) {
  layout.form_teams(1, layout.tuning.stream_threads);
  layout.threads = layout.lanes = std::max(layout.lanes, kSimdWidth);
  layout.cut_tiles(layout.depth);
  layout.params.line_groups = layout.params.lines;
  layout.op = {};

  const uint64_t bins = std::min(layout.threads * 8, kMaxBins);
  const uint64_t histogram_bytes = 8 * bins + 272;  // histogram.h asserts it
  layout.config.number("bins", bins);
  layout.config.number("histogram_bytes", histogram_bytes);
  Plan plan;
  layout.launch(plan, "Cutoff", layout.params.lines, histogram_bytes);
  return plan;
}

}  // namespace

Plan plan(const SampleProblem& problem, const Tuning& tuning) {
  Layout layout = reduction_layout(problem, tuning, "kernels/sample/sample.metal", false);
  layout.config.number("fields", info(problem.op).fields);
  const Plan cutoffs = find_cutoffs(layout);
  // Shallower than a fill, so that a few rows still spread over many groups.
  layout.form_teams(1, tuning.part_threads, 0, ceil_div(layout.busy_depth(), 2));
  Plan plan = launch_reduction(layout, "Sample");
  plan.launches.insert(plan.launches.begin(), cutoffs.launches.begin(), cutoffs.launches.end());
  plan.strategy = plan.workspace_bytes ? "split_sample" : "sample";
  return plan;
}

}  // namespace jmo::gpu
