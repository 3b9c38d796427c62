// The operators of the pairwise reductions. Each builds on an operator of the ordinary reductions,
// whose State it has, and whose identity() and merge() serve for lanes and parts. A thread's walk
// can be far longer here than along a stored row, so it keeps a more careful state of its own:
//
//   start()             gives the Walking state of no columns
//   fold(walking, run)  takes in a run of the formula's values
//   settle(walking)     is called at the end of each tile
//   state_of(walking)   gives the State
//   write(out, i, s)    writes the results of line i
#pragma once

#include "kernels/reduce/exponential_operators.h"
#include "kernels/reduce/operators.h"
#include "kernels/top_k/order.h"

namespace jmo {

// One result of the formula, for one row and N columns that lie `Step` apart.
template <typename V, int N, int Step>
struct PairRun {
  static constant constexpr int size = N;
  static constant constexpr bool live = true;

  Array<V, N> values;
  Array<V, N> factors;  // In a sum, each value is to be multiplied by its factor.
  uint first;

  inline bool has(int) const { return true; }
  inline uint ordinal(uint i) const { return first + i * Step; }
};

template <typename V>
inline void put(device uchar* array, ulong index, V value) {
  reinterpret_cast<device V*>(array)[index] = value;
}

template <typename C>
struct PairwiseFloatSum {
  using Merger = FloatSum<C>;
  struct Walking {
    float recent;
    Total total;
  };

  static inline Walking start() { return {0.0f, Merger().identity()}; }

  template <typename R>
  static inline Walking fold(Walking w, R run) {
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      w.recent = metal::fma(run.values.at[i], run.factors.at[i], w.recent);
    }
    return w;
  }

  static inline Walking settle(Walking w) { return {0.0f, add(w.total, w.recent)}; }
  static inline Total state_of(Walking w) { return w.total; }
  static inline void write(Selected out, ulong i, Total sum) { put(out.values, i, sum.value()); }
};

template <typename C>
struct PairwiseIntSum {
  using Merger = Sum<C>;
  using Walking = typename Merger::State;

  static inline Walking start() { return 0; }

  template <typename R>
  static inline Walking fold(Walking sum, R run) {
#pragma unroll
    for (int i = 0; i < R::size; ++i) sum += Walking(run.values.at[i]);
    return sum;
  }

  static inline Walking settle(Walking sum) { return sum; }
  static inline Walking state_of(Walking sum) { return sum; }
  static inline void write(Selected out, ulong i, Walking sum) { put(out.values, i, sum); }
};

template <typename C>
using PairwiseSum =
    typename Choose<C::Input::floating, PairwiseFloatSum<C>, PairwiseIntSum<C>>::Type;

template <typename C>
struct PairwiseStatistics {
  using Merger = Statistics<C>;
  struct Walking {
    Exponentials recent;
    float base;  // The total is relative to this, which was the max at the end of the last tile.
    Total total;
  };

  static inline Walking start() { return {Merger().identity(), -INFINITY, {0.0f, 0.0f}}; }

  template <typename R>
  static inline Walking fold(Walking w, R run) {
    return {Merger().fold(w.recent, run), w.base, w.total};
  }

  static inline Walking settle(Walking w) {
    const float max = w.recent.max, factor = shifted_exp(w.base, finite_floor(max), kLog2E);
    const Total scaled = {rounded_product(w.total.sum, factor), w.total.error * factor};
    return {{max, 0.0f}, max, add(scaled, w.recent.sum)};
  }

  static inline Exponentials state_of(Walking w) { return {w.base, w.total.value()}; }

  static inline void write(Selected out, ulong i, Exponentials seen) {
    put(out.values, 2 * i, seen.max);
    put(out.values, 2 * i + 1, seen.sum);
  }
};

template <typename C>
struct PairwiseMax {
  using Merger = ArgMax<C>;
  using Walking = typename Merger::State;

  static inline Walking start() { return Merger().identity(); }

  template <typename R>
  static inline Walking fold(Walking best, R run) {
    return Merger().fold(best, run);
  }

  static inline Walking settle(Walking best) { return best; }
  static inline Walking state_of(Walking best) { return best; }

  static inline void write(Selected out, ulong i, Walking best) {
    put(out.values, i, best.value);
    put(out.positions, i, best.ordinal);
  }
};

// Keeps the ranks of the best K entries, in descending order.
template <int K>
struct Shortlist {
  using State = Array<ulong, K>;

  static inline Ranking<ulong> ranking() { return {~0u, 32}; }

  static inline State with(State best, ulong rank) {
#pragma unroll
    for (int i = K - 1; i >= 0; --i) {
      const bool moves_down = i > 0 && rank > best.at[i > 0 ? i - 1 : 0];
      best.at[i] = moves_down ? best.at[i > 0 ? i - 1 : 0] : larger(rank, best.at[i]);
    }
    return best;
  }

  inline State identity() const { return {}; }

  // The loop moves b up instead of indexing it, so that it need not be unrolled.
  inline State merge(State a, State b) const {
    while (b.at[0] > a.at[K - 1]) {
      a = with(a, b.at[0]);
#pragma unroll
      for (int i = 0; i < K; ++i) b.at[i] = i + 1 < K ? b.at[(i + 1) % K] : 0;
    }
    return a;
  }
};

template <int K>
inline Array<ulong, K> shuffle_xor(Array<ulong, K> ranks, ushort distance) {
#pragma unroll
  for (int i = 0; i < K; ++i) ranks.at[i] = shuffle_xor(ranks.at[i], distance);
  return ranks;
}

template <typename C>
struct PairwiseTopK {
  using E = typename C::Input;
  using V = typename E::Value;
  using Merger = Shortlist<C::slots>;
  using State = typename Merger::State;
  struct Walking {
    State best;
    V least;  // This is the last entry's value. For floats it starts as NaN, which stops nothing.
  };

  static inline V value_of(ulong rank) {
    return E::decode(Keys<E>::value(Merger::ranking().key(rank)));
  }

  static inline Walking start() { return {{}, value_of(0)}; }

  // Few values reach the shortlist, and comparing them as they are is the cheapest way to tell.
  template <typename R>
  static inline Walking fold(Walking w, R run) {
    if (pairwise<Greatest<E>>(run.values) < w.least) return w;
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      if (run.values.at[i] < w.least) continue;
      const ulong rank =
          Merger::ranking().of(Keys<E>::of(E::encode(run.values.at[i])), run.ordinal(i));
      w.best = Merger::with(w.best, rank);
      w.least = value_of(w.best.at[C::slots - 1]);
    }
    return w;
  }

  static inline Walking settle(Walking w) { return w; }
  static inline State state_of(Walking w) { return w.best; }

  static inline void write(Selected out, ulong line, State best) {
#pragma unroll
    for (int i = 0; i < C::slots; ++i) {
      put(out.values, line * C::slots + i, value_of(best.at[i]));
      put(out.positions, line * C::slots + i, Merger::ranking().position(best.at[i]));
    }
  }
};

}  // namespace jmo
