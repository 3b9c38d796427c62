// The GPU planner for the reductions.
#include "csrc/gpu/plan/reduce.h"

#include "csrc/gpu/plan/planners.h"

namespace jmo::gpu {

Layout reduction_layout(const Problem& problem, const Tuning& tuning, const char* file,
                        bool masked) {
  Layout layout(problem, tuning, file, 16, masked);
  layout.config.type("Output", problem.output);
  if (const OpInfo& op = info(problem.op); op.indexed) {
    const uint64_t ordinals = layout.params.slots * layout.bundle * layout.width / layout.results();
    layout.config.type("Index", problem.index);
    layout.config.flag("wide", ordinals >= UINT32_MAX);
    layout.config.flag("valued", op.yields == Yields::kSame);
  }
  return layout;
}

Plan launch_reduction(Layout& layout, const char* kernel) {
  Plan plan;
  if (layout.parts() > 1 || layout.bundle > 1) {
    plan = layout.launch_parts(kernel);
    layout.launch_merge(plan, kernel, false);
  } else {
    plan.strategy = layout.whole_strategy();
    layout.launch(plan, kernel, layout.params.line_groups);
  }
  return plan;
}

Plan plan(const ReduceProblem& problem, const Tuning& t) {
  Layout layout =
      reduction_layout(problem, t, "kernels/reduce/reduce.metal", bool(problem.call["mask"]));
  Params& p = layout.params;
  p.correction = static_cast<float>(problem.correction);
  if (layout.rows) {
    const OpInfo& op = info(problem.op);
    const uint64_t tiles = op.weighted ? t.weighted_row_tiles : t.row_tiles;
    layout.form_teams(op.light ? 1 : tiles, t.reduce_threads);
    // A tile that holds the edge of a row is slow, so such rows get more tiles between their edges.
    if (layout.ragged || p.slots % (layout.lanes * layout.depth) != 0) {
      layout.form_teams(t.edged_row_tiles, t.reduce_threads);
    }
  } else {
    layout.form_teams(t.column_tiles, t.reduce_threads, t.column_bytes);
    // Fewer lanes with longer walks pay if they turn a few waves of threadgroups into one that is
    // nearly full.
    const uint64_t fewer = ceil_pow2(t.busy_threads / p.lines + 1) / 2;
    if (fewer < layout.lanes && fewer * p.lines > t.busy_threads / 4 * 3) {
      layout.form_groups(fewer, t.part_threads, t.column_bytes);
      layout.cut_tiles(layout.depth);
    }
  }
  // With few lines, more lanes cost less than a second launch.
  if (p.line_groups * layout.threads <= t.busy_threads / 2) {
    layout.form_teams(1, t.reduce_threads, t.column_bytes);
  }
  return launch_reduction(layout, "Reduce");
}

}  // namespace jmo::gpu
