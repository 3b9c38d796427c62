// The operators that exponentiate. Those that write a whole array are reductions with these
// changes:
//
//   start(scale)                 takes each line's scale
//   finish(state)                gives a Line: a struct of vectors, no larger than the state
//   output(line, batch)          the result for the batch's first vector
//   kDead                        the result for a dead element
#pragma once

#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA {

// A scale as a signed power of two times a mantissa in [1, 2). Products with the power are exact,
// so x * power - max is zero at the maximum whether or not the compiler fuses it.
template <class T>
struct Scale {
  Vec<T> power;
  Vec<T> mantissa;

  static Scale split(Vec<T> scale) {
    const auto power =
        bit_cast<Vec<T>>(bit_cast<Bits<T>>(scale) & bit_cast<Bits<T>>(splat(kLowest<T>)));
    const auto normal = is_finite(scale) & (power != 0);
    return {select(normal, power, scale), select(normal, scale / power, splat(T(1)))};
  }

  // exp(x * mantissa)
  Vec<T> exp(Vec<T> x) const { return exp2_of_product(x, mantissa * kLog2E<T>); }
};

// Stands in for the maximum of a line with nothing above -inf, as -inf - -inf would be NaN.
template <class T>
inline constexpr T kNoMaximum = Limits<T>::lowest();

// Vector i of a batch times the scale's power, and -inf where it is dead.
template <class B, class T>
Vec<T> logits(const B& batch, int i, const Scale<T>& scale) {
  return batch.if_live(i, batch.input(i) * scale.power, kLowest<T>);
}

// The largest of those, or anything if one is NaN.
template <class B, class T>
Vec<T> largest_logit(const B& batch, const Scale<T>& scale) {
  return batch.reduce(kLarger, [&](int i) { return logits(batch, i, scale); });
}

// A sum of exponentials, each relative to `max`.
template <class T>
struct Exponentials {
  using V = Vec<T>;
  V max;
  Total<T> sum;

  static Exponentials none() { return {splat(kNoMaximum<T>), Total<T>::zero()}; }

  // The same sum, relative to a maximum that is no lower.
  Exponentials raise(V top, const Scale<T>& scale) const {
    return {top, sum.times(scale.exp(max - top))};
  }

  template <class B>
  Exponentials add(const B& batch, const Scale<T>& scale) const {
    const auto term = [&](int i) { return scale.exp(logits(batch, i, scale) - max); };
    return {max, sum.plus(batch.reduce(kPlus, term))};
  }

  Exponentials merge(const Exponentials& other, const Scale<T>& scale) const {
    const V top = maximum(max, other.max);
    return {top, raise(top, scale).sum.plus(other.raise(top, scale).sum)};
  }
};

// The state's `max` may trail the true maximum by kSlack. It then seldom changes, so a batch's
// exponentials need not wait for its maximum, and the sum is seldom rescaled.
template <class T, int kSlack = 4>
struct LogSumExp {
  using Lane = T;
  using State = Exponentials<T>;

  static State start() { return State::none(); }

  template <class B>
  static State add(State state, const B& batch) {
    const Vec<T> top = largest_logit(batch, unscaled());
    if (__builtin_expect(any(top > state.max + T(kSlack)), false)) {
      state = state.raise(larger(top, state.max), unscaled());
    }
    state = state.add(batch, unscaled());

    // The sum is NaN after +inf as well as after NaN, so then the maximum has to tell them apart.
    const auto spoiled = state.sum.rounded != state.sum.rounded;
    if (__builtin_expect(any(spoiled), false)) {
      asm volatile("" ::: "memory");  // read again, or the usual path keeps all this in registers
      const auto term = [&](int i) { return batch.input_or(i, kLowest<T>); };
      state.max = select(spoiled, maximum(state.max, batch.reduce(kMaximum, term)), state.max);
    }
    return state;
  }

  static State merge(const State& a, const State& b) { return a.merge(b, unscaled()); }

  static Vec<T> finish(const State& state, T) {
    return select(is_finite(state.max), state.max + log(state.sum.value()), state.max);
  }

 protected:
  static Scale<T> unscaled() { return {splat(T(1)), splat(T(1))}; }
};

// The first pass of softmax and log_softmax. Its maximum is exact, so no probability exceeds 1.
template <class T>
struct Normalizer {
  using Lane = T;
  struct State {
    Scale<T> scale;
    Exponentials<T> seen;
  };

  static State start(Vec<T> scale) { return {Scale<T>::split(scale), Exponentials<T>::none()}; }

  template <class B>
  static State add(const State& state, const B& batch) {
    const Vec<T> top = larger(largest_logit(batch, state.scale), state.seen.max);
    return {state.scale, state.seen.raise(top, state.scale).add(batch, state.scale)};
  }

  static State merge(const State& a, const State& b) {
    return {a.scale, a.seen.merge(b.seen, a.scale)};
  }
};

template <class T>
struct Softmax : Normalizer<T> {
  using FirstPass = Normalizer<T>;
  static constexpr T kDead = 0;
  struct Line {
    Scale<T> scale;
    Vec<T> max;
    Vec<T> inverse_sum;
  };

  static Line finish(const typename FirstPass::State& state) {
    return {state.scale, state.seen.max, 1 / state.seen.sum.value()};
  }

  template <class B>
  static Vec<T> output(const Line& line, const B& batch) {
    return line.scale.exp(batch.input(0) * line.scale.power - line.max) * line.inverse_sum;
  }
};

template <class T>
struct LogSoftmax : Normalizer<T> {
  using FirstPass = Normalizer<T>;
  static constexpr T kDead = kLowest<T>;
  struct Line {
    Scale<T> scale;
    Vec<T> max;
    Vec<T> log_sum;
  };

  static Line finish(const typename FirstPass::State& state) {
    return {state.scale, state.seen.max, log(state.seen.sum.value())};
  }

  template <class B>
  static Vec<T> output(const Line& line, const B& batch) {
    return (batch.input(0) * line.scale.power - line.max) * line.scale.mantissa - line.log_sum;
  }
};

// The derivative at the result y along g: scale * y * (g - the sum of y * g).
template <class T>
struct SoftmaxTangent {
  using Lane = T;
  using FirstPass = SoftmaxTangent;
  static constexpr T kDead = 0;
  struct State {
    Vec<T> scale;
    Total<T> sum;
  };
  struct Line {
    Vec<T> scale;
    Vec<T> sum;
  };

  static State start(Vec<T> scale) { return {scale, Total<T>::zero()}; }

  template <class B>
  static State add(const State& state, const B& batch) {
    const auto term = [&](int i) { return batch.if_live(i, batch.input(i) * batch.tangent(i), 0); };
    return {state.scale, state.sum.plus(batch.reduce(kPlus, term))};
  }

  static State merge(const State& a, const State& b) { return {a.scale, a.sum.plus(b.sum)}; }
  static Line finish(const State& state) { return {state.scale, state.sum.value()}; }

  template <class B>
  static Vec<T> output(const Line& line, const B& batch) {
    return line.scale * (batch.input(0) * (batch.tangent(0) - line.sum));
  }
};

// The derivative of log_softmax at the logits. Forward mode weighs each g by its exponential before
// summing, and reverse mode weighs the sum.
template <class T, bool kReverse>
struct LogSoftmaxTangent {
  using Lane = T;
  using FirstPass = LogSoftmaxTangent;
  static constexpr T kDead = 0;
  struct State {
    Scale<T> scale;
    Exponentials<T> seen;
    Total<T> sum;
  };
  struct Line {
    Scale<T> scale;
    Vec<T> max;
    Vec<T> ratio;
  };

  static State start(Vec<T> scale) {
    return {Scale<T>::split(scale), Exponentials<T>::none(), Total<T>::zero()};
  }

  template <class B>
  static State add(const State& state, const B& batch) {
    const auto [scale, seen] = Normalizer<T>::add({state.scale, state.seen}, batch);
    const Vec<T> max = seen.max;
    const auto term = [&](int i) {
      const Vec<T> g = batch.if_live(i, batch.tangent(i), 0);
      return kReverse ? g : g * state.scale.exp(logits(batch, i, state.scale) - max);
    };
    return {scale, seen, carried(state, max).plus(batch.reduce(kPlus, term))};
  }

  static State merge(const State& a, const State& b) {
    const Exponentials<T> seen = a.seen.merge(b.seen, a.scale);
    return {a.scale, seen, carried(a, seen.max).plus(carried(b, seen.max))};
  }

  static Line finish(const State& state) {
    return {state.scale, state.seen.max, state.sum.value() / state.seen.sum.value()};
  }

  template <class B>
  static Vec<T> output(const Line& line, const B& batch) {
    Vec<T> share = line.ratio;
    if constexpr (kReverse) share *= line.scale.exp(batch.input(0) * line.scale.power - line.max);
    return line.scale.power * line.scale.mantissa * (batch.tangent(0) - share);
  }

 private:
  // The sum, relative to a maximum that is no lower.
  static Total<T> carried(const State& state, Vec<T> max) {
    return kReverse ? state.sum : state.sum.times(state.scale.exp(state.seen.max - max));
  }
};

}  // namespace jmo::cpu::JMO_ISA
