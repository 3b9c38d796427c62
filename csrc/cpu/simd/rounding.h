// For results that must be rounded in exactly the stated places. Elsewhere the compiler is free to
// fuse a product with a sum.
#pragma once

#include "csrc/cpu/simd/elements.h"
#include "csrc/cpu/simd/math.h"

namespace jmo::cpu::JMO_ISA {

// The nearest value of the element type S. A product that passes through here is never fused.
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

// The nearest whole number, with ties to even.
template <class V>
V nearest_whole(V x) {
  using T = LaneOf<V>;
  constexpr T kUnitUlp = T(uint64_t{1} << kFractionBits<T>);
  const V size = magnitude(x);
  const V whole = select(size < kUnitUlp, (size + kUnitUlp) - kUnitUlp, size);
  const auto sign = bit_cast<Bits<T>>(x) ^ bit_cast<Bits<T>>(size);
  return bit_cast<V>(bit_cast<Bits<T>>(whole) | sign);
}

// As many doubles as a vector has floats.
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

  // Floats that store() turns into the nearest values of S.
  template <class S>
  Vec<float> for_element() const {
    const Doubles narrow = kIsHalf<S> ? Doubles{to_odd(low), to_odd(high)} : *this;
    Wide wide;
    std::memcpy(&wide, &narrow, sizeof wide);
    return __builtin_convertvector(wide, Vec<float>);
  }

 private:
  // Cuts to a float's precision, and sets the last bit if any was lost. That makes no false tie.
  static Vec<double> to_odd(Vec<double> x) {
    constexpr uint64_t kLost = (uint64_t{1} << (kFractionBits<double> - kFractionBits<float>)) - 1;
    const auto bits = bit_cast<Bits<double>>(x);
    return bit_cast<Vec<double>>((bits | ((bits & kLost) + kLost)) & ~kLost);
  }
};

}  // namespace jmo::cpu::JMO_ISA
