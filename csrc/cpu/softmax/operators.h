// The CPU's operators for softmax, log_softmax and their derivatives. Each is a reduction, as
// reduce/operators.h describes, with these changes:
//
//   start(scale)                 takes each line's scale
//   finish(state)                gives a Line, a struct of vectors no larger than the state
//   output(line, batch)          gives the output for the batch's first vector
//   kDead                        is the output for a dead element
#pragma once

#include "csrc/cpu/simd/exponentials.h"
#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA {

// The first pass of softmax and log_softmax. Its max is exact, so no probability exceeds 1.
template <class T>
struct Normalizer {
  using Lane = T;
  using FirstPass = Normalizer;
  struct State {
    Scale<T> scale;
    Exponentials<T> seen;
  };

  static State start(Vec<T> scale) { return {Scale<T>::split(scale), Exponentials<T>::none()}; }

  template <class B>
  static State fold(const State& state, const B& batch) {
    const Vec<T> top = larger(largest_logit(batch, state.scale), state.seen.max);
    return {state.scale, state.seen.raise(top, state.scale).fold(batch, state.scale)};
  }

  static State merge(const State& a, const State& b) {
    return {a.scale, a.seen.merge(b.seen, a.scale)};
  }
};

template <class T>
struct Softmax : Normalizer<T> {
  static constexpr T kDead = 0;
  struct Line {
    Scale<T> scale;
    Vec<T> max;
    Vec<T> inverse_sum;
  };

  static Line finish(const typename Normalizer<T>::State& state) {
    return {state.scale, state.seen.max, 1 / state.seen.sum.value()};
  }

  template <class B>
  static Vec<T> output(const Line& line, const B& batch) {
    return line.scale.exp(batch.input(0) * line.scale.power - line.max) * line.inverse_sum;
  }
};

template <class T>
struct LogSoftmax : Normalizer<T> {
  static constexpr T kDead = kLowest<T>;
  struct Line {
    Scale<T> scale;
    Vec<T> max;
    Vec<T> log_sum;
  };

  static Line finish(const typename Normalizer<T>::State& state) {
    return {state.scale, state.seen.max, log(state.seen.sum.value())};
  }

  template <class B>
  static Vec<T> output(const Line& line, const B& batch) {
    return (batch.input(0) * line.scale.power - line.max) * line.scale.mantissa - line.log_sum;
  }
};

// The derivative of softmax at its result y, along the tangent g, is scale * y * (g - sum(y * g)).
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
  static State fold(const State& state, const B& batch) {
    const auto term = [&](auto i) {
      return batch.if_live(i, batch.input(i) * batch.tangent(i), 0);
    };
    return {state.scale, state.sum.plus(batch.reduce(kPlus, term))};
  }

  static State merge(const State& a, const State& b) { return {a.scale, a.sum.plus(b.sum)}; }
  static Line finish(const State& state) { return {state.scale, state.sum.value()}; }

  template <class B>
  static Vec<T> output(const Line& line, const B& batch) {
    return line.scale * (batch.input(0) * (batch.tangent(0) - line.sum));
  }
};

// The derivative of log_softmax, computed from the logits. Forward mode weights each tangent by its
// exponential before summing, and reverse mode weights the sum.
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
  static State fold(const State& state, const B& batch) {
    const Exponentials<T> seen = Normalizer<T>::fold({state.scale, state.seen}, batch).seen;
    const auto term = [&](auto i) {
      const Vec<T> g = batch.if_live(i, batch.tangent(i), 0);
      return kReverse ? g : g * seen.term(batch, i, state.scale);
    };
    return {state.scale, seen, rescaled(state, seen.max).plus(batch.reduce(kPlus, term))};
  }

  static State merge(const State& a, const State& b) {
    const Exponentials<T> seen = a.seen.merge(b.seen, a.scale);
    return {a.scale, seen, rescaled(a, seen.max).plus(rescaled(b, seen.max))};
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
  // Returns the state's sum relative to a new max, which must be no lower than its own.
  static Total<T> rescaled(const State& state, Vec<T> max) {
    return kReverse ? state.sum : state.sum.times(state.scale.exp(state.seen.max - max));
  }
};

}  // namespace jmo::cpu::JMO_ISA
