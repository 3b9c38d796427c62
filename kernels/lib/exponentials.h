// Sums of exponentials from a running peak, on which softmax and the loss build.
#pragma once

#include "kernels/lib/collectives.h"
#include "kernels/lib/elements.h"

namespace jmo {

constant constexpr float kLog2E = 1.44269504f;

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

}  // namespace jmo
