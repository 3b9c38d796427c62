// The sum of exponentials that softmax and logsumexp share on the CPU.
#pragma once

#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA {

// Holds a scale as a signed power of two times a mantissa in [1, 2). Products with the power are
// exact, so x * power - max is zero at the maximum, whether or not the compiler fuses it.
template <class T>
struct Scale {
  Vec<T> power;
  Vec<T> mantissa;
  Vec<T> floor;  // Below this argument, exp() gives zero.

  static Scale split(Vec<T> scale) {
    const auto power =
        bit_cast<Vec<T>>(bit_cast<Bits<T>>(scale) & bit_cast<Bits<T>>(splat(kLowest<T>)));
    const auto normal = is_finite(scale) & (power != 0);
    const Vec<T> mantissa = select(normal, scale / power, splat(T(1)));
    return {select(normal, power, scale), mantissa, kVanishing<T> / mantissa};
  }

  static Scale one() { return {splat(T(1)), splat(T(1)), constant(kVanishing<T>)}; }

  // Returns exp(x * mantissa).
  Vec<T> exp(Vec<T> x) const { return exp2_of_product(x, mantissa * kLog2E<T>, floor); }
};

// This stands in for the max of a line with nothing above -inf, because -inf - -inf would be NaN.
template <class T>
inline constexpr T kNoMaximum = Limits<T>::lowest();

// Returns vector i of a batch times the scale's power of two, with -inf in the dead lanes.
template <class B, class Place, class T>
Vec<T> logits(const B& batch, Place i, const Scale<T>& scale) {
  return batch.if_live(i, batch.input(i) * batch.of_line(i, scale.power), kLowest<T>);
}

// Returns the largest of a batch's logits in each lane. If one of them is NaN, the result may be
// anything.
template <class B, class T>
Vec<T> largest_logit(const B& batch, const Scale<T>& scale) {
  return batch.reduce(kLarger, [&](auto i) { return logits(batch, i, scale); });
}

// A sum of exponentials, each of which is taken relative to `max`.
template <class T>
struct Exponentials {
  using V = Vec<T>;
  V max;
  Total<T> sum;

  static Exponentials none() { return {splat(kNoMaximum<T>), Total<T>::zero()}; }

  // Returns the same sum relative to a new max, `top`, which must be no lower than the old one.
  Exponentials raise(V top, const Scale<T>& scale) const {
    return {top, sum.times(scale.exp(max - top))};
  }

  // Returns the exponentials of vector i of a batch.
  template <class B, class Place>
  V term(const B& batch, Place i, const Scale<T>& scale) const {
    return batch.of_line(i, scale).exp(logits(batch, i, scale) - batch.of_line(i, max));
  }

  template <class B>
  Exponentials fold(const B& batch, const Scale<T>& scale) const {
    return {max, sum.plus(batch.reduce(kPlus, [&](auto i) { return term(batch, i, scale); }))};
  }

  Exponentials merge(const Exponentials& other, const Scale<T>& scale) const {
    const V top = maximum(max, other.max);
    return {top, raise(top, scale).sum.plus(other.raise(top, scale).sum)};
  }
};

}  // namespace jmo::cpu::JMO_ISA
