// The GPU planner for the fills.
#include "csrc/gpu/plan/layout.h"
#include "csrc/gpu/plan/planners.h"

namespace jmo::gpu {

Plan plan(const FillProblem& problem, const Tuning& t) {
  const uint64_t bytes = problem.bytes();
  if (problem.byte && bytes % t.byte_fill_unit == 0 && bytes <= t.byte_fill_limit) {
    return {"byte_fill", {}, 0, problem.byte};
  }
  const OpInfo& op = info(problem.op);
  Layout layout(problem, t, "kernels/fill/fill.metal", 0);
  layout.config.number("fields", op.fields);
  layout.config.flag("fused", problem.fused);
  layout.form_teams(1, t.part_threads, 0, op.light ? 0 : layout.busy_depth());

  Params& p = layout.params;
  const uint64_t waves = p.line_groups * p.tiles * layout.threads / (t.busy_threads + 1);
  const uint64_t walk =
      std::clamp<uint64_t>(waves / kManyWaves, 1, op.light ? t.fill_tiles : t.busy_tiles);
  p.period = problem.period;
  p.parts = std::min<uint64_t>(ceil_div(p.tiles, walk), UINT32_MAX);
  p.part_tiles = ceil_div(p.tiles, p.parts);
  Plan plan{"fill", {}, 0, {}};
  layout.launch(plan, "Fill", p.line_groups * p.parts);
  return plan;
}

}  // namespace jmo::gpu
