// Sums of exponentials that are kept relative to a running max, so that they cannot overflow.
// Softmax, logsumexp and cross-entropy are built on them.
#pragma once

#include "kernels/lib/collectives.h"
#include "kernels/lib/elements.h"

namespace jmo {

constant constexpr float kLog2E = 1.44269504f;

// The state of an online softmax: the largest value so far, and the sum of 2^(rate * (value - max))
// over the values so far.
struct alignas(8) Exponentials {
  float max;
  float sum;
};

// Replaces a max of -inf with the lowest finite float, because -inf - -inf would be NaN.
inline float finite_floor(float max) { return metal::fmax(max, -kLargest); }

inline float shifted_exp(float value, float max, float rate) {
  return metal::precise::exp2((value - max) * rate);
}

inline Exponentials add(Exponentials a, Exponentials b, float rate) {
  const float max = larger(a.max, b.max);
  const bool first = a.max > b.max;
  const float lesser = shifted_exp(first ? b.max : a.max, finite_floor(max), rate);
  return {max, metal::fma(first ? b.sum : a.sum, lesser, first ? a.sum : b.sum)};
}

template <int N>
inline Exponentials add(Exponentials seen, Array<float, N> values, float rate) {
  const float max = larger(seen.max, pairwise<Greatest<F32>>(values));
  const float base = finite_floor(max);
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = shifted_exp(values.at[i], base, rate);
  return {max,
          metal::fma(seen.sum, shifted_exp(seen.max, base, rate), pairwise<Plus<F32>>(values))};
}

template <int First, int End, typename Op>
inline Exponentials merge_lanes(Op op, Exponentials e) {
  if (First >= End) return e;
  const float max = combine_lanes<First, End, Greatest<F32>>(e.max);
  const float sum = e.sum * shifted_exp(e.max, finite_floor(max), op.rate());
  return {max, combine_lanes<First, End, Plus<F32>>(sum)};
}

}  // namespace jmo
