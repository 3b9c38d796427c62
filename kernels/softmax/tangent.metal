// The entry point for the derivatives of softmax and log_softmax.
#include "kernels/lines/columns.h"
#include "kernels/lines/rows.h"
#include "kernels/softmax/operators.h"
#include "kernels/softmax/softmax.h"
#include "specialization.h"  // The planner writes this file, which defines jmo::Kernel.

[[kernel, max_total_threads_per_threadgroup(KERNEL_THREADS)]] void KERNEL_NAME(
    constant Params& params [[buffer(0)]], const device uchar* input [[buffer(1)]],
    const device uchar* tangent [[buffer(2)]], const device uchar* mask [[buffer(3)]],
    const device float* scale [[buffer(4)]], const device int* lengths [[buffer(5)]],
    device uchar* output [[buffer(6)]], device uchar* workspace [[buffer(7)]],
    threadgroup uchar* shared [[threadgroup(0)]], uint group [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simd_lane [[thread_index_in_simdgroup]]) {
  jmo::Kernel::run({input, tangent, mask, workspace, shared}, {scale, lengths, output}, params,
                   params.first_group + group, jmo::thread_number(simdgroup, simd_lane));
}
