// Runs attention's backward pass as walks. A task walks along some of a unit's keys, or some of its
// rows. It keeps two kinds of sums. The "passing" sums are for the few keys or rows that it is at,
// so they stay in the cache however long the walk is. The "held" sums are for the whole other side.
#include "csrc/cpu/attention/gradient_plan.h"

namespace jmo::cpu {
namespace {

// A walk along the rows takes this many at a time, so that they share the cost of reading the keys.
constexpr int kPassingRows = 4 * kGradientRows;

// Calls visit(block, offset) for each tile of a block's rows, with its offset among them.
template <class Visit>
void for_each_tile(const Block& block, Visit visit) {
  Block tile = block;
  for (int i = 0; i < pieces(length(block.rows), kGradientRows); ++i) {
    tile.rows = piece(block.rows, kGradientRows, i);
    visit(tile, i * kGradientRows);
  }
}

}  // namespace

// Calls walk(unit, part, passing, held, scratch) for each part of each unit, with the held sums at
// zero. After a unit's last walk, it calls finish(unit, held, scratch) with their total.
template <class Walk, class Finish>
void GradientPlan::walk_parts(const Side& side, size_t passing_floats, size_t held_floats,
                              Walk walk, Finish finish) const {
  const int parts = side.parts();
  const uint64_t tasks = units_ * parts, workers = std::min(threads_, tasks);
  const Slots passing(workers, passing_floats * sizeof(float));
  const Slots held(parts > 1 ? tasks : workers, held_floats * sizeof(float));
  std::vector<std::atomic<int>> parts_done(parts > 1 ? units_ : 0);
  share_tasks(pool_, workers, tasks, [&](uint64_t task, uint64_t worker) {
    const uint64_t unit = task / parts, first = parts > 1 ? unit * parts : worker;
    const int part = task % parts;
    std::fill_n(held[first + part], held_floats, 0.0f);
    walk(unit, side.part_at(part), passing[worker], held[first + part], scratch_[worker]);
    if (parts == 1 || ++parts_done[unit] == parts) {
      finish(unit, add_parts(parts, held_floats, [&](int i) { return held[first + i]; }),
             scratch_[worker]);
    }
  });
}

void GradientPlan::start_queries(const Block& block, void* scratch) const {
  for_each_tile(block,
                [&](const Block& tile, int) { kernels_.start_queries(call_, tile, scratch); });
}

void GradientPlan::write_queries(const Block& block, float* sums, void* scratch) const {
  for_each_tile(block, [&](const Block& tile, int offset) {
    kernels_.write_queries(call_, tile, sums + offset * pitch_, scratch);
  });
}

void GradientPlan::walk_along_keys() const {
  const size_t tile_floats = length(keys_[0]) * pitch_;
  const auto whole = [&](uint64_t unit) { return block_of(unit, {0, rows_.size}); };
  // If a unit has several parts, they all read what start_queries writes, so it must run first.
  const bool starts_early = keys_.parts() > 1;
  if (starts_early) {
    share_tasks(pool_, threads_, units_, [&](uint64_t unit, uint64_t worker) {
      start_queries(whole(unit), scratch_[worker]);
    });
  }
  const auto walk = [&](uint64_t unit, Range part, float* passing, float* held, void* scratch) {
    const Block block = whole(unit);
    const GradientSums sums = {held, passing, passing + tile_floats};
    if (!starts_early) start_queries(block, scratch);
    for (int i = 0; i < pieces(length(part), kTileKeys); ++i) {
      const Range keys = piece(part, kTileKeys, i);
      std::fill_n(passing, 2 * tile_floats, 0.0f);
      kernels_.add_terms(call_, block, keys, sums, scratch);
      kernels_.write_keys(call_, block, keys, sums);
    }
  };
  const auto finish = [&](uint64_t unit, float* held, void* scratch) {
    write_queries(whole(unit), held, scratch);
  };
  walk_parts(keys_, 2 * tile_floats, rows_.size * pitch_, walk, finish);
}

// The keys must be a single tile.
void GradientPlan::walk_along_rows() const {
  const size_t tile_floats = keys_.size * pitch_;
  const auto walk = [&](uint64_t unit, Range part, float* passing, float* held, void* scratch) {
    Block block = block_of(unit, {});
    // Going from the last rows to the first, as add_terms does, keeps the order of each sum.
    for (int i = pieces(length(part), kPassingRows); i-- > 0;) {
      block.rows = piece(part, kPassingRows, i);
      std::fill_n(passing, length(block.rows) * pitch_, 0.0f);
      start_queries(block, scratch);
      kernels_.add_terms(call_, block, keys_[0], {passing, held, held + tile_floats}, scratch);
      write_queries(block, passing, scratch);
    }
  };
  const auto finish = [&](uint64_t unit, float* held, void*) {
    kernels_.write_keys(call_, block_of(unit, {}), keys_[0], {nullptr, held, held + tile_floats});
  };
  walk_parts(rows_, std::min(rows_.part, kPassingRows) * pitch_, 2 * tile_floats, walk, finish);
}

}  // namespace jmo::cpu
