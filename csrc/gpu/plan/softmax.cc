// The GPU planner for softmax and its derivatives.
#include "csrc/gpu/plan/layout.h"
#include "csrc/gpu/plan/planners.h"

namespace jmo::gpu {
namespace {

Plan whole(Layout& layout) {
  const Tuning& t = layout.tuning;
  const uint64_t tile_bytes =
      info(layout.problem.op).inputs * layout.depth * layout.threads * layout.pack_bytes();
  const uint64_t room =
      std::min(t.stash_bytes * layout.threads, t.shared_bytes - layout.scratch_bytes);
  Params& p = layout.params;
  p.stashed_tiles = std::min(p.tiles - 1, room / tile_bytes);
  layout.resident = p.tiles == 1;

  Plan plan;
  plan.strategy = layout.whole_strategy();
  layout.launch(plan, "Whole", p.line_groups, p.stashed_tiles * tile_bytes);
  return plan;
}

Plan split(Layout& layout) {
  Plan plan = layout.launch_parts("Split");
  // Every part needs the total of its line. If that takes long to merge, a launch of its own merges
  // it once for all the parts.
  if (layout.params.parts > layout.lanes || layout.bundle > 1) {
    layout.launch_merge(plan, "Split", true);
    layout.params.partials = 1;
  }
  layout.launch(plan, "Split", layout.params.line_groups * layout.params.parts);
  return plan;
}

// A row that stays in registers pays for its idle lanes, so its team drops the SIMD groups that it
// does not need.
void trim_team(Layout& layout) {
  if (!layout.rows || layout.lanes < 4 * kSimdWidth || layout.teams() > 2) return;
  const uint64_t depth = layout.full_depth(layout.tuning.depth);
  layout.threads = layout.lanes = ceil_div(layout.params.slots, depth * kSimdWidth) * kSimdWidth;
  layout.params.line_groups = layout.params.lines;
  layout.cut_tiles(depth);
}

Plan plan_softmax(const Problem& problem, const Tuning& t, const char* file, uint64_t state_bytes) {
  const Call& call = problem.call;
  Layout layout(problem, t, file, state_bytes, bool(call["mask"]), bool(call["lengths"]));
  layout.config.flag("scaled", bool(call["scale"]));
  if (layout.bundle > 1) {
    layout.form_teams(1, t.part_threads, t.column_bytes);
    return split(layout);
  }
  layout.form_teams(1, t.resident_threads, t.held_bytes);
  if (layout.params.tiles == 1) {
    trim_team(layout);
    return whole(layout);
  }
  // Few threadgroups fit on a multiprocessor when each has a large stash. So the tiles are deep,
  // and each group waits for memory as seldom as it can.
  const uint64_t inputs = info(problem.op).inputs;
  const uint64_t depth = ceil_div(layout.full_depth(t.stream_depth), inputs);
  const uint64_t tiles = ceil_div(t.stream_bytes, inputs * depth * layout.pack_bytes());
  layout.form_teams(tiles, t.stream_threads, t.held_bytes, depth);
  if (layout.params.line_groups >= t.busy_groups) return whole(layout);

  layout.form_teams(1, t.part_threads, t.column_bytes * (layout.shares_sectors() ? 2 : 1));
  if (layout.parts() > 1) return split(layout);
  layout.form_teams(1, t.stream_threads, t.held_bytes);
  return whole(layout);
}

}  // namespace

Plan plan(const SoftmaxProblem& problem, const Tuning& tuning) {
  return plan_softmax(problem, tuning, "kernels/softmax/softmax.metal", 8);
}

Plan plan(const TangentProblem& problem, const Tuning& tuning) {
  return plan_softmax(problem, tuning, "kernels/softmax/tangent.metal", 16);
}

}  // namespace jmo::gpu
