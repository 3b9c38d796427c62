// The GPU planner for top-k.
#include <cmath>

#include "csrc/gpu/plan/planners.h"
#include "csrc/gpu/plan/search.h"

namespace jmo::gpu {
namespace {

// A thread that searches has this many loads in flight.
constexpr uint64_t kLoadsInFlight = 4;
// A round of argmax costs this many times more with 64-bit ranks than with 32-bit ranks.
constexpr uint64_t kWideRankCost = 4;
// A row needs this many blocks for each of the k results, or the block maxima would rule out too
// few.
constexpr uint64_t kFewestBlocks = 2;

// Lays out k rounds of argmax, and returns whether they suit these rows.
bool form_rounds(Layout& layout, const TopKProblem& problem) {
  const Tuning& t = layout.tuning;
  const Params& p = layout.params;
  const uint64_t cost = info(problem.input).bytes == 4 ? kWideRankCost : 1;
  if (problem.k * p.inner_dim.size * cost > t.argmax_work) return false;
  uint64_t depth = layout.full_depth(16);
  const auto lanes = [&](uint64_t depth) { return ceil_pow2(ceil_div(p.slots, depth)); };
  // With few rows, more lanes shorten each round.
  const auto spreads = [&] {
    return depth > layout.full_depth(t.argmax_depth) || p.lines * lanes(depth) < t.busy_threads / 2;
  };
  while (depth > 1 && lanes(depth / 2) <= kSimdWidth && spreads()) depth /= 2;
  layout.form_groups(lanes(depth), t.threads, 0);
  layout.cut_tiles(depth);
  layout.resident = true;
  return lanes(depth) <= kSimdWidth;
}

// Cuts the rows into blocks, and returns the workspace that they take, or 0 if blocks do not pay.
// The size of a block is chosen so that there are about as many block maxima to search as there are
// entries in k blocks.
uint64_t form_blocks(Layout& layout, const TopKProblem& problem) {
  const Tuning& t = layout.tuning;
  const Params& p = layout.params;
  const auto even = static_cast<uint64_t>(std::sqrt(p.inner_dim.size / problem.k));
  const uint64_t packs =
      std::max(ceil_pow2(even / layout.width), t.block_bytes / layout.pack_bytes());
  const uint64_t depth = std::min(layout.full_depth(t.depth), packs);
  layout.form_groups(std::min(packs / depth, kSimdWidth), t.part_threads, 0);
  layout.cut_tiles(depth);
  const uint64_t bytes = p.lines * (p.tiles + problem.k) * sizeof(uint32_t);
  // With few rows, the second launch costs more than one threadgroup's passes over a short row.
  const uint64_t shortest = t.blocks_from * (p.lines < t.multiprocessors ? 8 : 1);
  const bool pays = p.inner_dim.size >= shortest && p.tiles >= kFewestBlocks * problem.k;
  return pays && bytes <= std::min(problem.workspace_allowance(), t.workspace_bytes) ? bytes : 0;
}

// Launches the selection, with one threadgroup for each row. If `block` is not zero, the maxima of
// blocks of that size are already in the workspace.
void launch_select(Plan& plan, Layout layout, uint64_t k, uint64_t block) {
  const Tuning& t = layout.tuning;
  const Params& p = layout.params;
  const uint64_t entries = block ? std::max(p.tiles, k * block) : p.inner_dim.size;
  uint64_t threads = ceil_pow2(std::max(entries / t.select_entries, k / 4));
  while (2 * threads * p.lines <= t.busy_threads && threads * kLoadsInFlight < entries)
    threads *= 2;
  layout.threads = layout.lanes =
      std::clamp(threads, kSimdWidth, std::min(t.stream_threads, t.max_threads));
  layout.depth = kLoadsInFlight;
  layout.scratch_bytes = 0;

  const Histogram histogram = Histogram::of(layout, sizeof(uint32_t));
  uint64_t batch = std::clamp<uint64_t>(ceil_pow2(k), 2, t.sorted_entries);
  const auto batch_bytes = [&] { return batch * sizeof(uint64_t) + 16; };
  while (batch > 2 && batch_bytes() + histogram.bytes() > t.shared_bytes) batch /= 2;
  histogram.describe(layout.config);
  layout.config.number("block", block);
  layout.config.number("batch", batch);
  layout.config.number("batch_bytes", batch_bytes());
  layout.config.label += "_b" + std::to_string(block) + "_k" + std::to_string(batch);
  layout.launch(plan, "Select", p.lines, batch_bytes() + histogram.bytes());
}

}  // namespace

Plan plan(const TopKProblem& problem, const Tuning& tuning) {
  Layout rows(problem, tuning, "kernels/top_k/top_k.metal", 0);
  rows.params.selected = problem.k;
  Plan plan;
  if (Layout layout = rows; form_rounds(layout, problem)) {
    plan.strategy = "short_top_k";
    layout.launch(plan, "Rounds", layout.params.line_groups);
    return plan;
  }
  plan.workspace_bytes = form_blocks(rows, problem);
  plan.strategy = plan.workspace_bytes ? "split_top_k" : "top_k";
  if (plan.workspace_bytes) {
    rows.launch(plan, "BlockMaxima", ceil_div(rows.params.lines * rows.params.tiles, rows.teams()));
  }
  launch_select(plan, rows, problem.k,
                plan.workspace_bytes ? rows.lanes * rows.depth * rows.width : 0);
  return plan;
}

}  // namespace jmo::gpu
