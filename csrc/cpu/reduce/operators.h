// The CPU's operators for reductions. An operator holds the arithmetic of a reduction, and works on
// every lane of a vector separately. It is a struct with these members:
//
//   State                      is a struct of vectors
//   start()                    gives the state of an empty line
//   fold(state, batch)         takes in elements that come after all those seen so far
//   merge(a, b)                joins two states, whose elements may interleave
//   finish(state, correction)  gives the line's value
//   position(state, lane)      is optional, and gives that value's position in the line
//
// Unless the operator gives positions, its batch may also be a ShortRows. So the lambdas that it
// passes to `batch.reduce` must take `auto i`, and must read the state through `batch.of_line`.
#pragma once

#include "csrc/cpu/kernels.h"
#include "csrc/cpu/simd/exponentials.h"
#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA {

// A reduction whose state is simply its value so far. Monoid defines kIdentity and combine(a, b).
template <class T, class Monoid>
struct MonoidReduction {
  using Lane = T;
  using State = Vec<T>;

  static State start() { return splat(Monoid::kIdentity); }

  template <class B>
  static State fold(State state, const B& batch) {
    const auto term = [&](auto i) { return batch.input_or(i, Monoid::kIdentity); };
    return merge(state, batch.reduce([](State a, State b) { return merge(a, b); }, term));
  }

  static State merge(State a, State b) { return Monoid::combine(a, b); }
  static Vec<T> finish(State state, T) { return state; }
};

template <class T>
struct WrappingSum : MonoidReduction<T, WrappingSum<T>> {
  static constexpr T kIdentity = 0;
  static Vec<T> combine(Vec<T> a, Vec<T> b) { return a + b; }
};

template <class T>
struct Prod : MonoidReduction<T, Prod<T>> {
  static constexpr T kIdentity = 1;
  static Vec<T> combine(Vec<T> a, Vec<T> b) { return a * b; }
};

template <class T>
struct Max : MonoidReduction<T, Max<T>> {
  static constexpr T kIdentity = kLowest<T>;
  static Vec<T> combine(Vec<T> a, Vec<T> b) { return maximum(a, b); }
  static auto beats(Vec<T> a, Vec<T> b) { return ~(a <= b) & (b == b); }
};

template <class T>
struct Min : MonoidReduction<T, Min<T>> {
  static constexpr T kIdentity = kHighest<T>;
  static Vec<T> combine(Vec<T> a, Vec<T> b) { return minimum(a, b); }
  static auto beats(Vec<T> a, Vec<T> b) { return ~(a >= b) & (b == b); }
};

template <class T>
struct Sum {
  using Lane = T;
  using State = Total<T>;

  static State start() { return State::zero(); }

  template <class B>
  static State fold(const State& state, const B& batch) {
    return state.plus(batch.reduce(kPlus, [&](auto i) { return batch.input_or(i, 0); }));
  }

  static State merge(const State& a, const State& b) { return a.plus(b); }
  static Vec<T> finish(const State& state, T) { return state.value(); }
};

template <class T>
struct Mean {
  using Lane = T;
  struct State {
    Total<T> sum;
    Total<T> count;
  };

  static State start() { return {Total<T>::zero(), Total<T>::zero()}; }

  template <class B>
  static State fold(State state, const B& batch) {
    state.sum = Sum<T>::fold(state.sum, batch);
    state.count.rounded += batch.live_count();  // Within one span, the count is exact.
    return state;
  }

  static State merge(const State& a, const State& b) {
    return {a.sum.plus(b.sum), a.count.plus(b.count)};
  }

  static Vec<T> finish(const State& state, T) { return state.sum.value() / state.count.value(); }
};

// The variance takes two passes over each batch, and joins the batches by the formula of Chan,
// Golub and LeVeque. Means are measured from one of the line's own elements, so they stay precise
// when the elements are far from zero.
template <class T>
struct Var {
  using Lane = T;
  using V = Vec<T>;
  struct State {
    V count;
    V origin;
    V mean;
    Total<T> squares;
  };

  static State start() { return {V{}, V{}, V{}, Total<T>::zero()}; }

  template <class B>
  static State fold(State state, const B& batch) {
    V element;
    if constexpr (B::kAllLive) {
      element = batch.input(0);
    } else {
      element = batch.reduce(kLarger, [&](auto i) { return batch.input_or(i, kLowest<T>); });
    }
    state.origin = select(state.count > 0, state.origin, element);

    const auto shifted = [&](auto i) { return batch.input(i) - batch.of_line(i, state.origin); };
    const V count = batch.live_count();
    const V sum = batch.reduce(kPlus, [&](auto i) { return batch.if_live(i, shifted(i), 0); });
    const V mean = sum / select(count > 0, count, splat(T(1)));
    const V squares = batch.reduce(kPlus, [&](auto i) {
      const V deviation = batch.if_live(i, shifted(i) - batch.of_line(i, mean), 0);
      return deviation * deviation;
    });
    const V between = pool(state, count, mean);
    state.squares = state.squares.plus(squares + between);
    return state;
  }

  static State merge(State a, const State& b) {
    a.origin = select(a.count > 0, a.origin, b.origin);
    const V between = pool(a, b.count, (b.origin - a.origin) + b.mean);
    a.squares = a.squares.plus(b.squares).plus(between);
    return a;
  }

  static V finish(const State& state, T correction) {
    const V divisor = state.count - correction;
    constexpr T kNaN = Limits<T>::quiet_NaN();
    return select((divisor > 0) & (state.count > 0), state.squares.value() / divisor, splat(kNaN));
  }

 private:
  // Adds a sample to the count and the mean. Returns the sum of squares that is due to the gap
  // between the two means.
  static V pool(State& state, V count, V mean) {
    const V gap = select(count > 0, mean - state.mean, V{});
    const V shift = gap * (count / larger(state.count + count, splat(T(1))));
    const V between = shift * state.count * gap;
    state.count += count;
    state.mean += shift;
    return between;
  }
};

// Computes logsumexp with a `max` that may trail the true maximum by up to kSlack. The max then
// seldom changes, so a batch's exponentials need not wait for the batch's maximum, and the sum is
// seldom rescaled.
template <class T, int kSlack>
struct SlackLogSumExp {
  using Lane = T;
  using State = Exponentials<T>;

  static State start() { return State::none(); }

  template <class B>
  static State fold(State state, const B& batch) {
    const Vec<T> top = largest_logit(batch, Scale<T>::one());
    if (__builtin_expect(any(top > state.max + T(kSlack)), false)) {
      state = state.raise(larger(top, state.max), Scale<T>::one());
    }
    state = state.fold(batch, Scale<T>::one());

    // Both +inf and NaN make the sum NaN, so in that case the max must tell them apart.
    const auto sum_is_nan = state.sum.rounded != state.sum.rounded;
    if (__builtin_expect(any(sum_is_nan), false)) {
      // This makes the compiler read the batch again. Otherwise the usual path would keep it all in
      // registers.
      asm volatile("" ::: "memory");
      const auto term = [&](auto i) { return batch.input_or(i, kLowest<T>); };
      state.max = select(sum_is_nan, maximum(state.max, batch.reduce(kMaximum, term)), state.max);
    }
    return state;
  }

  static State merge(const State& a, const State& b) { return a.merge(b, Scale<T>::one()); }

  static Vec<T> finish(const State& state, T) {
    return select(is_finite(state.max), state.max + log(state.sum.value()), state.max);
  }
};

template <class T>
using LogSumExp = SlackLogSumExp<T, 4>;

// Finds the best element under Order, which is Max or Min, and the first position that holds it.
template <class T, class Order>
struct Arg {
  using Lane = T;
  struct Best {
    Vec<T> value;
    Ints<T> offset;  // The offset counts from the start of the span, and is -1 if nothing was live.
  };
  struct State {
    Best best;
    Ints<T> span;
  };

  static State start() { return {{splat(Order::kIdentity), Ints<T>{} - 1}, Ints<T>{}}; }

  template <class B>
  static State fold(const State& state, const B& batch) {
    const Best best =
        batch.reduce([](const Best& a, const Best& b) { return first_best<B::kAllLive>(a, b); },
                     [&](int i) {
                       return Best{batch.input_or(i, Order::kIdentity),
                                   batch.if_live(i, batch.offset_in_span(i), -1)};
                     });
    return {first_best<false>(state.best, best), splat(batch.span())};
  }

  static State merge(const State& a, const State& b) {
    const auto earlier = (b.span < a.span) | ((b.span == a.span) & (b.best.offset < a.best.offset));
    const auto wins = Order::beats(b.best.value, a.best.value) |
                      (earlier & ~Order::beats(a.best.value, b.best.value));
    const auto take = (a.best.offset < 0) | (wins & (b.best.offset >= 0));
    return {choose(take, b.best, a.best), select(take, b.span, a.span)};
  }

  static Vec<T> finish(const State& state, T) { return state.best.value; }

  template <class Index>
  static Index position(const State& state, size_t lane) {
    const Index offset = state.best.offset[lane];
    return static_cast<Index>(state.span[lane]) * static_cast<Index>(kSpan) | offset;
  }

 private:
  template <class M>
  static Best choose(M condition, const Best& yes, const Best& no) {
    return {select(condition, yes.value, no.value), select(condition, yes.offset, no.offset)};
  }

  template <bool kAllLive>
  static Best first_best(const Best& first, const Best& second) {
    auto take = Order::beats(second.value, first.value);
    if constexpr (!kAllLive) take |= first.offset < 0;
    return choose(take, second, first);
  }
};

template <class T>
using ArgMax = Arg<T, Max<T>>;

template <class T>
using ArgMin = Arg<T, Min<T>>;

}  // namespace jmo::cpu::JMO_ISA
