// The functions of floats that a formula may call. Unlike those in simd/math.h, they take any
// argument.
#pragma once

#include "csrc/cpu/simd/math.h"
#include "kernels/formula/tanh.h"

namespace jmo::cpu::JMO_ISA {

template <class V>
V magnitude(V x) {
  using B = Bits<LaneOf<V>>;
  return bit_cast<V>(bit_cast<B>(x) & ~bit_cast<B>(-V{}));
}

// Flips the sign of x wherever `sign` has its sign bit set.
template <class V, class S>
V times_sign(V x, S sign) {
  using B = Bits<LaneOf<V>>;
  return bit_cast<V>(bit_cast<B>(x) ^ (bit_cast<B>(sign) & bit_cast<B>(-V{})));
}

// A formula's conditions are ints, which are true if they are negative.
template <class V>
V choose(V condition, V yes, V no) {
  return select(bit_cast<Ints<LaneOf<V>>>(condition) < 0, yes, no);
}

// GCC would take __builtin_convertvector through the stack here, but it makes one instruction of
// this.
template <class V, class Narrow, size_t... kLane>
V widened_lanes(Narrow x, std::index_sequence<kLane...>) {
  return V{x[kLane]...};
}

template <class V>
V rounded_to_f32(V x) {
  constexpr size_t kCount = kLanes<LaneOf<V>>;
  return widened_lanes<V>(__builtin_convertvector(x, Vec<float, kCount>),
                          std::make_index_sequence<kCount>());
}

template <class V>
V rsqrt(V x) {
  if constexpr (Isa::kEstimatesRsqrt && sizeof(LaneOf<V>) == 4) {
    // One step of Newton's method. At 0 and inf it gives NaN, but there the estimate is exact.
    const V y = Isa::estimate_rsqrt(x);
    const V error = multiply_add(x * y, -y, constant(1.0f));
    return select(error == error, multiply_add(error * constant(0.5f), y, y), y);
  } else {
    return 1 / Isa::sqrt(x);
  }
}

// This works with half of the result, whose exponent is in range even for the largest floats.
template <class V>
V exp_of_any(V x) {
  using T = LaneOf<V>;
  constexpr T kOverflowing = (kExponentBias<T> + T(2)) / kLog2E<T>;
  constexpr T kLeast = (1 - kExponentBias<T>) / kLog2E<T>;
  return exp2_of_product<1>(smaller(constant(kOverflowing), x), constant(kLog2E<T>),
                            constant(kLeast));
}

template <class V>
V log_of_any(V x) {
  using T = LaneOf<V>;
  const V special =
      select(x >= 0, select(x > 1, x, splat(kLowest<T>)), splat(Limits<T>::quiet_NaN()));
  return select((x >= Limits<T>::min()) & (x < kHighest<T>), log(x), special);
}

template <class V>
V round_even(V x) {
  using T = LaneOf<V>;
  constexpr T kWhole = T(uint64_t{1} << kFractionBits<T>);  // From here on, every float is whole.
  const V size = magnitude(x);
  return select(size < kWhole, times_sign(size + kWhole - kWhole, x), x);
}

template <class V>
V floor(V x) {
  const V nearest = round_even(x);
  return select(nearest > x, nearest - 1, nearest);
}

// Replaces the lanes that a fast method did not cover with the C library's answers.
template <class V, class M, class F>
V completed(V fast, M is_covered, F exact) {
  if (!any(~is_covered)) return fast;
  for (size_t lane = 0; lane < kLanes<LaneOf<V>>; ++lane) {
    if (!is_covered[lane]) fast[lane] = static_cast<LaneOf<V>>(exact(lane));
  }
  return fast;
}

template <class V>
V tanh(V x) {
  if constexpr (sizeof(LaneOf<V>) == 8) {
    return completed(x, Ints<double>{}, [&](size_t i) { return __builtin_tanh(x[i]); });
  } else {
    constexpr float kNear[] = {NearTanh::coefficient(3), NearTanh::coefficient(2),
                               NearTanh::coefficient(1), NearTanh::coefficient(0)};
    constexpr float kEnd = NearTanh::end();
    const V near = x * polynomial(x * x, kNear);
    const auto is_far = magnitude(x) >= kEnd;
    if (!any(is_far)) return near;  // This is usual under a soft cap.
    return select(is_far, times_sign(2 / (exp(magnitude(x) * -2) + 1) - 1, x), near);
  }
}

// Returns the sine of x plus `kQuarters` quarters of a turn.
template <int kQuarters, class V>
V sine(V x) {
  const auto exact = [&](size_t i) {
    return kQuarters ? __builtin_cos(x[i]) : __builtin_sin(x[i]);
  };
  if constexpr (sizeof(LaneOf<V>) == 8) {
    return completed(x, Ints<double>{}, exact);
  } else {
    // These parts add up to pi / 2. All but the last have 11 bits, so their products are exact.
    constexpr float kParts[] = {0x1.92p0f, 0x1.fb4p-12f, 0x1.444p-24f, 0x1.68c234p-39f};
    constexpr float kSine[] = {1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1};
    constexpr float kCosine[] = {-1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1};
    const V shifted = x * 0.636619772f + 0x1.8p23f, turns = shifted - 0x1.8p23f;
    V rest = x;
    for (const float part : kParts) rest -= turns * part;
    const Bits<float> quarters = bit_cast<Bits<float>>(shifted) + kQuarters;
    const V square = rest * rest;
    const V y =
        select((quarters & 1) != 0, polynomial(square, kCosine), rest * polynomial(square, kSine));
    return completed(times_sign(y, quarters << 30), magnitude(x) < 8192, exact);
  }
}

template <class V>
V remainder(V x, V y) {
  using T = LaneOf<V>;
  const auto exact = [&](size_t i) { return __builtin_fmod(x[i], y[i]); };
  if constexpr (!Isa::kFuses) return completed(x, Ints<T>{}, exact);
  // With the right quotient, the fused product is exact. A wrong one leaves a rest out of range.
  const V divisor = magnitude(y), quotient = floor(magnitude(x) / divisor);
  const V rest = fused(-quotient, divisor, magnitude(x));
  return completed(times_sign(rest, x), (rest >= 0) & (rest < divisor), exact);
}

// An f32 power is computed in f64, since the logarithm's error grows with the exponent.
template <class V>
V power(V x, V y) {
  using T = LaneOf<V>;
  const auto exact = [&](size_t i) { return __builtin_pow(x[i], y[i]); };
  if constexpr (sizeof(T) == 8) {
    return completed(x, Ints<T>{}, exact);
  } else {
    using Half = Vec<float, kLanes<double>>;
    struct Halves {
      Half at[2];
    };
    Halves bases = bit_cast<Halves>(x);
    const Halves exponents = bit_cast<Halves>(y);
    for (int i = 0; i < 2; ++i) {
      const auto base = __builtin_convertvector(bases.at[i], Vec<double>);
      const auto exponent = __builtin_convertvector(exponents.at[i], Vec<double>);
      bases.at[i] = __builtin_convertvector(exp_of_any(exponent * log(base)), Half);
    }
    const auto is_plain = (x >= Limits<T>::min()) & (x < kHighest<T>)&is_finite(y);
    return completed(bit_cast<V>(bases), is_plain, exact);
  }
}

}  // namespace jmo::cpu::JMO_ISA
