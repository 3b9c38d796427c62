// The entry point for the forward pass of attention.
#include "kernels/attention/forward.h"
#include "specialization.h"  // The planner writes this file, which defines jmo::Kernel.

[[kernel, max_total_threads_per_threadgroup(KERNEL_THREADS)]] void KERNEL_NAME(
    constant AttentionParams& params [[buffer(0)]], const device uchar* query [[buffer(1)]],
    const device uchar* key [[buffer(2)]], const device uchar* value [[buffer(3)]],
    const device float* scale [[buffer(4)]], const device uchar* bias [[buffer(5)]],
    const device uchar* mask [[buffer(6)]], const device int* query_lengths [[buffer(7)]],
    const device int* key_lengths [[buffer(8)]], const device int* offsets [[buffer(9)]],
    device uchar* output [[buffer(10)]], device float* statistics [[buffer(11)]],
    device uchar* workspace [[buffer(12)]], threadgroup uchar* shared [[threadgroup(0)]],
    uint group [[threadgroup_position_in_grid]], uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simd_lane [[thread_index_in_simdgroup]]) {
  jmo::Kernel::run(
      {query, key, value, scale, bias, mask, query_lengths, key_lengths, offsets, workspace},
      jmo::Outputs{output, statistics}, params,
      jmo::Worker::of(shared, params.first_group + group, simdgroup, simd_lane));
}
