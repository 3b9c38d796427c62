// The operators for sums, products, extrema, means, variances and argmax. An operator holds the
// arithmetic of a reduction. It is a struct with the types Value, State and Result, and these
// functions:
//
//   lift(element)     gives the Value that an element contributes
//   neutral()         gives the Value of a dead element
//   identity()        gives the State of no elements
//   fold(state, run)  takes in a run of values that come after those seen so far
//   merge(a, b)       joins two states, which may come in either order
//   finish(state)     gives the Result
#pragma once

#include "kernels/lib/collectives.h"
#include "kernels/lib/total.h"
#include "kernels/lines/tile.h"

namespace jmo {

template <typename C, typename E, typename Monoid>
struct MonoidReduction {
  using Value = typename E::Value;
  using State = Value;
  using Result = typename C::Output::Value;

  inline Value lift(Element<C> e) const { return convert(e.x, E()); }
  inline Value neutral() const { return Monoid::identity(); }
  inline State identity() const { return Monoid::identity(); }

  template <typename R>
  inline State fold(State state, R run) const {
    return Monoid::combine(state, pairwise<Monoid>(run.values));
  }

  inline State merge(State a, State b) const { return Monoid::combine(a, b); }
  inline Result finish(State state) const { return Result(state); }
};

template <typename C>
struct FloatSum {
  using Value = float;
  using State = Total;
  using Result = float;

  inline float lift(Element<C> e) const { return float(e.x); }
  inline float neutral() const { return 0.0f; }
  inline Total identity() const { return {0.0f, 0.0f}; }

  template <typename R>
  inline Total fold(Total total, R run) const {
    return add(total, pairwise<Plus<F32>>(run.values));
  }

  inline Total merge(Total a, Total b) const { return add(a, b); }
  inline float finish(Total total) const { return total.value(); }
};

struct SumAndCount {
  Total total;
  float count;
};

inline SumAndCount shuffle_xor(SumAndCount t, ushort d) {
  return {shuffle_xor(t.total, d), shuffle_xor(t.count, d)};
}

template <typename C>
struct Mean {
  using Value = float;
  using State = SumAndCount;
  using Result = float;

  inline float lift(Element<C> e) const { return float(e.x); }
  inline float neutral() const { return 0.0f; }
  inline SumAndCount identity() const { return {{0.0f, 0.0f}, 0.0f}; }

  template <typename R>
  inline SumAndCount fold(SumAndCount tally, R run) const {
    return {add(tally.total, pairwise<Plus<F32>>(run.values)),
            tally.count + float(metal::popcount(run.live))};
  }

  inline SumAndCount merge(SumAndCount a, SumAndCount b) const {
    return {add(a.total, b.total), a.count + b.count};
  }
  inline float finish(SumAndCount tally) const { return tally.total.value() / tally.count; }
};

// The state of a variance. It sums deviations, and their squares, from a pivot that follows the
// mean, so that no precision is lost when the mean is far from zero.
struct alignas(16) Moments {
  float count;
  float pivot;
  float sum;
  float squares;
};

// Returns the same moments, measured from another pivot.
inline Moments recentred(Moments m, float pivot) {
  const float step = pivot - m.pivot;
  const float sum = metal::fma(-m.count, step, m.sum);
  // If the squares have overflowed they must stay infinite, and not turn into NaN.
  return {m.count, pivot, sum, m.squares - metal::fmin(step * (m.sum + sum), kLargest)};
}

template <int First, int End, typename Op>
inline Moments merge_lanes(Op, Moments m) {
  if (First >= End) return m;
  // The mean is measured from one lane's pivot. Any lane's is near enough.
  const float near = combine_lanes<First, End, Greatest<F32>>(m.count > 0.0f ? m.pivot : -kLargest);
  const float count = combine_lanes<First, End, Plus<F32>>(m.count);
  const float lead = m.count > 0.0f ? metal::fast::divide(m.count, count) * (m.pivot - near) : 0.0f;
  const float pivot = near + combine_lanes<First, End, Plus<F32>>(lead);
  if (m.count > 0.0f) m = recentred(m, pivot);
  return {count, pivot, combine_lanes<First, End, Plus<F32>>(m.sum),
          combine_lanes<First, End, Plus<F32>>(m.squares)};
}

template <typename C>
struct Var {
  using Value = float;
  using State = Moments;
  using Result = float;
  float correction;

  inline float lift(Element<C> e) const { return float(e.x); }
  inline float neutral() const { return 0.0f; }
  inline Moments identity() const { return {0.0f, 0.0f, 0.0f, 0.0f}; }

  template <typename R>
  inline Moments fold(Moments m, R run) const {
    if (!run.live) return m;
    if (m.count == 0.0f) {
#pragma unroll
      for (int i = 0; i < R::size; ++i) m.pivot = run.has(i) ? run.values.at[i] : m.pivot;
    }
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      const float deviation = run.has(i) ? run.values.at[i] - m.pivot : 0.0f;
      m.sum += deviation;
      squares = metal::fma(deviation, deviation, squares);
    }
    m.squares += squares;
    m.count += float(metal::popcount(run.live));
    return recentred(m, m.pivot + metal::fast::divide(m.sum, m.count));
  }

  inline Moments merge(Moments a, Moments b) const {
    if (a.count == 0.0f) return b;
    if (b.count == 0.0f) return a;
    const float count = a.count + b.count;
    const float pivot = a.pivot + (b.pivot - a.pivot) * metal::fast::divide(b.count, count);
    a = recentred(a, pivot);
    b = recentred(b, pivot);
    return {count, pivot, a.sum + b.sum, a.squares + b.squares};
  }

  inline float finish(Moments m) const {
    const float divisor = m.count - correction;
    const float squares = m.squares - smaller(m.sum * (m.sum / m.count), kLargest);
    return divisor > 0.0f ? larger(squares, 0.0f) / divisor : NAN;
  }
};

// The best value so far, and its ordinal. The largest ordinal means that nothing was found, so such
// a state loses every tie.
template <typename V, typename Ordinal>
struct alignas(8) Best {
  V value;
  Ordinal ordinal;

  inline bool found() const { return ordinal != ~Ordinal(0); }
};

template <typename V, typename Ordinal>
inline Best<V, Ordinal> unbundled(Best<V, Ordinal> best, uint bundle, uint row) {
  return {best.value, best.found() ? best.ordinal * bundle + row : best.ordinal};
}

template <int First, int End, typename Op, typename V, typename Ordinal>
inline Best<V, Ordinal> merge_lanes(Op, Best<V, Ordinal> best) {
  using Earliest = Least<typename Choose<sizeof(Ordinal) == 8, U64, U32>::Type>;
  const V top = combine_lanes<First, End, typename Op::Monoid>(best.value);
  const bool holds_top = best.value == top || Op::is_nan(best.value);
  return {top, combine_lanes<First, End, Earliest>(holds_top ? best.ordinal : ~Ordinal(0))};
}

template <typename C, typename Order>
struct ArgBest {
  using Monoid = Order;
  using Value = typename C::Input::Value;
  using Ordinal = typename Choose<C::wide, ulong, uint>::Type;
  using State = Best<Value, Ordinal>;
  using Result = State;

  static inline bool is_nan(Value v) { return C::Input::floating && metal::isnan(float(v)); }

  // Here and in fold(), both tests are evaluated first, because short-circuiting would cost a
  // branch for each.
  static inline bool beats(Value a, Value b) {
    const bool holds = Order::reaches(b, a);
    const bool unbeatable = is_nan(b);
    return !holds && !unbeatable;
  }

  inline Value lift(Element<C> e) const { return e.x; }
  inline Value neutral() const { return Order::identity(); }
  inline State identity() const { return {Order::identity(), ~Ordinal(0)}; }

  // The run's best value is cheap to find and seldom beats the best so far, so the search for its
  // position is usually skipped.
  template <typename R>
  inline State fold(State best, R run) const {
    const Value top = pairwise<Order>(run.values);
    const bool better = beats(top, best.value);
    const bool none_yet = !best.found();
    if (!(better || none_yet) || !run.live) return best;
    uint first = 0;
    if (Order::exceeds(top, neutral())) {
#pragma unroll
      for (int i = R::size - 1; i >= 0; --i) first = run.values.at[i] == top ? uint(i) : first;
    } else {
      // The best value is NaN, or else it ties with the neutral value of the dead elements.
#pragma unroll
      for (int i = R::size - 1; i >= 0; --i) {
        first = run.has(i) && is_nan(run.values.at[i]) == is_nan(top) ? uint(i) : first;
      }
    }
    return {top, Ordinal(run.ordinal(first))};
  }

  inline State merge(State a, State b) const {
    if (a.ordinal < b.ordinal) return beats(b.value, a.value) ? b : a;
    return beats(a.value, b.value) ? a : b;
  }

  inline State finish(State best) const { return best; }
};

template <typename C>
using Sum = typename Choose<
    C::Output::floating, FloatSum<C>,
    MonoidReduction<C, Wrapping<typename C::Output>, Plus<Wrapping<typename C::Output>>>>::Type;

template <typename C>
using Prod = MonoidReduction<C, Wrapping<typename C::Output>, Times<Wrapping<typename C::Output>>>;

template <typename C>
using Max = MonoidReduction<C, typename C::Input, Greatest<typename C::Input>>;

template <typename C>
using Min = MonoidReduction<C, typename C::Input, Least<typename C::Input>>;

template <typename C>
using Any = MonoidReduction<C, Bool, Greatest<Bool>>;

template <typename C>
using All = MonoidReduction<C, Bool, Least<Bool>>;

template <typename C>
using ArgMax = ArgBest<C, Greatest<typename C::Input>>;

template <typename C>
using ArgMin = ArgBest<C, Least<typename C::Input>>;

}  // namespace jmo
