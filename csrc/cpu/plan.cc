// Chooses how a softmax or a reduction reads its tiles, and the sizes of its groups and parts.
#include "csrc/cpu/plan.h"

#include <algorithm>

namespace jmo::cpu {
namespace {

// Vectors with fewer lanes than this are cut as if they had this many.
constexpr uint64_t kLeastUnit = 8;

// The next five constants count elements.

// Below this size of tile, a gather beats a call for each tile.
constexpr uint64_t kSmallTile = 128;
// A second pass finds this many elements still in the cache.
constexpr uint64_t kRowGroup = 16 << 10;
// A second pass finds this many in the next level of cache.
constexpr uint64_t kWholeRow = 256 << 10;
// That level holds this many elements with a stash beside them.
constexpr uint64_t kWholeColumns = 96 << 10;
// This many elements repay handing a task to another thread.
constexpr uint64_t kTask = 64 << 10;

constexpr uint64_t kEnoughTasks = 32;
// This many adjacent columns still stream well from memory.
constexpr uint64_t kNarrowestGroup = 128;
// This many steps repay the merge of a part.
constexpr uint64_t kShortestPart = 64;

// Returns the length below which merging the lanes of each row costs more than transposing the rows
// into columns.
uint64_t shortest_row(Op op, const Plan& plan) {
  if (op == Op::kSoftmaxTangent) return 2 * plan.unit;
  if (op == Op::kSoftmax) return 4 * plan.unit;
  return info(op).light ? 6 * plan.unit : plan.row_batch();
}

// Returns whether simd/short_rows.h is the fastest way to reduce rows of this length. It merges a
// row's lanes after every pass, so an op with more passes needs longer rows to gain.
bool suits_short_rows(Op op, uint64_t length, uint64_t lanes, uint64_t unit) {
  switch (op) {
    case Op::kSoftmaxTangent:
      return length >= lanes && length < 4 * unit;
    case Op::kLogSoftmax:
    case Op::kLogSoftmaxJvp:
    case Op::kLogSoftmaxVjp:
      return length >= 32 && length < 128;
    case Op::kVar:
    case Op::kLogSumExp:
    case Op::kStatistics:
    case Op::kStatisticsWithGap:
      return length >= 4 * unit && length < 16 * unit;
    default:
      return info(op).light && length >= lanes && length < 16 * unit;
  }
}

uint64_t round_up(uint64_t a, uint64_t unit) { return ceil_div(a, unit) * unit; }

// Rounds `a` down to a multiple of `unit`, unless that would leave nothing.
uint64_t trim(uint64_t a, uint64_t unit) {
  return a < unit ? std::max<uint64_t>(a, 1) : a / unit * unit;
}

void choose_access(const Problem& problem, const Arrays& arrays, uint64_t lanes, Plan& plan) {
  const Geometry& geometry = problem.geometry;
  const uint64_t segment = geometry.reduced.back().size;
  const uint64_t width = geometry.kept.back().size;
  const bool is_long = segment >= shortest_row(problem.op, plan);
  const bool wastes_lanes = !geometry.rows && width < lanes && 2 * width <= plan.unit;
  plan.short_rows = geometry.rows && geometry.reduced.size() == 1 && !arrays.mask &&
                    !arrays.lengths && suits_short_rows(problem.op, segment, lanes, plan.unit);
  if (wastes_lanes && is_long && geometry.reduced.size() == 1 && !arrays.mask) {
    plan.access = Access::kUnzipped;
    plan.rows = true;
  } else if (geometry.rows ? is_long || plan.short_rows : segment * width >= kSmallTile) {
    plan.access = Access::kStrided;
    plan.rows = geometry.rows;
  } else if (geometry.rows && geometry.reduced.size() == 1) {
    plan.access = Access::kTransposed;
    plan.rows = false;
  } else {
    plan.access = Access::kGathered;
    plan.rows = geometry.lines() < plan.unit && plan.line_length >= plan.row_batch();
  }
  // Only the kernels for rows can end a line early. For columns, the lengths become a mask.
  plan.masked = arrays.mask || (arrays.lengths && !plan.rows);
  plan.tabled =
      plan.access == Access::kGathered || (plan.access == Access::kTransposed && arrays.mask);
}

// Returns the most elements that a tile can hold. There is no limit unless something is copied.
uint64_t tile_capacity(const Problem& problem, const Arrays& arrays, const Plan& plan) {
  const bool copied = plan.access != Access::kStrided || plan.kernels.widen ||
                      (arrays.mask && problem.geometry.contiguous().mask_stride == 0);
  if (!copied) return UINT64_MAX;
  return kStageBytes / std::max({plan.kernels.tile_bytes, info(problem.input).bytes, size_t{4}});
}

void choose_groups(const Problem& problem, const Arrays& arrays, Plan& plan) {
  const Geometry& geometry = problem.geometry;
  const Kernels& kernels = plan.kernels;
  const bool strided = plan.access == Access::kStrided;
  const uint64_t capacity = tile_capacity(problem, arrays, plan);
  const uint64_t segment = strided ? geometry.reduced.back().size : plan.line_length;

  uint64_t most = kStateBytes / kernels.state_bytes;
  if (plan.rows) {
    most = plan.short_rows ? most * kernels.lanes : std::min<uint64_t>(most, kMaxRows);
    most = std::min(most, std::min(capacity, kRowGroup) / segment);
    if (plan.access == Access::kGathered) most = plan.unit;
  } else if (strided) {
    most = std::min(most * kernels.lanes, capacity / kBatch);
    const uint64_t cached = kWholeColumns / plan.line_length;
    if (kernels.in_cache && cached >= kNarrowestGroup) most = std::min(most, cached);
  } else {
    most = std::min<uint64_t>(
        {most * kernels.lanes, kMaxGathered, capacity / std::min(segment, plan.row_batch())});
  }
  // Columns that are unzipped together must stay in one group.
  const bool unzipped = plan.access == Access::kUnzipped;
  const uint64_t unit = unzipped ? geometry.kept.back().size : plan.unit;
  most = trim(unzipped ? std::max(most, unit) : most, unit);

  plan.run_lines = strided ? geometry.kept.back().size : geometry.lines();
  const uint64_t even = ceil_div(plan.run_lines, ceil_div(plan.run_lines, most));
  plan.group_lines = std::min({round_up(even, unit), most, plan.run_lines});
  plan.groups_per_run = ceil_div(plan.run_lines, plan.group_lines);
  plan.groups = geometry.lines() / plan.run_lines * plan.groups_per_run;
  plan.groups_per_task = ceil_div(kTask, plan.group_lines * plan.line_length);

  plan.tile_steps = capacity / plan.group_lines;
  if (plan.tabled) plan.tile_steps = std::min<uint64_t>(plan.tile_steps, kMaxGathered);
  if (plan.tile_steps < segment) {
    plan.tile_steps = trim(plan.tile_steps, plan.rows ? plan.row_batch() : kBatch);
  }
}

// Returns whether each group is a single tile that Kernels::in_cache can take.
bool fits_cache(const Problem& problem, const Plan& plan) {
  if (!plan.kernels.in_cache || problem.geometry.reduced.size() > 1) return false;
  if (plan.line_length > plan.tile_steps) return false;
  if (plan.rows) return plan.line_length <= kWholeRow;
  return plan.line_length <= kColumnSpan && plan.group_lines * plan.line_length <= kWholeColumns;
}

// Lines are split only if there are too few groups to keep the threads busy.
void choose_parts(Plan& plan) {
  const uint64_t bytes_per_part =
      plan.groups * plan.states(plan.group_lines) * plan.kernels.state_bytes;
  const uint64_t wanted = std::min(
      {ceil_div(kEnoughTasks, plan.groups), plan.group_lines * plan.line_length / kTask,
       plan.line_length / kShortestPart, plan.in_cache ? 1 : plan.scratch_bytes / bytes_per_part});
  plan.part_steps = round_up(ceil_div(plan.line_length, std::max<uint64_t>(wanted, 1)),
                             plan.rows ? plan.row_batch() : kBatch);
  plan.parts = ceil_div(plan.line_length, plan.part_steps);
}

}  // namespace

Group Plan::group(uint64_t index) const {
  const uint64_t first = index % groups_per_run * group_lines;
  return {index / groups_per_run * run_lines + first,
          static_cast<size_t>(std::min(group_lines, run_lines - first))};
}

Part Plan::part(uint64_t index) const {
  return {index * part_steps, std::min((index + 1) * part_steps, line_length)};
}

size_t Plan::states(size_t lines) const { return ceil_div(lines, kernels.lanes); }

uint64_t Plan::stash_bytes() const {
  if (!in_cache || !kernels.stashes) return 0;
  if (!rows)
    return round_up(group_lines, kernels.lanes) * round_up(line_length, kBatch) *
           kernels.value_bytes;
  // The output itself can hold the exponentials.
  if (kernels.tile_bytes == kernels.value_bytes) return 0;
  return group_lines * round_up(line_length, row_batch()) * kernels.value_bytes;
}

Plan make_plan(const Problem& problem, const Arrays& arrays, const Selectors& selectors) {
  Plan plan{};
  plan.unit = std::max(kLeastUnit, selectors.lanes);
  plan.transpose_words = selectors.transpose_words;
  plan.line_length = problem.geometry.line_length();
  plan.scratch_bytes = problem.workspace_allowance();
  choose_access(problem, arrays, selectors.lanes, plan);
  const bool turned = plan.access == Access::kTransposed || plan.access == Access::kUnzipped;
  plan.kernels = selectors.select_kernels(
      {problem.op, problem.input, problem.output, plan.rows, plan.masked, plan.short_rows, turned});
  choose_groups(problem, arrays, plan);
  plan.in_cache = fits_cache(problem, plan);
  choose_parts(plan);
  return plan;
}

}  // namespace jmo::cpu
