// Functions for results that must be rounded in exactly the stated places. Everywhere else, the
// compiler is free to fuse a product with a sum.
#pragma once

#include "csrc/cpu/simd/elements.h"
#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA {

// Rounds to the nearest value of the element type S. A product that passes through this function is
// never fused with a later sum.
template <class S, class V>
V rounded_to(V x) {
  if constexpr (kIsHalf<S>) {
    S elements[kLanes<float>];
    store(elements, x);
    return load<float>(elements);
  } else {
    return Isa::opaque(x);
  }
}

template <class V>
V magnitude(V x) {
  return bit_cast<V>(bit_cast<Bits<LaneOf<V>>>(x) << 1 >> 1);
}

// Rounds to the nearest whole number, with ties to even.
template <class V>
V nearest_whole(V x) {
  using T = LaneOf<V>;
  constexpr T kUnitUlp = T(uint64_t{1} << kFractionBits<T>);
  const V size = magnitude(x);
  const V whole = select(size < kUnitUlp, (size + kUnitUlp) - kUnitUlp, size);
  const auto sign = bit_cast<Bits<T>>(x) ^ bit_cast<Bits<T>>(size);
  return bit_cast<V>(bit_cast<Bits<T>>(whole) | sign);
}

// Holds as many doubles as one vector holds floats.
struct Doubles {
  using Wide = Vec<double, kLanes<float>>;
  Vec<double> low;
  Vec<double> high;

  static Doubles from(Vec<float> x) {
    const Wide wide = __builtin_convertvector(x, Wide);
    Doubles result;
    std::memcpy(&result, &wide, sizeof result);
    return result;
  }

  // Returns floats that store() will round to the values of S that are nearest to these doubles.
  template <class S>
  Vec<float> for_element() const {
    const Doubles narrow = kIsHalf<S> ? Doubles{to_odd(low), to_odd(high)} : *this;
    Wide wide;
    std::memcpy(&wide, &narrow, sizeof wide);
    return __builtin_convertvector(wide, Vec<float>);
  }

 private:
  // Rounds to odd: this truncates to a float's precision, and sets the last bit if anything was
  // lost. A second rounding then meets no false tie.
  static Vec<double> to_odd(Vec<double> x) {
    constexpr uint64_t kLost = (uint64_t{1} << (kFractionBits<double> - kFractionBits<float>)) - 1;
    const auto bits = bit_cast<Bits<double>>(x);
    return bit_cast<Vec<double>>((bits | ((bits & kLost) + kLost)) & ~kLost);
  }
};

}  // namespace jmo::cpu::JMO_ISA
