// The reductions behind cross-entropy. Each has several values for a line.
#include "csrc/cpu/simd/reductions.h"
#include "csrc/cpu/simd/select.h"
#include "csrc/cpu/simd/softmax.h"

namespace jmo::cpu::JMO_ISA {
namespace {

template <class T, size_t kCount>
struct Values {
  Vec<T> at[kCount];
};

// With no slack the maximum is the peak, whose own term is exactly 1. So no loss is negative.
template <class T>
struct Statistics : LogSumExp<T, 0> {
  static Values<T, 2> finish(const Exponentials<T>& state) {
    const Vec<T> sum = state.sum.value();
    return {{select(sum == 0, splat(kLowest<T>), state.max), sum}};
  }
};

template <class T>
struct StatisticsWithMean {
  using Lane = T;
  struct State {
    StateOf<Statistics<T>> seen;
    StateOf<Mean<T>> mean;
  };

  static State start() { return {Statistics<T>::start(), Mean<T>::start()}; }

  template <class B>
  static State add(const State& state, const B& batch) {
    return {Statistics<T>::add(state.seen, batch), Mean<T>::add(state.mean, batch)};
  }

  static State merge(const State& a, const State& b) {
    return {Statistics<T>::merge(a.seen, b.seen), Mean<T>::merge(a.mean, b.mean)};
  }

  static Values<T, 3> finish(const State& state) {
    const auto [peak, sum] = Statistics<T>::finish(state.seen).at;
    return {{peak, sum, Mean<T>::finish(state.mean, 0)}};
  }
};

// Puts each line's values side by side.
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
  Kernels kernels = reading<Op>(request, DirectFloats<typename Op::Lane>());
  kernels.finish = finish_several<Op>;
  return kernels;
}

template <class T>
Kernels select_for(const Request& request) {
  return request.op == Op::kStatistics ? statistics<Statistics<T>>(request)
                                       : statistics<StatisticsWithMean<T>>(request);
}

}  // namespace

Kernels select_statistics(const Request& request) {
  return request.output == DType::kF64 ? select_for<double>(request) : select_for<float>(request);
}

}  // namespace jmo::cpu::JMO_ISA
