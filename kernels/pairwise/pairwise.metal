// The entry point for reductions over all pairs.
#include "kernels/formula/steps.h"
#include "kernels/pairwise/pairwise.h"
#include "specialization.h"  // The planner writes this file, which defines jmo::Kernel.

[[kernel, max_total_threads_per_threadgroup(KERNEL_THREADS)]] void KERNEL_NAME(
    constant PairwiseParams& params [[buffer(0)]], const device uchar* rows [[buffer(1)]],
    const device uchar* columns [[buffer(2)]], const device uchar* tables [[buffer(3)]],
    device uchar* values [[buffer(4)]], device uchar* positions [[buffer(5)]],
    device uchar* workspace [[buffer(6)]], threadgroup uchar* shared [[threadgroup(0)]],
    uint group [[threadgroup_position_in_grid]], uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simd_lane [[thread_index_in_simdgroup]]) {
  jmo::Kernel::run({rows, columns, tables, {values, positions}, workspace, shared}, params,
                   params.first_group + group, jmo::thread_number(simdgroup, simd_lane));
}
