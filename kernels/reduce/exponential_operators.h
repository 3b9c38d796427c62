// The reductions that sum exponentials: logsumexp, and the statistics behind cross-entropy and a
// weighted logsumexp. operators.h says what an operator must define.
#pragma once

#include "kernels/lib/exponentials.h"
#include "kernels/lines/tile.h"

namespace jmo {

// Sums exponentials. `Form` turns the final state into the result.
template <typename C, typename Form>
struct Exponential {
  using Value = float;
  using State = Exponentials;
  using Result = typename Form::Result;

  inline float rate() const { return kLog2E; }
  inline float lift(Element<C> e) const { return float(e.x); }
  inline float neutral() const { return -INFINITY; }
  inline State identity() const { return {-INFINITY, 0.0f}; }

  template <typename R>
  inline State fold(State state, R run) const {
    return add(state, run.values, rate());
  }

  inline State merge(State a, State b) const { return add(a, b, rate()); }
  inline Result finish(State e) const { return Form::of(e); }
};

struct AsLogarithm {
  using Result = float;

  static inline float of(Exponentials e) {
    return metal::isfinite(e.max) ? e.max + metal::precise::log(e.sum) : e.max;
  }
};

struct AsPair {
  using Result = Array<float, 2>;

  static inline Result of(Exponentials e) { return {{e.max, e.sum}}; }
};

template <typename C>
using LogSumExp = Exponential<C, AsLogarithm>;

template <typename C>
using Statistics = Exponential<C, AsPair>;

struct alignas(16) Gaps {
  Exponentials seen;
  float sum;  // This sums the distances below the max, scaled down so that it cannot overflow.
  float count;
};

inline Gaps shuffle_xor(Gaps g, ushort d) {
  return {{shuffle_xor(g.seen.max, d), shuffle_xor(g.seen.sum, d)},
          shuffle_xor(g.sum, d),
          shuffle_xor(g.count, d)};
}

// Label smoothing also needs the mean of the logits. This operator measures the mean as a gap below
// the max, which stays precise when the logits are far from zero.
template <typename C>
struct StatisticsWithGap {
  using Value = float;
  using State = Gaps;
  using Result = Array<float, 3>;
  static constant constexpr float shrink = 9.09494702e-13f;  // 2^-40

  static inline float gap(float x, float max) {
    return metal::fma(x, -shrink, finite_floor(max) * shrink);
  }

  // Returns the state's sum relative to a new max, which must be no lower than its own.
  static inline float rescaled(State s, float max) {
    return s.count > 0.0f ? metal::fma(s.count, gap(s.seen.max, max), s.sum) : 0.0f;
  }

  inline float lift(Element<C> e) const { return e.x; }
  inline float neutral() const { return -INFINITY; }
  inline State identity() const { return {Statistics<C>().identity(), 0.0f, 0.0f}; }

  template <typename R>
  inline State fold(State state, R run) const {
    const Exponentials seen = Statistics<C>().fold(state.seen, run);
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      run.values.at[i] = run.has(i) ? gap(run.values.at[i], seen.max) : 0.0f;
    }
    return {seen, rescaled(state, seen.max) + pairwise<Plus<F32>>(run.values),
            state.count + float(metal::popcount(run.live))};
  }

  inline State merge(State a, State b) const {
    const Exponentials seen = Statistics<C>().merge(a.seen, b.seen);
    return {seen, rescaled(a, seen.max) + rescaled(b, seen.max), a.count + b.count};
  }

  inline Result finish(State s) const {
    return {{s.seen.max, s.seen.sum, s.sum / s.count / shrink}};
  }
};

struct Term {
  float x;
  float weight;
};

// This is not an Exponentials, whose way of merging lanes gives NaN if the max is inf.
struct alignas(8) WeightedSum {
  float max;
  float sum;
};

inline WeightedSum shuffle_xor(WeightedSum s, ushort d) {
  return {shuffle_xor(s.max, d), shuffle_xor(s.sum, d)};
}

template <int First, int End, typename Op>
inline WeightedSum merge_lanes(Op, WeightedSum s) {
  if (First >= End) return s;
  const float max = combine_lanes<First, End, Greatest<F32>>(s.max);
  return {max, combine_lanes<First, End, Plus<F32>>(Op::rescaled(s, max))};
}

// Sums the exponentials times their weights. Once the max is +inf, nothing is scaled any more. An
// entry of +inf then adds its weight times inf, so the sum still has the right sign.
template <typename C>
struct WeightedStatistics {
  using Value = Term;
  using State = WeightedSum;
  using Result = Array<float, 2>;

  // Returns the state's sum relative to a new max, which must be no lower than its own.
  static inline float rescaled(State s, float max) {
    return max == INFINITY ? s.sum : s.sum * shifted_exp(s.max, max, kLog2E);
  }

  inline Term lift(Element<C> e) const { return {e.weight != 0.0f ? e.x : -INFINITY, e.weight}; }
  inline Term neutral() const { return {-INFINITY, 0.0f}; }
  inline State identity() const { return {-kLargest, 0.0f}; }

  template <typename R>
  inline State fold(State state, R run) const {
    Array<float, R::size> terms;
#pragma unroll
    for (int i = 0; i < R::size; ++i) terms.at[i] = run.values.at[i].x;
    const float max = larger(state.max, pairwise<Greatest<F32>>(terms));
    float base = max;
    if (max == INFINITY) {
      base = 0.0f;
#pragma unroll
      for (int i = 0; i < R::size; ++i) {
        if (metal::isfinite(terms.at[i])) terms.at[i] = 0.0f;
      }
    }
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      terms.at[i] = run.values.at[i].weight * shifted_exp(terms.at[i], base, kLog2E);
    }
    return {max, rescaled(state, max) + pairwise<Plus<F32>>(terms)};
  }

  inline State merge(State a, State b) const {
    const float max = larger(a.max, b.max);
    return {max, rescaled(a, max) + rescaled(b, max)};
  }

  inline Result finish(State s) const { return {{s.max, s.sum}}; }
};

}  // namespace jmo
