// The code that the kernels of attention's backward pass share. Each kernel recomputes the scores,
// and each sum belongs to one threadgroup. So the pass needs no atomics, and gives the same bits on
// every run.
#pragma once

#include "kernels/attention/entry.h"
#include "kernels/lib/exponentials.h"

namespace jmo {

struct Gradients {
  const device uchar* output;
  const device float* statistics;
  const device uchar* cotangent;
  const device float* residual_cotangent;
  device uchar* query;
  device uchar* key;
  device uchar* value;
  device float* query_sums;
  device uchar* bias;
};

// The values for one query that turn its scores into softmax weights, and those weights into the
// gradient of the scores.
struct alignas(16) Normalizer {
  float row_max;
  // This is -log2(total). It is kept apart from the max, because a large max would absorb it.
  float shift;
  // This is the weighted mean of dot(cotangent, value), minus the cotangent of the residual.
  float mean;

  static inline Normalizer of(float row_max, float total, float mean) {
    if (total == 0) return {0.0f, -INFINITY, mean};
    return {row_max, -kLog2E * metal::precise::log(total), mean};
  }

  inline float weight(float score) const {
    return metal::precise::exp2(metal::fma(score - row_max, kLog2E, shift));
  }

  inline float score_gradient(float weight, float product) const {
    return weight * (product - mean);
  }
};

// The kernel that adds up the parts of a split gradient, in order. Each thread takes one element. A
// part holds one or two of the results.
template <typename C>
struct AddParts {
  static inline void run(Inputs inputs, Gradients gradients, constant AttentionParams& params,
                         Worker worker) {
    const ulong index = worker.group * (32 * C::simdgroups) + ulong(worker.number());
    if (index >= params.part_size) return;
    Array<float, 1> sum = {};
    for (int part = 0; part < params.parts; ++part) {
      sum.at[0] += F32::decode(load_pack<F32, 1>(partials(inputs, params, part), index).get(0));
    }
    const auto rounded = encode(sum, typename C::Result());
    if (index < params.first_size) {
      store_pack(C::of_queries ? gradients.query
                 : C::of_keys  ? gradients.key
                               : gradients.bias,
                 index, rounded);
    } else if (C::of_queries) {
      gradients.query_sums[index - params.first_size] = sum.at[0];
    } else {
      store_pack(gradients.value, index - params.first_size, rounded);
    }
  }
};

}  // namespace jmo
