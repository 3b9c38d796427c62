// The reductions. An operator is a struct that holds Scalars and has:
//
//   lift(element)     the Value that an element contributes
//   neutral()         the Value of a dead element
//   identity()        the State of no elements
//   fold(state, run)  takes in a run of values that come after those seen so far
//   merge(a, b)       joins two states, in either order
//   finish(state)     the Result

namespace jmo {

constant constexpr float kLargest = 3.40282347e38f;
constant constexpr float kSmallest = 1.17549435e-38f;
constant constexpr float kLog2E = 1.44269504f;

template <typename C, typename E, typename Monoid>
struct Plain {
  using Value = typename E::Value;
  using State = Value;
  using Result = typename C::Output::Value;
  Scalars scalars;

  Value lift(Element<C> e) const { return convert(e.x, E()); }
  Value neutral() const { return Monoid::identity(); }
  State identity() const { return Monoid::identity(); }

  template <typename R>
  State fold(State state, R run) const {
    return Monoid::combine(state, pairwise<Monoid>(run.values));
  }

  State merge(State a, State b) const { return Monoid::combine(a, b); }
  Result finish(State state) const { return Result(state); }
};

// Integer sums and products wrap, which is defined only for unsigned types.
template <typename E>
using Wrapping =
    typename Choose<E::floating, F32,
                    typename Choose<sizeof(typename E::Value) == 8, U64, U32>::Type>::Type;

// A sum, and the rounding error that it has shed.
struct alignas(8) Total {
  float sum;
  float error;

  float value() const { return metal::isfinite(sum) ? sum + error : sum; }
};

inline Total add(Total a, float b) {
  const float sum = a.sum + b;
  const float taken = sum - a.sum;
  return {sum, a.error + ((a.sum - (sum - taken)) + (b - taken))};
}

inline Total add(Total a, Total b) { return add(Total{a.sum, a.error + b.error}, b.sum); }

inline Total across(Total t, ushort d) { return {across(t.sum, d), across(t.error, d)}; }

template <typename C>
struct FloatSum {
  using Value = float;
  using State = Total;
  using Result = float;
  Scalars scalars;

  float lift(Element<C> e) const { return float(e.x); }
  float neutral() const { return 0.0f; }
  Total identity() const { return {0.0f, 0.0f}; }

  template <typename R>
  Total fold(Total total, R run) const {
    return add(total, pairwise<Plus<F32>>(run.values));
  }

  Total merge(Total a, Total b) const { return add(a, b); }
  float finish(Total total) const { return total.value(); }
};

struct Tally {
  Total total;
  float count;
};

inline Tally across(Tally t, ushort d) { return {across(t.total, d), across(t.count, d)}; }

template <typename C>
struct Mean {
  using Value = float;
  using State = Tally;
  using Result = float;
  Scalars scalars;

  float lift(Element<C> e) const { return float(e.x); }
  float neutral() const { return 0.0f; }
  Tally identity() const { return {{0.0f, 0.0f}, 0.0f}; }

  template <typename R>
  Tally fold(Tally tally, R run) const {
    return {add(tally.total, pairwise<Plus<F32>>(run.values)),
            tally.count + float(metal::popcount(run.live))};
  }

  Tally merge(Tally a, Tally b) const { return {add(a.total, b.total), a.count + b.count}; }
  float finish(Tally tally) const { return tally.total.value() / tally.count; }
};

// Sums of deviations from a pivot that follows the mean, so that no digits are lost far from zero.
struct alignas(16) Moments {
  float count;
  float pivot;
  float sum;
  float squares;
};

inline Moments moved(Moments m, float pivot) {
  const float step = pivot - m.pivot;
  const float sum = metal::fma(-m.count, step, m.sum);
  // If the squares have overflowed they must stay infinite, not turn into NaN.
  return {m.count, pivot, sum, m.squares - metal::fmin(step * (m.sum + sum), kLargest)};
}

template <int First, int End, typename Op>
inline Moments merge_lanes(Op, Moments m) {
  if (First >= End) return m;
  // Any lane's pivot is near enough to measure the mean from.
  const float near = combine_lanes<First, End, Greatest<F32>>(m.count > 0.0f ? m.pivot : -kLargest);
  const float count = combine_lanes<First, End, Plus<F32>>(m.count);
  const float lead = m.count > 0.0f ? metal::fast::divide(m.count, count) * (m.pivot - near) : 0.0f;
  const float pivot = near + combine_lanes<First, End, Plus<F32>>(lead);
  if (m.count > 0.0f) m = moved(m, pivot);
  return {count, pivot, combine_lanes<First, End, Plus<F32>>(m.sum),
          combine_lanes<First, End, Plus<F32>>(m.squares)};
}

template <typename C>
struct Var {
  using Value = float;
  using State = Moments;
  using Result = float;
  Scalars scalars;

  float lift(Element<C> e) const { return float(e.x); }
  float neutral() const { return 0.0f; }
  Moments identity() const { return {0.0f, 0.0f, 0.0f, 0.0f}; }

  template <typename R>
  Moments fold(Moments m, R run) const {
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
    return moved(m, m.pivot + metal::fast::divide(m.sum, m.count));
  }

  Moments merge(Moments a, Moments b) const {
    if (a.count == 0.0f) return b;
    if (b.count == 0.0f) return a;
    const float count = a.count + b.count;
    const float pivot = a.pivot + (b.pivot - a.pivot) * metal::fast::divide(b.count, count);
    a = moved(a, pivot);
    b = moved(b, pivot);
    return {count, pivot, a.sum + b.sum, a.squares + b.squares};
  }

  float finish(Moments m) const {
    const float divisor = m.count - scalars.correction;
    const float squares = m.squares - smaller(m.sum * (m.sum / m.count), kLargest);
    return divisor > 0.0f ? larger(squares, 0.0f) / divisor : NAN;
  }
};

// The largest value, and the sum of 2^(rate * (value - peak)).
struct alignas(8) Exponentials {
  float peak;
  float sum;
};

// Stands in for a peak of -inf, from which -inf could not be subtracted.
inline float finite_floor(float peak) { return metal::fmax(peak, -kLargest); }

inline float decay(float value, float peak, float rate) {
  return metal::precise::exp2((value - peak) * rate);
}

inline Exponentials add(Exponentials a, Exponentials b, float rate) {
  const float peak = larger(a.peak, b.peak);
  const bool first = a.peak > b.peak;
  const float lesser = decay(first ? b.peak : a.peak, finite_floor(peak), rate);
  return {peak, metal::fma(first ? b.sum : a.sum, lesser, first ? a.sum : b.sum)};
}

template <int N>
inline Exponentials add(Exponentials seen, Array<float, N> values, float rate) {
  const float peak = larger(seen.peak, pairwise<Greatest<F32>>(values));
  const float base = finite_floor(peak);
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = decay(values.at[i], base, rate);
  return {peak, metal::fma(seen.sum, decay(seen.peak, base, rate), pairwise<Plus<F32>>(values))};
}

template <int First, int End, typename Op>
inline Exponentials merge_lanes(Op op, Exponentials e) {
  if (First >= End) return e;
  const float peak = combine_lanes<First, End, Greatest<F32>>(e.peak);
  const float sum = e.sum * decay(e.peak, finite_floor(peak), op.rate());
  return {peak, combine_lanes<First, End, Plus<F32>>(sum)};
}

// `Form` turns the final state into the result.
template <typename C, typename Form>
struct Exponential {
  using Value = float;
  using State = Exponentials;
  using Result = typename Form::Result;
  Scalars scalars;

  float rate() const { return kLog2E; }
  float lift(Element<C> e) const { return float(e.x); }
  float neutral() const { return -INFINITY; }
  State identity() const { return {-INFINITY, 0.0f}; }

  template <typename R>
  State fold(State state, R run) const {
    return add(state, run.values, rate());
  }

  State merge(State a, State b) const { return add(a, b, rate()); }
  Result finish(State e) const { return Form::of(e); }
};

struct AsLogarithm {
  using Result = float;

  static float of(Exponentials e) {
    return metal::isfinite(e.peak) ? e.peak + metal::precise::log(e.sum) : e.peak;
  }
};

struct AsPair {
  using Result = Array<float, 2>;

  static Result of(Exponentials e) { return {{e.peak, e.sum}}; }
};

template <typename C>
using LogSumExp = Exponential<C, AsLogarithm>;

template <typename C>
using Statistics = Exponential<C, AsPair>;

struct alignas(16) Gaps {
  Exponentials seen;
  float sum;  // of the distances below the peak, shrunk so that it cannot overflow
  float count;
};

inline Gaps across(Gaps g, ushort d) {
  return {{across(g.seen.peak, d), across(g.seen.sum, d)}, across(g.sum, d), across(g.count, d)};
}

// Label smoothing needs the mean. Measured from the peak, it keeps its digits far from zero.
template <typename C>
struct StatisticsWithGap {
  using Value = float;
  using State = Gaps;
  using Result = Array<float, 3>;
  static constant constexpr float shrink = 9.09494702e-13f;  // 2^-40
  Scalars scalars;

  static float gap(float x, float peak) {
    return metal::fma(x, -shrink, finite_floor(peak) * shrink);
  }

  // The sum, relative to a peak that is no lower.
  static float carried(State s, float peak) {
    return s.count > 0.0f ? metal::fma(s.count, gap(s.seen.peak, peak), s.sum) : 0.0f;
  }

  float lift(Element<C> e) const { return e.x; }
  float neutral() const { return -INFINITY; }
  State identity() const { return {Statistics<C>().identity(), 0.0f, 0.0f}; }

  template <typename R>
  State fold(State state, R run) const {
    const Exponentials seen = Statistics<C>().fold(state.seen, run);
#pragma unroll
    for (int i = 0; i < R::size; ++i) {
      run.values.at[i] = run.has(i) ? gap(run.values.at[i], seen.peak) : 0.0f;
    }
    return {seen, carried(state, seen.peak) + pairwise<Plus<F32>>(run.values),
            state.count + float(metal::popcount(run.live))};
  }

  State merge(State a, State b) const {
    const Exponentials seen = Statistics<C>().merge(a.seen, b.seen);
    return {seen, carried(a, seen.peak) + carried(b, seen.peak), a.count + b.count};
  }

  Result finish(State s) const { return {{s.seen.peak, s.seen.sum, s.sum / s.count / shrink}}; }
};

// The largest ordinal stands for none, and so loses every tie.
template <typename V, typename Ordinal>
struct alignas(8) Best {
  V value;
  Ordinal ordinal;

  bool found() const { return ordinal != ~Ordinal(0); }
};

template <typename V, typename Ordinal>
inline Best<V, Ordinal> unfolded(Best<V, Ordinal> best, uint fold, uint row) {
  return {best.value, best.found() ? best.ordinal * fold + row : best.ordinal};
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
  using Ordinal = typename C::Ordinal;
  using State = Best<Value, Ordinal>;
  using Result = State;
  Scalars scalars;

  static bool is_nan(Value v) { return C::Input::floating && metal::isnan(float(v)); }

  // Both tests come first, here and in fold(): short-circuiting would cost a branch each.
  static bool beats(Value a, Value b) {
    const bool holds = Order::reaches(b, a);
    const bool unbeatable = is_nan(b);
    return !holds && !unbeatable;
  }

  Value lift(Element<C> e) const { return e.x; }
  Value neutral() const { return Order::identity(); }
  State identity() const { return {Order::identity(), ~Ordinal(0)}; }

  // Finding the run's best value is cheap, and it seldom beats what came before.
  template <typename R>
  State fold(State best, R run) const {
    const Value top = pairwise<Order>(run.values);
    const bool better = beats(top, best.value);
    const bool none_yet = !best.found();
    if (!(better || none_yet) || !run.live) return best;
    uint first = 0;
    if (Order::exceeds(top, neutral())) {
#pragma unroll
      for (int i = R::size - 1; i >= 0; --i) first = run.values.at[i] == top ? uint(i) : first;
    } else {
      // The top is NaN, or else ties with the dead values.
#pragma unroll
      for (int i = R::size - 1; i >= 0; --i) {
        first = run.has(i) && is_nan(run.values.at[i]) == is_nan(top) ? uint(i) : first;
      }
    }
    return {top, Ordinal(run.ordinal(first))};
  }

  State merge(State a, State b) const {
    if (a.ordinal < b.ordinal) return beats(b.value, a.value) ? b : a;
    return beats(a.value, b.value) ? a : b;
  }

  State finish(State best) const { return best; }
};

template <typename C>
using Sum = typename Choose<
    C::Output::floating, FloatSum<C>,
    Plain<C, Wrapping<typename C::Output>, Plus<Wrapping<typename C::Output>>>>::Type;

template <typename C>
using Prod = Plain<C, Wrapping<typename C::Output>, Times<Wrapping<typename C::Output>>>;

template <typename C>
using Max = Plain<C, typename C::Input, Greatest<typename C::Input>>;

template <typename C>
using Min = Plain<C, typename C::Input, Least<typename C::Input>>;

template <typename C>
using Any = Plain<C, Bool, Greatest<Bool>>;

template <typename C>
using All = Plain<C, Bool, Least<Bool>>;

template <typename C>
using ArgMax = ArgBest<C, Greatest<typename C::Input>>;

template <typename C>
using ArgMin = ArgBest<C, Least<typename C::Input>>;

}  // namespace jmo
