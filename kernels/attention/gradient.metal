// The entry point for the backward pass of attention.
#include "kernels/attention/bias_gradient.h"
#include "kernels/attention/key_gradient.h"
#include "kernels/attention/query_gradient.h"
#include "specialization.h"  // The planner writes this file, which defines jmo::Kernel.

[[kernel, max_total_threads_per_threadgroup(KERNEL_THREADS)]] void KERNEL_NAME(
    constant AttentionParams& params [[buffer(0)]], const device uchar* query [[buffer(1)]],
    const device uchar* key [[buffer(2)]], const device uchar* value [[buffer(3)]],
    const device float* scale [[buffer(4)]], const device uchar* bias [[buffer(5)]],
    const device uchar* mask [[buffer(6)]], const device int* query_lengths [[buffer(7)]],
    const device int* key_lengths [[buffer(8)]], const device int* offsets [[buffer(9)]],
    const device uchar* output [[buffer(10)]], const device float* statistics [[buffer(11)]],
    const device uchar* cotangent [[buffer(12)]],
    const device float* residual_cotangent [[buffer(13)]],
    device uchar* query_gradient [[buffer(14)]], device uchar* key_gradient [[buffer(15)]],
    device uchar* value_gradient [[buffer(16)]], device float* query_sums [[buffer(17)]],
    device uchar* bias_gradient [[buffer(18)]], device uchar* workspace [[buffer(19)]],
    threadgroup uchar* shared [[threadgroup(0)]], uint group [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simd_lane [[thread_index_in_simdgroup]]) {
  jmo::Kernel::run(
      {query, key, value, scale, bias, mask, query_lengths, key_lengths, offsets, workspace},
      jmo::Gradients{output, statistics, cotangent, residual_cotangent, query_gradient,
                     key_gradient, value_gradient, query_sums, bias_gradient},
      params, jmo::Worker::of(shared, params.first_group + group, simdgroup, simd_lane));
}
