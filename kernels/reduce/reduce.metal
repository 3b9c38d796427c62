// The entry point for the reductions.
#include "kernels/lines/columns.h"
#include "kernels/lines/rows.h"
#include "kernels/reduce/exponential_operators.h"
#include "kernels/reduce/operators.h"
#include "kernels/reduce/reduce.h"
#include "specialization.h"  // The planner writes this file, which defines jmo::Kernel.

[[kernel, max_total_threads_per_threadgroup(KERNEL_THREADS)]] void KERNEL_NAME(
    constant Params& params [[buffer(0)]], const device uchar* input [[buffer(1)]],
    const device uchar* mask [[buffer(2)]], device uchar* values [[buffer(3)]],
    device uchar* positions [[buffer(4)]], device uchar* workspace [[buffer(5)]],
    threadgroup uchar* shared [[threadgroup(0)]], uint group [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simd_lane [[thread_index_in_simdgroup]]) {
  jmo::Kernel::run({input, nullptr, mask, workspace, shared}, {values, positions}, params,
                   params.first_group + group, jmo::thread_number(simdgroup, simd_lane));
}
