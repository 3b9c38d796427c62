// The vector mathematics that the operators share: fused products, the exponential, the logarithm
// and a compensated sum.
#pragma once

#include "csrc/cpu/simd/vector.h"

namespace jmo::cpu::JMO_ISA {

template <class T>
inline constexpr T kLog2E = T(1.4426950408889634);

template <class T>
inline constexpr int kFractionBits = Limits<T>::digits - 1;

template <class T>
inline constexpr int kExponentBias = Limits<T>::max_exponent - 1;

// Returns a * b + c, rounded once.
template <class V>
V fused(V a, V b, V c) {
  return Isa::fused(a, b, c);
}

// Returns a * b + c, fused if the processor does that fast. Clang would leave an ordinary product
// unfused if two sums used it.
template <class V>
V multiply_add(V a, V b, V c) {
  return Isa::kFuses ? fused(a, b, c) : a * b + c;
}

// Returns a splat of the value that stays in a register, or in memory that an instruction can take
// as an operand.
template <class T>
Vec<T> constant(T value) {
  return Isa::kPinsConstants ? Isa::opaque(splat(value)) : splat(value);
}

// Evaluates a polynomial times kFactor. Its coefficients start with that of the highest power.
template <int kFactor = 1, class V, class T, size_t N>
V polynomial(V x, const T (&coefficients)[N]) {
  V result = constant(kFactor * coefficients[0]);
#pragma GCC unroll 24
  for (size_t i = 1; i < N; ++i) result = result * x + constant(kFactor * coefficients[i]);
  return result;
}

// These polynomials are minimax fits of 2^f on [-1/2, 1/2] that give exactly 1 at 0, with the
// highest power first. Their relative errors are 9.2e-8 and 3.4e-18.
inline constexpr float kExp2Float[] = {0.0013264724f, 0.009671513f, 0.055507336f,
                                       0.24022242f,   0.693147f,    1.0f};
inline constexpr double kExp2Double[] = {
    4.4347708105148705e-10, 7.0737832854596775e-09, 1.0178199575305819e-07, 1.3215435282067814e-06,
    1.525273349311844e-05,  0.00015403530457112641, 0.0013333558146774631,  0.009618129107594119,
    0.055504108664820084,   0.2402265069591013,     0.6931471805599453,     1.0};

// This is about log(2^-bias), the argument at which the biased exponent of exp() reaches zero.
template <class T>
inline constexpr T kVanishing = -kExponentBias<T> / kLog2E<T>;

// Returns 2^(x * rate), which must not overflow. A result below the normal range becomes zero.
// `floor` is the x for which x * rate is about minus the exponent's bias. With kHalved set to 1,
// the result may overflow, and `floor` must be one binade higher.
template <int kHalved = 0, class V>
V exp2_of_product(V x, V rate, V floor) {
  using T = LaneOf<V>;
  // Adding this constant rounds to an integer, and leaves that integer in the low bits as a biased
  // exponent.
  constexpr T kRound = T(uint64_t{3} << (kFractionBits<T> - 1)) + (kExponentBias<T> - kHalved);
  x = larger(floor, x);
  const V rounded = multiply_add(x, rate, constant(kRound));
  const V fraction = multiply_add(x, rate, constant(kRound) - rounded);
  const V power = bit_cast<V>(bit_cast<Bits<T>>(rounded) << kFractionBits<T>);
  if constexpr (sizeof(T) == 4) {
    return power * polynomial<1 + kHalved>(fraction, kExp2Float);
  } else {
    return power * polynomial<1 + kHalved>(fraction, kExp2Double);
  }
}

template <class V>
V exp(V x) {
  using T = LaneOf<V>;
  return exp2_of_product(x, constant(kLog2E<T>), constant(kVanishing<T>));
}

// Returns the natural logarithm of x, which must be zero, NaN or a positive normal number.
template <class V>
V log(V x) {
  using T = LaneOf<V>;
  using B = Bits<T>;
  // Split x into m * 2^e, where m is within a factor of sqrt(2) of 1.
  const B one = bit_cast<B>(splat(T(1)));
  const B biased = bit_cast<B>(x * T(1.4142135623730951)) >> kFractionBits<T>;
  const V m = bit_cast<V>(bit_cast<B>(x) - (biased << kFractionBits<T>)+one);
  constexpr T kUnitUlp = T(uint64_t{1} << kFractionBits<T>);
  const V e = bit_cast<V>(biased | bit_cast<B>(splat(kUnitUlp))) - (kUnitUlp + kExponentBias<T>);

  // Then log(m) = 2 atanh(s) = 2 (s + s^3 / 3 + s^5 / 5 + ...).
  const V s = (m - 1) / (m + 1);
  V series{};
#pragma GCC unroll 16
  for (int odd = sizeof(T) == 4 ? 9 : 21; odd > 0; odd -= 2) series = series * (s * s) + T(2) / odd;
  const V result = e * T(0.6931471805599453) + s * series;
  return select(x > 0, result, x + kLowest<T>);
}

// A compensated sum, which keeps its rounding errors apart and so has about twice the precision of
// T. Each step depends on the one before through only a single addition.
template <class T>
struct Total {
  Vec<T> rounded;
  Vec<T> error;

  static Total zero() { return {Vec<T>{}, Vec<T>{}}; }

  Total plus(Vec<T> x) const {
    const Vec<T> sum = rounded + x;
    const Vec<T> taken = sum - rounded;
    return {sum, error + ((rounded - (sum - taken)) + (x - taken))};
  }

  // Adds another sum, and moves what it can from the error into the sum, so that the error stays
  // small.
  Total plus(const Total& other) const {
    const Total sum = Total{rounded, error + other.error}.plus(other.rounded);
    const Vec<T> best = sum.value();
    return {best, sum.error - (best - sum.rounded)};
  }

  Total times(Vec<T> factor) const { return {rounded * factor, error * factor}; }

  // The error turns into NaN once the sum is infinite, and is then ignored.
  Vec<T> value() const { return rounded + select(is_finite(error), error, Vec<T>{}); }
};

}  // namespace jmo::cpu::JMO_ISA
