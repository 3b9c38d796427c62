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
    const device float* sinks [[buffer(10)]], const device uint* dropout [[buffer(11)]],
    const device uint* dropout_starts [[buffer(12)]],
    const device uint* query_floats [[buffer(13)]], const device uint* query_ints [[buffer(14)]],
    const device uint* key_floats [[buffer(15)]], const device uint* key_ints [[buffer(16)]],
    const device uint* float_tables [[buffer(17)]], const device uint* int_tables [[buffer(18)]],
    const device uchar* output [[buffer(19)]], const device float* statistics [[buffer(20)]],
    const device uchar* cotangent [[buffer(21)]],
    const device float* residual_cotangent [[buffer(22)]],
    device uchar* query_gradient [[buffer(23)]], device uchar* key_gradient [[buffer(24)]],
    device uchar* value_gradient [[buffer(25)]], device float* query_sums [[buffer(26)]],
    device uchar* bias_gradient [[buffer(27)]], device uchar* workspace [[buffer(28)]],
    threadgroup uchar* shared [[threadgroup(0)]], uint group [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simd_lane [[thread_index_in_simdgroup]]) {
  jmo::Kernel::run(
      {query, key, value, scale, bias, mask, query_lengths, key_lengths, offsets, sinks, dropout,
       dropout_starts, jmo::Fields{query_floats, query_ints}, jmo::Fields{key_floats, key_ints},
       jmo::Fields{float_tables, int_tables}, workspace},
      jmo::Gradients{output, statistics, cotangent, residual_cotangent, query_gradient,
                     key_gradient, value_gradient, query_sums, bias_gradient},
      params, jmo::Worker::of(shared, params.first_group + group, simdgroup, simd_lane));
}
