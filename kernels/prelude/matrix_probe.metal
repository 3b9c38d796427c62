// A kernel that checks the layout of simdgroup matrices. One SIMD group does what matrix.h relies
// on, and the host (csrc/gpu/metal/matrices.cc) then checks the results.
#include "kernels/prelude/matrix.h"

// This struct must match the one in csrc/gpu/metal/matrices.cc.
struct Probe {
  float known[16 * 16];
  // This equals the start of `known` if each lane holds the elements that we expect.
  float loaded[8 * 8];
  // This should be known * known + known, as matrices.
  float product[16 * 16];
};

[[kernel, max_total_threads_per_threadgroup(32)]] void KERNEL_NAME(device Probe& probe
                                                                   [[buffer(0)]],
                                                                   uint lane
                                                                   [[thread_index_in_simdgroup]]) {
  const int row = jmo::lane_row(lane), column = jmo::lane_column(lane);
  metal::simdgroup_float8x8 loaded;
  metal::simdgroup_load(loaded, &probe.known[0]);
  probe.loaded[8 * row + column] = loaded.thread_elements()[0];
  probe.loaded[8 * row + column + 1] = loaded.thread_elements()[1];

  int places[8];
  jmo::Sums<16> known;
  for (int e = 0; e < 8; ++e) {
    places[e] = 16 * (row + e / 2 % 2 * 8) + column + e % 2 + e / 4 * 8;
    known.at[e] = probe.known[places[e]];
  }
  jmo::Sums<16> sums = known;
  jmo::Matrices<float, true, 16>::multiply_add(sums, known, known);
  for (int e = 0; e < 8; ++e) probe.product[places[e]] = sums.at[e];
}
