// Schedules attention's backward pass. The threads work apart, in walks, if there are enough units
// or if one side of the scores is a single tile. Otherwise they work together, in waves.
#include "csrc/cpu/attention/gradient_plan.h"

#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/planners.h"

namespace jmo::cpu {
namespace {

// Threads take whole units if that keeps this share of them busy.
constexpr double kBusyEnough = 0.85;
// The longest diagonal should have this many cells for each thread.
constexpr uint64_t kCellsPerThread = 8;

AttentionGradient gradient_of(const AttentionGradientProblem& problem, Attention call,
                              const AttentionKernels& kernels) {
  const auto array = [&](const char* name) { return elements_of(problem.call[name]); };
  const AttentionShape& shape = problem.shape;
  call.most_rows = std::min(shape.queries * call.group, kGradientRows);
  return {call,
          array("cotangent"),
          array("query_gradient"),
          array("key_gradient"),
          array("value_gradient"),
          array("bias_gradient"),
          problem.call["residual_cotangent"].as<float>(),
          problem.call["query_sums"].as<float>(),
          kernels.pitch(std::max(first_field_sum(shape) + shape.query_sums - 2, shape.value_size))};
}

}  // namespace

// A wave is some units that all the threads work on together. The scores of each part of each unit
// are cut into a grid, and the threads take one diagonal of it at a time. The cells on a diagonal
// share no row and no key, and the diagonals add up each sum in the order that a single task would.
class GradientPlan::Wave {
 public:
  Wave(const GradientPlan& plan, uint64_t most_units, int cuts)
      : plan_(plan),
        rows_(plan.rows_),
        keys_(plan.keys_),
        row_step_(round_up(pieces(rows_.part, cuts), rows_.tile)),
        key_step_(round_up(pieces(keys_.part, cuts), keys_.tile)),
        query_sums_(most_units * keys_.parts(), rows_.size * plan.pitch_ * sizeof(float)),
        key_sums_(most_units * rows_.parts() * 2, keys_.size * plan.pitch_ * sizeof(float)) {}

  void run(uint64_t first_unit, uint64_t units) {
    first_unit_ = first_unit, units_ = units;
    for_each_tile(&Wave::start_rows, &Wave::start_keys);
    const int down = pieces(rows_.part, row_step_), across = pieces(keys_.part, key_step_);
    std::vector<Cell> cells;
    for (int diagonal = 0; diagonal < down + across - 1; ++diagonal) {
      cells.clear();
      const Range columns = overlap({0, across}, {diagonal - down + 1, diagonal + 1});
      for (int column = columns.begin; column < columns.end; ++column) {
        gather(down - 1 - (diagonal - column), column, cells);
      }
      share_tasks(plan_.pool_, plan_.threads_, cells.size(), [&](uint64_t task, uint64_t worker) {
        add(cells[task], plan_.scratch_[worker]);
      });
    }
    for_each_tile(&Wave::write_rows, &Wave::write_keys);
  }

 private:
  struct Cell {
    uint64_t unit;
    Block block;
    Range keys;
  };
  using TileTask = void (Wave::*)(uint64_t unit, Range tile, void* scratch) const;

  float* query_sums(uint64_t unit, int key_part, int row) const {
    return query_sums_[unit * keys_.parts() + key_part] + row * plan_.pitch_;
  }

  // Returns the sums of the keys if `which` is 0, and those of the values if it is 1.
  float* key_sums(uint64_t unit, int row_part, int which, int key) const {
    return key_sums_[(unit * rows_.parts() + row_part) * 2 + which] + key * plan_.pitch_;
  }

  // Appends the cell at this row and column of each grid, unless all its keys are hidden.
  void gather(int row, int column, std::vector<Cell>& cells) const {
    for (uint64_t unit = 0; unit < units_; ++unit) {
      Block block = plan_.block_of(first_unit_ + unit, {});
      for (int part = 0; part < rows_.parts() * keys_.parts(); ++part) {
        const Range rows = rows_.part_at(part % rows_.parts());
        const Range keys = keys_.part_at(part / rows_.parts());
        block.rows = piece(rows, row_step_, row);
        const Cell cell = {unit, block, piece(keys, key_step_, column)};
        if (!is_empty(block.rows) && !is_empty(overlap(cell.keys, keys_seen(block))))
          cells.push_back(cell);
      }
    }
  }

  void add(const Cell& cell, void* scratch) const {
    const int row = cell.block.rows.begin, row_part = row / rows_.part;
    for (int key = cell.keys.begin; key < cell.keys.end; key += keys_.tile) {
      const GradientSums sums = {query_sums(cell.unit, key / keys_.part, row),
                                 key_sums(cell.unit, row_part, 0, key),
                                 key_sums(cell.unit, row_part, 1, key)};
      plan_.kernels_.add_terms(plan_.call_, cell.block, keys_[key / keys_.tile], sums, scratch);
    }
  }

  void for_each_tile(TileTask of_rows, TileTask of_keys) const {
    const uint64_t tiles = rows_.tiles() + keys_.tiles();
    share_tasks(plan_.pool_, plan_.threads_, units_ * tiles, [&](uint64_t task, uint64_t worker) {
      const int tile = task % tiles;
      if (tile < rows_.tiles()) {
        (this->*of_rows)(task / tiles, rows_[tile], plan_.scratch_[worker]);
      } else {
        (this->*of_keys)(task / tiles, keys_[tile - rows_.tiles()], plan_.scratch_[worker]);
      }
    });
  }

  void start_rows(uint64_t unit, Range rows, void* scratch) const {
    plan_.kernels_.start_queries(plan_.call_, plan_.block_of(first_unit_ + unit, rows), scratch);
    for (int part = 0; part < keys_.parts(); ++part) {
      std::fill_n(query_sums(unit, part, rows.begin), length(rows) * plan_.pitch_, 0.0f);
    }
  }

  void start_keys(uint64_t unit, Range keys, void*) const {
    for (int part = 0; part < rows_.parts(); ++part) {
      for (int which : {0, 1}) {
        std::fill_n(key_sums(unit, part, which, keys.begin), length(keys) * plan_.pitch_, 0.0f);
      }
    }
  }

  void write_rows(uint64_t unit, Range rows, void* scratch) const {
    float* sums = add_parts(keys_.parts(), length(rows) * plan_.pitch_,
                            [&](int part) { return query_sums(unit, part, rows.begin); });
    plan_.kernels_.write_queries(plan_.call_, plan_.block_of(first_unit_ + unit, rows), sums,
                                 scratch);
  }

  void write_keys(uint64_t unit, Range keys, void*) const {
    const auto total = [&](int which) {
      return add_parts(rows_.parts(), length(keys) * plan_.pitch_,
                       [&](int part) { return key_sums(unit, part, which, keys.begin); });
    };
    plan_.kernels_.write_keys(plan_.call_, plan_.block_of(first_unit_ + unit, {}), keys,
                              {nullptr, total(0), total(1)});
  }

  const GradientPlan& plan_;
  const Side rows_, keys_;
  const int row_step_, key_step_;
  const Slots query_sums_, key_sums_;
  uint64_t first_unit_ = 0, units_ = 0;
};

GradientPlan::GradientPlan(const AttentionGradientProblem& problem, const AttentionKernels& kernels,
                           const ThreadPool& pool)
    : problem_(problem),
      kernels_(kernels),
      pool_(pool),
      shape_(problem.shape),
      entries_(problem),
      functions_(problem, kernels, pool),
      call_(gradient_of(problem, functions_.call(), kernels)),
      units_(shape_.batch * shape_.key_heads),
      pitch_(call_.pitch),
      threads_(entries_.threads(pool, 5)),
      scratch_(threads_, kernels.gradient_scratch_bytes(call_)),
      rows_{shape_.queries * call_.group, kGradientRows},
      keys_{shape_.keys, kTileKeys} {
  // No diagonal is longer than the shorter side, so if there are few units, the longer side is cut
  // into parts. The parts' copies of the sums take no more room than the longer side's own sums.
  Side& longer = rows_.size > keys_.size ? rows_ : keys_;
  const int narrow = std::min(rows_.tiles(), keys_.tiles());
  const uint64_t wanted = kEnoughTasks / 2 / (units_ * narrow);
  const int parts =
      std::clamp<uint64_t>(wanted, 1, std::max(longer.tiles() / std::max(narrow, 2), 1));
  longer.part = round_up(pieces(longer.size, parts), longer.tile);
}

void GradientPlan::run() const {
  const uint64_t parts = rows_.parts() * keys_.parts();
  const bool busy = units_ >= kBusyEnough * round_up(units_, threads_);
  if (rows_.tiles() == 1 || (keys_.tiles() > 1 && parts == 1 && busy)) {
    walk_along_keys();
  } else if (keys_.tiles() == 1) {
    walk_along_rows();
  } else {
    const int most_cuts = std::min(pieces(rows_.part, rows_.tile), pieces(keys_.part, keys_.tile));
    const int cuts = pieces(threads_ * kCellsPerThread, parts);
    const uint64_t most = pieces<uint64_t>(cuts, std::min(cuts, most_cuts));
    const uint64_t together = pieces(units_, pieces(units_, most));
    Wave wave(*this, together, cuts);
    for (uint64_t unit = 0; unit < units_; unit += together) {
      wave.run(unit, std::min(together, units_ - unit));
    }
  }
  if (call_.bias_gradient.data) sum_bias_gradient();
}

Block GradientPlan::block_of(uint64_t unit, Range rows) const {
  const int head = unit % shape_.key_heads * call_.group;
  return {entries_[unit / shape_.key_heads], head, call_.group, rows};
}

Job plan(const AttentionGradientProblem& problem) {
  const AttentionKernels& kernels = selectors().attention;
  return {"attention_gradient",
          [&](const ThreadPool& pool) { GradientPlan(problem, kernels, pool).run(); }};
}

}  // namespace jmo::cpu
