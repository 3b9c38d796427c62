// The entry point for the fills, and for the gradient of cross-entropy.
#include "kernels/fill/fill.h"
#include "kernels/fill/operators.h"
#include "kernels/fill/random_operators.h"
#include "kernels/lines/rows.h"
#include "specialization.h"  // The planner writes this file, which defines jmo::Kernel.

[[kernel, max_total_threads_per_threadgroup(KERNEL_THREADS)]] void KERNEL_NAME(
    constant Params& params [[buffer(0)]], const device uchar* input [[buffer(1)]],
    const device uint* settings [[buffer(2)]], device uchar* output [[buffer(3)]],
    threadgroup uchar* shared [[threadgroup(0)]], uint group [[threadgroup_position_in_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint simd_lane [[thread_index_in_simdgroup]]) {
  jmo::Kernel::run(input, settings, output, params, params.first_group + group,
                   jmo::thread_number(simdgroup, simd_lane));
}
