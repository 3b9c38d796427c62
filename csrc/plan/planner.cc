#include "csrc/plan/planner.h"

#include <algorithm>
#include <numeric>
#include <string>

#include "csrc/core/error.h"

namespace jmo {
namespace {

constexpr uint64_t kSimdWidth = 32;
constexpr uint64_t kPackBytes = 16;
constexpr uint64_t kCacheLineBytes = 128;
constexpr uint64_t kSectorBytes = 32;
constexpr uint64_t kTileElements = 32;  // a thread tracks them in one word
constexpr uint64_t kMaxScratchBytes = 16 * 1024;
constexpr uint64_t kManyWaves = 6;
constexpr uint64_t kLongPartTiles = 32;
constexpr uint64_t kFoldedRows = 32;  // the fewest; else merging would be most of the work
constexpr uint64_t kMaxBins = 2048;   // three rounds settle an f32

uint64_t ceil_div(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

uint64_t ceil_pow2(uint64_t n) {
  uint64_t power = 1;
  while (power < n) power *= 2;
  return power;
}

// Rounds up to 1, 2, 3, 4, 6, 8, 12 or 16, so that few kernels cover all lengths.
uint64_t depth_class(uint64_t depth) {
  const uint64_t power = ceil_pow2(depth);
  return depth <= power / 4 * 3 ? power / 4 * 3 : power;
}

// Fills in a kernel (k_) and its parameters (p_), step by step. docs/design.md has the outline.
class Planner {
 public:
  Planner(const Problem& problem, const Tuning& tuning, const Placement& placement)
      : problem_(problem),
        tuning_(tuning),
        placement_(placement),
        reduces_(info(problem.op).reduces()),
        element_bytes_(info(problem.input).bytes) {
    k_.op = problem.op;
    k_.input = problem.input;
    k_.output = problem.output;
    k_.index = problem.index;
    k_.rows = problem.geometry.rows;
    k_.nested = problem.geometry.reduced.size() > 1;
    k_.masked = problem.has_mask;
    k_.scaled = problem.has_scale;
    k_.limited = problem.has_lengths;
    k_.fused = problem.fused && problem.op == Op::kUniform;
    k_.state_bytes = info(problem.op).family == Family::kSoftmax ? 8 : 16;
    k_.fold = choose_fold();
    choose_packs();
    describe_lines();
    k_.wide_ordinals =
        info(problem_.op).indexed && p_.slots * k_.fold * (k_.width / results()) >= UINT32_MAX;
  }

  Plan plan() {
    switch (info(problem_.op).family) {
      case Family::kReduce:
        return plan_reduction();
      case Family::kSample:
        return plan_sample();
      case Family::kFill:
        return plan_fill();
      default:
        return plan_softmax();
    }
  }

 private:
  Plan plan_reduction() {
    const Tuning& t = tuning_;
    if (k_.rows) {
      form_teams(info(problem_.op).light ? 1 : t.row_tiles, t.reduce_threads, 0);
      // A tile with an edge in it is slow, so put more tiles between the edges.
      if (k_.ragged || p_.slots % (k_.lanes * k_.depth) != 0) {
        form_teams(t.edged_row_tiles, t.reduce_threads, 0);
      }
    } else {
      form_teams(t.column_tiles, t.reduce_threads, t.column_bytes);
      // Longer walks pay if they turn a few waves of groups into one that is nearly full.
      const uint64_t fewer = ceil_pow2(t.busy_threads / p_.lines + 1) / 2;
      if (fewer < k_.lanes && fewer * p_.lines > t.busy_threads / 4 * 3) {
        form_groups(fewer, t.part_threads, t.column_bytes);
        cut_tiles(k_.depth);
      }
    }
    // With few lines, more lanes cost less than a second launch.
    if (p_.line_groups * k_.threads <= t.busy_threads / 2) {
      form_teams(1, t.reduce_threads, t.column_bytes);
    }
    return split_parts() > 1 || k_.fold > 1 ? split() : whole();
  }

  Plan plan_softmax() {
    const Tuning& t = tuning_;
    if (k_.fold > 1) {
      form_teams(1, t.part_threads, t.column_bytes);
      return split();
    }
    form_teams(1, t.resident_threads, t.held_bytes);
    if (p_.tiles == 1) {
      trim_team();
      return whole();
    }
    // Few groups fit beside a large stash, so each waits for memory as seldom as it can.
    const uint64_t depth = ceil_div(full_depth(t.stream_depth), inputs());
    const uint64_t tiles = ceil_div(t.stream_bytes, inputs() * depth * pack_bytes());
    form_teams(tiles, t.stream_threads, t.held_bytes, depth);
    if (p_.line_groups >= t.busy_groups) return whole();

    form_teams(1, t.part_threads, t.column_bytes * (shares_sectors() ? 2 : 1));
    if (split_parts() > 1) return split();
    form_teams(1, t.stream_threads, t.held_bytes);
    return whole();
  }

  Plan plan_sample() {
    Plan cutoffs;
    Planner(*this).launch_cutoffs(cutoffs);
    // Shallower than a fill, so that a few rows still spread over many groups.
    form_teams(1, tuning_.part_threads, 0, ceil_div(busy_depth(), 2));
    Plan plan = split_parts() > 1 ? split() : whole();
    plan.launches.insert(plan.launches.begin(), cutoffs.launches.begin(), cutoffs.launches.end());
    plan.strategy = plan.workspace_bytes ? "split_sample" : "sample";
    return plan;
  }

  // A group has a whole row, since each round of its selection depends on the one before.
  void launch_cutoffs(Plan& plan) {
    form_teams(1, tuning_.stream_threads, 0);
    k_.threads = k_.lanes = std::max<uint64_t>(k_.lanes, kSimdWidth);
    cut_tiles(depth_class(std::min<uint64_t>(k_.depth, ceil_div(p_.slots, k_.lanes))));
    k_.bins = std::min<uint64_t>(k_.threads * 8, kMaxBins);
    launch(plan, p_.line_groups = p_.lines, kBinBytes * k_.bins + kHistogramExtraBytes);
  }

  Plan plan_fill() {
    const Tuning& t = tuning_;
    Plan plan;
    const uint64_t bytes = p_.elements * element_bytes_;
    if (problem_.byte && bytes % t.byte_fill_unit == 0 && bytes <= t.byte_fill_limit) {
      plan.strategy = "byte_fill";
      plan.byte = problem_.byte;
      return plan;
    }
    plan.strategy = "fill";
    const bool light = info(problem_.op).light;
    form_teams(1, t.part_threads, 0, light ? full_depth(t.depth) : busy_depth());
    const uint64_t waves = p_.line_groups * p_.tiles * k_.threads / (t.busy_threads + 1);
    const uint64_t walk =
        std::clamp<uint64_t>(waves / kManyWaves, 1, light ? t.fill_tiles : t.busy_tiles);
    p_.parts = std::min<uint64_t>(ceil_div(p_.tiles, walk), UINT32_MAX);
    p_.part_tiles = ceil_div(p_.tiles, p_.parts);
    launch(plan, p_.line_groups * p_.parts);
    return plan;
  }

  const Dim& contiguous() const {
    return (k_.rows ? problem_.geometry.reduced : problem_.geometry.kept).back();
  }

  uint64_t pack_bytes() const { return k_.width * element_bytes_; }
  uint64_t inputs() const { return info(problem_.op).inputs; }
  uint64_t teams() const { return k_.threads / k_.lanes; }
  uint64_t results() const { return k_.rows ? 1 : k_.width; }

  uint64_t workspace_allowance() const {
    return std::max<uint64_t>(problem_.geometry.elements() * element_bytes_ / 100, kMiB);
  }

  uint64_t workspace_limit() const {
    return std::min(workspace_allowance(), placement_.workspace_bytes);
  }

  uint64_t choose_fold() const {
    const Geometry& geometry = problem_.geometry;
    if (k_.rows || k_.nested || k_.masked || geometry.kept.size() > 1) return 1;
    // Misaligned reads cost far less than misaligned writes.
    const uint64_t from = tuning_.fold_from * (reduces_ ? 16 : 1);
    if (!placement_.aligned || geometry.elements() * element_bytes_ < from) return 1;
    // Every folded column needs a state, and should be allowed a few.
    const uint64_t columns = geometry.lines();
    const uint64_t room = std::min(workspace_allowance() / 4, placement_.workspace_bytes);
    const uint64_t most =
        std::min(room / (columns * k_.state_bytes), geometry.line_length() / kFoldedRows);
    uint64_t fold = tuning_.fold_bytes / std::gcd(columns * element_bytes_, tuning_.fold_bytes);
    while (fold > 1 && fold > most) fold /= 2;
    return fold;
  }

  void choose_packs() {
    uint64_t full = placement_.aligned ? kPackBytes / element_bytes_ : 1;
    if (!k_.rows) full = std::min(full, tuning_.column_width);
    const uint64_t size = contiguous().size * k_.fold;
    // Where SIMD groups write parts of one cache line at different times, each part costs as much
    // as the whole. Long rows can afford the idle lanes that avoid this.
    const bool long_rows = !reduces_ && full > 1 && size / full >= tuning_.framed_from;
    const uint64_t frame = long_rows ? kCacheLineBytes / element_bytes_ : full;
    k_.ragged = k_.rows && size % frame != 0 && size / full >= tuning_.ragged_from;
    k_.width = k_.ragged ? full : std::gcd(size, full);
    k_.frame = k_.ragged ? frame : k_.width;
    k_.ragged |= problem_.geometry.line_length() % k_.fold != 0;
  }

  void describe_lines() {
    const Geometry& geometry = problem_.geometry;
    if (geometry.kept.size() + geometry.reduced.size() > kMaxDims) {
      throw InvalidArgument("the array has too many dimensions that cannot be merged");
    }
    p_.elements = geometry.elements();
    p_.columns = geometry.lines();
    p_.lines = geometry.lines() * k_.fold / results();
    p_.period = problem_.period;
    p_.along = geometry.reduced.back();
    p_.mask_step = contiguous().mask_stride;
    p_.correction = static_cast<float>(problem_.correction);
    p_.kept_rank = geometry.kept.size();
    p_.outer_rank = geometry.reduced.size() - 1;
    Dim* outer = std::copy(geometry.kept.rbegin(), geometry.kept.rend(), p_.dims);
    std::copy(geometry.reduced.rbegin() + 1, geometry.reduced.rend(), outer);

    if (k_.rows) {
      const uint64_t longest_lead = k_.frame - std::gcd<uint64_t>(p_.along.size, k_.frame);
      p_.segment_slots = ceil_div(longest_lead + p_.along.size, k_.width);
    } else {
      p_.segment_slots = p_.along.size = ceil_div(p_.along.size, k_.fold);
      p_.along.stride *= k_.fold;
      p_.dims[0].size = p_.dims[0].size * k_.fold / k_.width;
      p_.dims[0].stride *= k_.width;
      p_.dims[0].mask_stride *= k_.width;
    }
    p_.slots = geometry.line_length() / geometry.reduced.back().size * p_.segment_slots;
  }

  // Narrow packs go deeper, to keep as many bytes in flight. A nested pack costs a division.
  uint64_t full_depth(uint64_t wide_loads) const {
    const uint64_t most = k_.nested ? 4 : 16;
    return std::min({wide_loads * kPackBytes / pack_bytes(), kTileElements / k_.width, most});
  }

  // Where arithmetic binds, a deeper tile would only be more code.
  uint64_t busy_depth() const {
    return std::min(ceil_div(tuning_.busy_elements, k_.width), full_depth(tuning_.depth));
  }

  // Columns need several teams side by side for their loads to coalesce.
  uint64_t min_teams(uint64_t column_bytes, uint64_t threads) const {
    if (k_.rows) return 1;
    return std::min({column_bytes / pack_bytes(), ceil_pow2(p_.dims[0].size), threads});
  }

  uint64_t scratch_bytes() const {
    if (k_.rows) return k_.lanes > kSimdWidth ? kSimdWidth * k_.state_bytes : 0;
    const uint64_t layers = k_.threads / std::max(teams(), kSimdWidth);
    return layers > 1 ? ceil_div(layers * teams() * k_.width * k_.state_bytes, 16) * 16 : 0;
  }

  // Gives each line enough lanes to finish in `tiles` tiles, in groups of up to `most_threads`.
  void form_teams(uint64_t tiles, uint64_t most_threads, uint64_t column_bytes) {
    form_teams(tiles, most_threads, column_bytes, full_depth(tuning_.depth));
  }

  void form_teams(uint64_t tiles, uint64_t most_threads, uint64_t column_bytes, uint64_t depth) {
    uint64_t lanes = ceil_pow2(ceil_div(p_.slots, depth * tiles));
    if (k_.rows) {
      const uint64_t least = reduces_ ? std::min(tuning_.reduce_lanes, ceil_div(p_.slots, depth))
                                      : std::min(tuning_.softmax_lanes, ceil_div(p_.slots, 3));
      lanes = std::max({lanes, ceil_pow2(least), uint64_t{k_.frame / k_.width}});
    }
    form_groups(lanes, most_threads, column_bytes);
    cut_tiles(depth_class(std::min(depth, ceil_div(p_.slots, k_.lanes))));
  }

  void form_groups(uint64_t lanes, uint64_t most_threads, uint64_t column_bytes) {
    for (uint64_t limit = std::min(most_threads, tuning_.max_threads);; limit /= 2) {
      const uint64_t teams = min_teams(column_bytes, limit);
      k_.lanes = std::min(lanes, limit / teams);
      k_.threads = std::min(std::max(tuning_.threads, k_.lanes * teams), limit);
      k_.scratch_bytes = scratch_bytes();
      if (k_.scratch_bytes <= std::min(kMaxScratchBytes, tuning_.shared_bytes)) break;
    }
    p_.line_groups = ceil_div(p_.lines, teams());
  }

  void cut_tiles(uint64_t depth) {
    k_.depth = depth;
    p_.tiles = p_.part_tiles = ceil_div(p_.slots, k_.lanes * depth);
  }

  // A resident row pays for its idle lanes, so it drops the SIMD groups that it does not need.
  void trim_team() {
    if (!k_.rows || k_.lanes < 4 * kSimdWidth || teams() > 2) return;
    k_.threads = k_.lanes = ceil_div(p_.slots, full_depth(tuning_.depth) * kSimdWidth) * kSimdWidth;
    p_.line_groups = p_.lines;
    cut_tiles(depth_class(ceil_div(p_.slots, k_.lanes)));
  }

  // Whether neighbouring groups of a softmax write parts of the same memory sectors. They must then
  // do it at nearly the same time, which short parts see to.
  bool shares_sectors() const {
    return !reduces_ && !k_.rows &&
           contiguous().size * k_.fold * element_bytes_ % kSectorBytes != 0;
  }

  uint64_t bytes_per_part() const { return p_.lines * results() * k_.state_bytes; }

  uint64_t split_parts() const {
    if (p_.tiles < tuning_.split_from) return 1;
    // One full wave of groups is best. Failing that, so many that the last wave hardly matters.
    const uint64_t threads = p_.line_groups * k_.threads;
    const uint64_t busy = tuning_.busy_threads * (shares_sectors() ? kManyWaves : 1);
    const uint64_t wanted =
        threads <= busy ? std::min(p_.tiles, busy / threads)
                        : std::min(p_.tiles / kLongPartTiles, ceil_div(kManyWaves * busy, threads));
    return std::max<uint64_t>(std::min(wanted, workspace_limit() / bytes_per_part()), 1);
  }

  Plan whole() {
    Plan plan;
    k_.resident = !reduces_ && p_.tiles == 1;
    if (k_.rows) {
      plan.strategy = p_.tiles > 1 ? "streamed" : k_.lanes < kSimdWidth ? "tiny" : "resident";
    } else {
      plan.strategy = p_.tiles > 1 ? "streamed_columns" : "resident_columns";
    }
    uint64_t stash_bytes = 0;
    if (!reduces_ && !k_.resident) {
      const uint64_t tile_bytes = inputs() * k_.depth * k_.threads * pack_bytes();
      const uint64_t room =
          std::min(tuning_.stash_bytes * k_.threads, tuning_.shared_bytes - k_.scratch_bytes);
      p_.stashed_tiles = std::min(p_.tiles - 1, room / tile_bytes);
      k_.stashes = p_.stashed_tiles > 0;
      stash_bytes = p_.stashed_tiles * tile_bytes;
    }
    launch(plan, p_.line_groups, stash_bytes);
    return plan;
  }

  Plan split() {
    Plan plan;
    plan.strategy = k_.rows ? "split" : "split_columns";
    p_.part_tiles = ceil_div(p_.tiles, split_parts());
    p_.parts = p_.partials = ceil_div(p_.tiles, p_.part_tiles);
    plan.workspace_bytes = p_.parts * bytes_per_part();

    k_.suspends = true;
    launch(plan, p_.line_groups * p_.parts);
    k_.resumes = true;
    k_.suspends = false;
    // Every part of a softmax needs its line's total. If that is long to merge, merge it once.
    if (reduces_ || p_.parts > k_.lanes || k_.fold > 1) {
      Planner(*this).launch_merge(plan);
      p_.partials = 1;
    }
    if (!reduces_) launch(plan, p_.line_groups * p_.parts);
    return plan;
  }

  // Its lanes take partial states instead of packs, so it has teams of its own.
  void launch_merge(Plan& plan) {
    if (k_.fold > 1) {
      p_.parts = p_.partials = p_.parts * k_.fold;
      k_.fold = k_.width = k_.frame = 1;
      k_.ragged = false;
      describe_lines();
    }
    form_groups(ceil_pow2(ceil_div(p_.parts, 2)), tuning_.part_threads, pack_bytes());
    k_.depth = 1;
    k_.suspends = !reduces_;
    launch(plan, p_.line_groups);
  }

  void launch(Plan& plan, uint64_t groups, uint64_t more_shared_bytes = 0) {
    const uint64_t most = tuning_.max_grid_threads / k_.threads;
    const auto shared = std::max<uint32_t>(k_.scratch_bytes + more_shared_bytes, 16);
    for (p_.first_group = 0; p_.first_group < groups; p_.first_group += most) {
      const auto count = static_cast<uint32_t>(std::min(most, groups - p_.first_group));
      plan.launches.push_back({k_, p_, count, shared});
    }
  }

  const Problem& problem_;
  const Tuning& tuning_;
  const Placement& placement_;
  const bool reduces_;
  const uint64_t element_bytes_;
  KernelSpec k_{};
  Params p_{};
};

}  // namespace

Placement placement_of(const Buffers& buffers) {
  const auto aligned = [&](Slot slot) {
    return reinterpret_cast<uintptr_t>(buffers[slot].data) % kPackBytes == 0;
  };
  return {
      aligned(kInput) && aligned(kTangent) && aligned(kMask) && aligned(kOutput) && aligned(kIndex),
      aligned(kWorkspace) ? buffers[kWorkspace].bytes : 0};
}

bool has_gpu_kernel(const Problem& problem) {
  return problem.input != DType::kF64 && problem.output != DType::kF64;
}

Plan make_plan(const Problem& problem, const Tuning& tuning, const Placement& placement) {
  if (!has_gpu_kernel(problem)) throw InvalidArgument("there is no GPU kernel for float64");
  return Planner(problem, tuning, placement).plan();
}

}  // namespace jmo
