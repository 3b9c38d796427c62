// The CPU's reductions behind cross-entropy and a weighted logsumexp. Each yields several values
// for a line.
#include "csrc/cpu/families.h"
#include "csrc/cpu/reduce/operators.h"
#include "csrc/cpu/simd/assemble.h"
#include "csrc/cpu/simd/exponentials.h"
#include "csrc/cpu/simd/sweeps.h"

namespace jmo::cpu::JMO_ISA {
namespace {

template <class T, size_t kCount>
struct Values {
  Vec<T> at[kCount];
};

// With no slack the max is exact, and its own term is exactly 1. So no loss is negative.
template <class T>
struct Statistics : SlackLogSumExp<T, 0> {
  using State = Exponentials<T>;

  static State raise(const State& state, Vec<T> top) {
    return state.raise(maximum(top, state.max), Scale<T>::one());
  }

  // Returns whether a NaN or +inf has made the sum NaN in any lane.
  static bool sum_is_nan(const State& state) { return any(state.sum.rounded != state.sum.rounded); }

  // Does what fold() does, for a state whose max has already been raised to the batch's.
  template <class B>
  static State fold_below(const State& state, const B& batch) {
    return state.fold(batch, Scale<T>::one());
  }

  static Values<T, 2> finish(const Exponentials<T>& state) {
    const Vec<T> sum = state.sum.value();
    return {{select(sum == 0, splat(kLowest<T>), state.max), sum}};
  }
};

// Label smoothing also needs the mean of the logits. This operator measures the mean as a gap below
// the max, which stays precise when the logits are far from zero.
template <class T>
struct StatisticsWithGap {
  using Lane = T;
  using Seen = Statistics<T>;
  struct State {
    StateOf<Seen> seen;
    StateOf<Mean<T>> gaps;  // The gaps are scaled down, so that their sum cannot overflow.
  };
  static constexpr T kShrink = 0x1p-40;

  static State start() { return {Seen::start(), Mean<T>::start()}; }

  template <class B>
  static State fold(const State& state, const B& batch) {
    const StateOf<Seen> seen = Seen::fold(state.seen, batch);
    return {seen, with(rescaled(state, seen.max), batch, seen.max)};
  }

  static State raise(const State& state, Vec<T> top) {
    const StateOf<Seen> seen = Seen::raise(state.seen, top);
    return {seen, rescaled(state, seen.max)};
  }

  static bool sum_is_nan(const State& state) { return Seen::sum_is_nan(state.seen); }

  template <class B>
  static State fold_below(const State& state, const B& batch) {
    return {Seen::fold_below(state.seen, batch), with(state.gaps, batch, state.seen.max)};
  }

  static State merge(const State& a, const State& b) {
    const StateOf<Seen> seen = Seen::merge(a.seen, b.seen);
    return {seen, Mean<T>::merge(rescaled(a, seen.max), rescaled(b, seen.max))};
  }

  static Values<T, 3> finish(const State& state) {
    const auto [max, sum] = Seen::finish(state.seen).at;
    return {{max, sum, Mean<T>::finish(state.gaps, 0) / kShrink}};
  }

 private:
  static Vec<T> gap(Vec<T> x, Vec<T> max) { return max * kShrink - x * kShrink; }

  // Returns the state's gaps relative to a new max, which must be no lower than its own.
  static StateOf<Mean<T>> rescaled(const State& state, Vec<T> max) {
    const auto& [sum, count] = state.gaps;
    return {sum.plus(count.rounded * gap(state.seen.max, max)), count};
  }

  template <class B>
  static StateOf<Mean<T>> with(StateOf<Mean<T>> gaps, const B& batch, Vec<T> max) {
    const auto term = [&](auto i) {
      return batch.if_live(i, gap(batch.input(i), batch.of_line(i, max)), 0);
    };
    gaps.sum = gaps.sum.plus(batch.reduce(kPlus, term));
    gaps.count.rounded += batch.live_count();
    return gaps;
  }
};

// Sums the exponentials times the weights in the mask. Once the max is +inf, nothing is scaled any
// more. An entry of +inf then adds its weight times inf, so the sum still has the right sign.
template <class T>
struct WeightedStatistics {
  using Lane = T;
  using State = Exponentials<T>;

  static State start() { return State::none(); }

  template <class B>
  static State fold(const State& state, const B& batch) {
    return fold_below(raise(state, largest_logit(batch, Scale<T>::one())), batch);
  }

  static State raise(const State& state, Vec<T> top) {
    const Vec<T> max = larger(top, state.max);
    return {max, state.sum.times(exp(zero_where(max == kHighest<T>, state.max - max)))};
  }

  // A NaN needs no second look, since it stays in the sum.
  static bool sum_is_nan(const State&) { return false; }

  template <class B>
  static State fold_below(const State& state, const B& batch) {
    const auto sum = [&](auto power) {
      const auto term = [&](int i) {
        return batch.if_live(i, batch.mask(i) * power(batch.input(i)), 0);
      };
      return State{state.max, state.sum.plus(batch.reduce(kPlus, term))};
    };
    if (__builtin_expect(any(state.max == kHighest<T>), false)) {
      return sum([&](Vec<T> x) {
        const auto is_unscaled = (state.max == kHighest<T>)&is_finite(x);
        return select(x == kHighest<T>, x, exp(zero_where(is_unscaled, x - state.max)));
      });
    }
    return sum([&](Vec<T> x) { return exp(x - state.max); });
  }

  static State merge(const State& a, const State& b) {
    const State raised = raise(a, b.max);
    return {raised.max, raised.sum.plus(raise(b, raised.max).sum)};
  }

  static Values<T, 2> finish(const State& state) { return {{state.max, state.sum.value()}}; }
};

// Along a row, an exact max changes too often to branch on. So this sweep first finds the max of
// each stretch that fits in the first-level cache. It then exponentiates that stretch while it
// prefetches the next.
template <class Op, class F>
[[gnu::flatten]] void accumulate_stretches(const Tile& shared, void* states) {
  using T = typename Op::Lane;
  constexpr size_t kStretch = 1024;
  const Tile tile = shared;
  for (size_t row = 0; row < tile.lines; ++row) {
    StateOf<Op> state = static_cast<StateOf<Op>*>(states)[row];
    const size_t steps = live_steps(tile, row);
    for (size_t begin = 0; begin < steps; begin += kStretch) {
      const size_t end = smaller(begin + kStretch, steps);
      const auto raise = [&](auto combine) {
        Vec<T> top = splat(kLowest<T>);
        for_each_batch<F>(tile, row, begin, end, [&](const auto& batch) {
          top = combine(
              top, batch.reduce(combine, [&](int i) { return batch.input_or(i, kLowest<T>); }));
        });
        state = Op::raise(state, top);
      };
      raise(kLarger);
      for_each_batch<F>(tile, row, begin, end, [&](const auto& batch) {
        batch.prefetch_batch(tile.input, kStretch);
        state = Op::fold_below(state, batch);
      });
      if (__builtin_expect(Op::sum_is_nan(state), false)) raise(kMaximum);
    }
    static_cast<StateOf<Op>*>(states)[row] = state;
  }
}

// Writes the several values of each line side by side.
template <class Op>
[[gnu::flatten]] void finish_several(const void* states, size_t lines, const Results& results) {
  using T = typename Op::Lane;
  const auto* state = static_cast<const StateOf<Op>*>(states);
  T* target = static_cast<T*>(results.values);
  for (size_t line = 0; line < lines; line += kLanes<T>) {
    const auto values = Op::finish(*state++);
    for (size_t lane = 0; lane < kLanes<T> && line + lane < lines; ++lane) {
      for (const Vec<T>& value : values.at) *target++ = value[lane];
    }
  }
}

template <class Op>
Kernels statistics(const Request& request) {
  using T = typename Op::Lane;
  const auto build = [&](auto format) {
    using F = decltype(format);
    if constexpr (F::kRows) {
      return sharing_states<Op, F>(request, first_pass<Op, F>(accumulate_stretches<Op, F>));
    } else {
      return first_pass<Op, F>();
    }
  };
  Kernels kernels;
  if constexpr (std::is_same_v<Op, WeightedStatistics<T>>) {
    kernels = widened<T, T>(request, build);
  } else {
    kernels = with_format<T, F16, BF16>(request, build);
  }
  kernels.start = start<Op>;
  kernels.finish = finish_several<Op>;
  return kernels;
}

template <class T>
Kernels select_for(const Request& request) {
  if (request.op == Op::kStatistics) return statistics<Statistics<T>>(request);
  if (request.op == Op::kStatisticsWithGap) return statistics<StatisticsWithGap<T>>(request);
  if (request.op == Op::kWeightedStatistics) return statistics<WeightedStatistics<T>>(request);
  throw_no_kernel(request.op);
}

}  // namespace

Kernels select_statistics(const Request& request) {
  return request.output == DType::kF64 ? select_for<double>(request) : select_for<float>(request);
}

}  // namespace jmo::cpu::JMO_ISA
