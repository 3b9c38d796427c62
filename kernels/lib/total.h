// Compensated summation, which keeps a long sum of floats accurate.
#pragma once

#include "kernels/lib/collectives.h"

namespace jmo {

// A rounded sum, and the rounding error that it has lost so far.
struct alignas(8) Total {
  float sum;
  float error;

  inline float value() const { return metal::isfinite(sum) ? sum + error : sum; }
};

inline Total add(Total a, float b) {
  const float sum = a.sum + b;
  const float taken = sum - a.sum;
  return {sum, a.error + ((a.sum - (sum - taken)) + (b - taken))};
}

inline Total add(Total a, Total b) { return add(Total{a.sum, a.error + b.error}, b.sum); }

inline Total shuffle_xor(Total t, ushort d) {
  return {shuffle_xor(t.sum, d), shuffle_xor(t.error, d)};
}

}  // namespace jmo
