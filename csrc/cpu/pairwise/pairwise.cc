// Runs the tasks of a pairwise reduction: it fills the interpreter's frame, takes it through the
// blocks of columns, and collects what the operator has found.
#include "csrc/cpu/families.h"
#include "csrc/cpu/pairwise/operators.h"

namespace jmo::cpu::JMO_ISA::pairwise {
namespace {

// If the columns are in the lanes, the sums are settled after this many strips.
constexpr size_t kUnsettled = 64;

template <class Operator>
class Task {
  using L = typename Operator::Lane;
  using W = Word<L>;
  using State = typename Operator::State;
  static constexpr bool kSelects = std::is_same_v<Operator, TopK<L>>;

 public:
  Task(const Pairs& pairs, const PairTask& task) : pairs_(pairs), task_(task) {}

  void run() {
    start();
    const size_t blocks = (task_.column_count + task_.block - 1) / task_.block;
    for (size_t done = 0, block = 0; done < blocks; ++done) {
      const size_t first = block * task_.block;
      const size_t count = smaller(task_.block, task_.column_count - first);
      const char* columns = task_.columns + first * pairs_.column_bytes;
      place_.column = task_.first_column + first;
      if (pairs_.rows_in_lanes) {
        interpret_at(columns, pairs_.column_bytes, count);
        settle();
      } else {
        // The sums so far must not share the fate of the lanes that the last strip leaves dead.
        if (done > 0 && (done % kUnsettled == 0 || count < task_.block)) settle();
        fill_lanes(columns, pairs_.column_bytes, count);
        interpret_at(task_.rows, pairs_.row_bytes, task_.row_count);
      }
      block = (block + task_.block_step) % blocks;
    }
    if (!pairs_.rows_in_lanes) settle();
    if constexpr (!kSelects) collect();
  }

 private:
  size_t state_count() const {
    return (pairs_.rows_in_lanes ? 1 : task_.row_count) * pairs_.results;
  }

  State& state(size_t index) const {
    return *reinterpret_cast<State*>(states_ + index * pairs_.state_bytes);
  }

  void start() {
    for (size_t i = 0; i < pairs_.source_count; ++i) {
      const auto [offset, group, word] = pairs_.sources[i];
      if (group == pairs_.lane_group) continue;
      const W value =
          group == Source::kConstant ? W(word) : read<W>(task_.tables + word * sizeof(W));
      for (Vec<W>& v : *reinterpret_cast<Strip<W>*>(task_.scratch + offset)) v = splat(value);
    }
    if (pairs_.rows_in_lanes) fill_lanes(task_.rows, pairs_.row_bytes, task_.row_count);
    for (size_t i = 0; i < state_count(); ++i) Operator::start(state(i));
    if constexpr (kSelects) {
      const size_t count = task_.row_count * place_.row_findings;
      for (size_t i = 0; i < count; ++i) task_.findings[i] = Operator::kEmpty;
    }
  }

  // The lanes past the last point repeat it, so the formula only ever sees real points.
  void fill_lanes(const char* points, size_t point_bytes, size_t count) {
    place_.live = count;
    for (size_t i = 0; i < pairs_.source_count; ++i) {
      const auto [offset, group, word] = pairs_.sources[i];
      if (group != pairs_.lane_group) continue;
      const char* from = points + word * sizeof(W);
      char* to = task_.scratch + offset;
      size_t lane = 0;
#pragma GCC unroll 8
      for (; lane < count; ++lane)
        std::memcpy(to + lane * sizeof(W), from + lane * point_bytes, sizeof(W));
      const W last = read<W>(from + (count - 1) * point_bytes);
      for (; lane < kStripLanes<L>; ++lane) std::memcpy(to + lane * sizeof(W), &last, sizeof(W));
    }
  }

  void interpret_at(const char* points, size_t point_bytes, size_t count) {
    const size_t state_step = pairs_.rows_in_lanes ? 0 : pairs_.results * pairs_.state_bytes;
    const Run run = {pairs_.code,  pairs_.code_size, task_.scratch, task_.tables,
                     task_.tables, points,           point_bytes,   count,
                     states_,      state_step,       notify,        this};
    interpret<std::conditional_t<sizeof(L) == 8, double, float>, kStripVectors>(run);
  }

  [[gnu::flatten]] static void notify(const Run& run, char* state, const void* values,
                                      size_t point) {
    const Task& task = *static_cast<const Task*>(run.context);
    Place place = task.place_;
    if (place.rows_in_lanes) place.column += point;
    if constexpr (kSelects) {
      place.findings += uint32_t(state - run.states) / uint32_t(task.pairs_.state_bytes) * place.k;
    }
    Operator::notify(*reinterpret_cast<State*>(state), static_cast<const Vec<L>*>(values), place);
  }

  void settle() {
    for (size_t i = 0; i < state_count(); ++i) Operator::settle(state(i), place_);
  }

  void collect() {
    for (size_t i = 0; i < state_count(); ++i) {
      Finding* const first = task_.findings + i;
      if (pairs_.rows_in_lanes) {
        for (size_t row = 0; row < task_.row_count; ++row) {
          first[row * pairs_.results] = Operator::found(state(i), row);
        }
        continue;
      }
      *first = Operator::found(state(i), 0);
      for (size_t lane = 1; lane < smaller(task_.column_count, task_.block); ++lane) {
        const Finding other = Operator::found(state(i), lane);
        Operator::merge(first, &other, 1);
      }
    }
  }

  const Pairs& pairs_;
  const PairTask& task_;
  char* const states_ = task_.scratch + pairs_.frame_bytes;
  Place place_ = {0,
                  0,
                  pairs_.rows_in_lanes,
                  task_.findings,
                  pairs_.results * pairs_.findings,
                  pairs_.findings};
};

template <class T, class Visit>
void with_operator_for(const Pairs& pairs, Visit visit) {
  using I = IntLike<T>;
  const bool floats = pairs.gives_floats;
  if (pairs.op == Op::kPairwiseStatistics) return visit(Statistics<T>());
  if (pairs.op == Op::kPairwiseSum) return floats ? visit(FloatSum<T>()) : visit(IntSum<I>());
  if (pairs.op == Op::kPairwiseMax) return floats ? visit(Max<T>()) : visit(Max<I>());
  return floats ? visit(TopK<T>()) : visit(TopK<I>());
}

template <class Visit>
void with_operator(const Pairs& pairs, Visit visit) {
  pairs.is_wide ? with_operator_for<double>(pairs, visit) : with_operator_for<float>(pairs, visit);
}

template <class L>
void put(const Pairs& pairs, size_t index, L value) {
  if (pairs.rounds_floats) {
    static_cast<float*>(pairs.values)[index] = static_cast<float>(value);
  } else {
    static_cast<L*>(pairs.values)[index] = value;
  }
}

}  // namespace

void run(const Pairs& pairs, const PairTask& task) {
  with_operator(pairs, [&](auto op) { Task<decltype(op)>(pairs, task).run(); });
}

void merge(const Pairs& pairs, Finding* findings, const Finding* later, size_t lines) {
  with_operator(pairs, [&, k = pairs.findings](auto op) {
    for (size_t i = 0; i < lines; ++i) op.merge(findings + i * k, later + i * k, k);
  });
}

void write(const Pairs& pairs, const Finding* findings, size_t first_line, size_t lines) {
  with_operator(pairs, [&](auto op) {
    const size_t first = first_line * pairs.findings;
    for (size_t i = 0; i < lines * pairs.findings; ++i) {
      if constexpr (std::is_same_v<decltype(op), Statistics<typename decltype(op)::Lane>>) {
        put(pairs, 2 * (first + i), op.value(findings[i]));
        put(pairs, 2 * (first + i) + 1, op.sum(findings[i]));
      } else {
        put(pairs, first + i, op.value(findings[i]));
        if (pairs.positions) pairs.positions[first + i] = static_cast<int32_t>(findings[i].extra);
      }
    }
  });
}

}  // namespace jmo::cpu::JMO_ISA::pairwise
