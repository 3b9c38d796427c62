// Cuts a pairwise reduction into tasks for the CPU.
#include <cstring>
#include <memory>

#include "csrc/cpu/formula/schedule.h"
#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/planners.h"
#include "csrc/cpu/workers.h"
#include "csrc/families/geometry.h"

namespace jmo::cpu {
namespace {

using P = PairwiseProblem;

// If the rows are in the lanes, the sums are settled after a block of this many columns.
constexpr uint64_t kBlock = 128;
// A max has nothing to settle, so it restarts the interpreter less often.
constexpr uint64_t kBlockOfMax = 512;
// If the columns are in the lanes, the states of a task's rows take at most this much cache.
constexpr uint64_t kStateBytes = 16 << 10;
// A task of this cost takes some tens of microseconds, which is worth another thread.
constexpr double kTaskCost = 1 << 20;
// The parts decide the order of each sum, so they aim at a fixed number of tasks, whatever the size
// of the thread pool.
constexpr uint64_t kEnoughTasks = 64;
// No operator's state has more strips than this.
constexpr uint64_t kStateStrips = 4;

// Columns in the lanes waste none of them on missing rows. But each column must then be moved into
// a lane, and each row's lanes must be merged. The costs here count steps for one lane.
bool puts_rows_in_lanes(const P& problem, uint64_t lanes) {
  const double rows = problem.row_count, columns = problem.column_count;
  const auto padded = [&](uint64_t count) { return double(ceil_div(count, lanes) * lanes); };
  const double cost = problem.pair_cost(), move = 16.0 * problem.columns.fields;
  const double merge = 256.0 * problem.results * std::min<double>(lanes, columns);
  return padded(rows) * columns * cost <=
         padded(columns) * (rows * cost + move * (1 + rows / 8)) + rows * merge;
}

std::vector<Fold> folds_of(const P& problem, size_t state_bytes) {
  const bool floats = problem.program.gives_floats();
  std::vector<Fold> folds;
  uint32_t state = 0;
  for (const Factors term : problem.terms()) {
    if (problem.op == Op::kPairwiseSum) {
      folds.push_back({floats ? Action::kAddToState : Action::kAddIntToState, term, state});
    } else {
      folds.push_back({floats ? Action::kWatch : Action::kWatchInt, term, state});
    }
    if (problem.op == Op::kPairwiseStatistics)
      folds.push_back({Action::kAddExponential, term, state});
    state += state_bytes;
  }
  return folds;
}

// An operand as the interpreter reads it. If a program has 64-bit ints and f32 floats, the CPU
// computes in f64, and so needs a copy in which the floats are widened.
class Points {
 public:
  Points(const P& problem, const P::Words& words, P::Group group)
      : data_(words.array.as<const char>()),
        entry_bytes_(words.entry_stride * problem.program.word_bytes()) {
    const Program& program = problem.program;
    if (program.float_bits == program.int_bits || !words.array.bytes()) return;
    std::vector<bool> is_float(words.fields);
    for (const Statement& s : program.steps) {
      if (s.step == Step::kFloatInput && s.group() == group) is_float[s.field()] = true;
      if (s.step == Step::kFloatRead && group == P::kShared) {
        std::fill_n(is_float.begin() + s.table_start(), s.table_size(), true);
      }
    }
    widened_.resize(words.array.bytes() / sizeof(double));
    std::memcpy(widened_.data(), data_, words.array.bytes());
    for (size_t first = 0; first < widened_.size(); first += words.fields) {
      for (size_t field = 0; field < words.fields; ++field) {
        float narrow;
        std::memcpy(&narrow, &widened_[first + field], sizeof narrow);
        if (is_float[field]) widened_[first + field] = narrow;
      }
    }
    data_ = reinterpret_cast<const char*>(widened_.data());
  }

  const char* entry(uint64_t index) const { return data_ + index * entry_bytes_; }

 private:
  const char* data_;
  uint64_t entry_bytes_;
  std::vector<double> widened_;
};

class Plan {
 public:
  explicit Plan(const P& problem) : problem_(problem) {
    const uint64_t most_rows = kStateBytes / (problem.results * kernels_.strip_bytes);
    task_rows_ =
        std::min(rows_in_lanes_ ? lanes_ : std::max<uint64_t>(most_rows, 1), problem.row_count);
    entry_tasks_ = ceil_div(problem.row_count, task_rows_);
    // Each part starts its selection afresh, and merges its own lanes.
    const uint64_t shortest = problem.op == Op::kPairwiseTopK ? 1024 * problem.slots
                              : rows_in_lanes_                ? kBlock
                                                              : lanes_ * 64;
    const double affordable = problem.cost() / kTaskCost / (problem.entries * entry_tasks_);
    const uint64_t wanted = kEnoughTasks / (problem.entries * entry_tasks_);
    const uint64_t most = std::min<double>(affordable, problem.column_count / shortest);
    const uint64_t parts = std::max<uint64_t>(std::min(wanted, most), 1);
    part_columns_ = ceil_div(ceil_div(problem.column_count, parts), block_) * block_;
    parts_ = ceil_div(problem.column_count, part_columns_);
  }

  const char* strategy() const {
    if (rows_in_lanes_) return parts_ > 1 ? "split_pairwise" : "pairwise";
    return "pairwise_few_rows";
  }

  void run(const ThreadPool& pool) const {
    const P& p = problem_;
    const size_t state_bytes = kStateStrips * kernels_.strip_bytes;
    const Code code = schedule(p.program, folds_of(p, state_bytes),
                               rows_in_lanes_ ? P::kColumn : P::kRow, kernels_.strip_bytes);
    const Pairs pairs = describe(code, state_bytes);
    const Points rows(p, p.rows, P::kRow), columns(p, p.columns, P::kColumn);
    const Points tables(p, p.tables, P::kShared);

    const uint64_t units = p.entries * entry_tasks_, tasks = units * parts_;
    const uint64_t worth = std::min<double>(tasks, p.cost() / kTaskCost + 1);
    const uint64_t workers = concurrency(pool, worth);
    const size_t states = (rows_in_lanes_ ? 1 : task_rows_) * p.results;
    const Slots scratch(workers, code.frame_bytes + states * state_bytes);
    // Parts are few, so each can keep its findings until all are done.
    const Slots kept(parts_ > 1 ? tasks : workers,
                     task_rows_ * p.results * pairs.findings * sizeof(Finding));
    const auto findings = [&](uint64_t slot) { return reinterpret_cast<Finding*>(kept[slot]); };

    share_tasks(pool, workers, tasks, [&](uint64_t task, uint64_t worker) {
      const Unit unit = unit_at(task / parts_);
      const uint64_t first = task % parts_ * part_columns_;
      const uint64_t count = std::min(part_columns_, p.column_count - first);
      Finding* const found = findings(parts_ > 1 ? task : worker);
      kernels_.run(
          pairs, {rows.entry(unit.entry) + unit.first_row * pairs.row_bytes,
                  columns.entry(unit.entry) + first * pairs.column_bytes, tables.entry(unit.entry),
                  unit.rows, count, first, block_, p.block_step(ceil_div(count, block_)),
                  reinterpret_cast<char*>(scratch[worker]), found});
      if (parts_ == 1) kernels_.write(pairs, found, unit.first_line, unit.rows * p.results);
    });
    for (uint64_t index = 0; parts_ > 1 && index < units; ++index) {
      const Unit unit = unit_at(index);
      Finding* const found = findings(index * parts_);
      for (uint64_t part = 1; part < parts_; ++part) {
        kernels_.merge(pairs, found, findings(index * parts_ + part), unit.rows * p.results);
      }
      kernels_.write(pairs, found, unit.first_line, unit.rows * p.results);
    }
  }

 private:
  // The rows that one task takes. A line is one result of one row.
  struct Unit {
    uint64_t entry, first_row, rows, first_line;
  };

  Unit unit_at(uint64_t index) const {
    const uint64_t entry = index / entry_tasks_, first = index % entry_tasks_ * task_rows_;
    return {entry, first, std::min(task_rows_, problem_.row_count - first),
            (entry * problem_.row_count + first) * problem_.results};
  }

  Pairs describe(const Code& code, size_t state_bytes) const {
    const P& p = problem_;
    const size_t word = p.program.word_bytes();
    const bool floats = p.program.gives_floats();
    return {p.op,
            word == 8,
            floats,
            floats && p.program.float_bits < p.program.int_bits,
            p.results,
            p.op == Op::kPairwiseTopK ? p.slots : 1,
            rows_in_lanes_,
            rows_in_lanes_ ? P::kRow : P::kColumn,
            p.rows.fields * word,
            p.columns.fields * word,
            code.instructions.data(),
            code.instructions.size(),
            code.sources.data(),
            code.sources.size(),
            code.frame_bytes,
            state_bytes,
            p.call["values"].data,
            p.call["positions"].as<int32_t>()};
  }

  const P& problem_;
  const PairKernels& kernels_ = selectors().pairwise;
  const uint64_t lanes_ = kernels_.strip_bytes / problem_.program.word_bytes();
  const bool rows_in_lanes_ = puts_rows_in_lanes(problem_, lanes_);
  const uint64_t block_ = !rows_in_lanes_                   ? lanes_
                          : problem_.op == Op::kPairwiseMax ? kBlockOfMax
                                                            : kBlock;
  uint64_t task_rows_, entry_tasks_, part_columns_, parts_;
};

}  // namespace

Job plan(const PairwiseProblem& problem) {
  const Plan plan(problem);
  return {plan.strategy(), [plan](const ThreadPool& pool) { plan.run(pool); }};
}

}  // namespace jmo::cpu
