// Sizes the histogram of a radix selection. This is the host's side of kernels/lib/search.h.
#pragma once

#include <algorithm>

#include "csrc/gpu/plan/layout.h"

namespace jmo::gpu {

// A threadgroup's histogram, which has at least one bin for each thread.
struct Histogram {
  uint64_t bins;
  uint64_t weight_bytes;

  static Histogram of(const Layout& layout, uint64_t weight_bytes) {
    const uint64_t most = std::min(layout.threads * 8, layout.tuning.search_bins);
    return {std::max(most, layout.threads), weight_bytes};
  }

  // Returns its threadgroup memory. kernels/lib/histogram.h asserts that this is enough.
  uint64_t bytes() const { return ceil_div((bins + bins / 32 + 35) * weight_bytes, 16) * 16; }

  void describe(Config& config) const {
    config.number("bins", bins);
    config.number("histogram_bytes", bytes());
  }
};

}  // namespace jmo::gpu
