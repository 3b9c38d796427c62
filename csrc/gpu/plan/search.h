// The host's side of kernels/lib/search.h.
#pragma once

#include <algorithm>

#include "csrc/gpu/plan/layout.h"

namespace jmo::gpu {

// A group's histogram, with a bin for each of its threads at the least.
struct Histogram {
  uint64_t bins;
  uint64_t weight_bytes;

  static Histogram of(const Layout& layout, uint64_t weight_bytes) {
    const uint64_t most = std::min(layout.threads * 8, layout.tuning.search_bins);
    return {std::max(most, layout.threads), weight_bytes};
  }

  // histogram.h asserts it.
  uint64_t bytes() const { return ceil_div((bins + bins / 32 + 35) * weight_bytes, 16) * 16; }

  void describe(Config& config) const {
    config.number("bins", bins);
    config.number("histogram_bytes", bytes());
  }
};

}  // namespace jmo::gpu
