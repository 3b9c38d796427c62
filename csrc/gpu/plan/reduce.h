// What a reduction's planner has that sampling, which ends in one, needs too.
#pragma once

#include "csrc/gpu/plan/layout.h"

namespace jmo::gpu {

Layout reduction_layout(const Problem& problem, const Tuning& tuning, const char* file,
                        bool masked);

// The teams must be formed.
Plan launch_reduction(Layout& layout, const char* kernel);

}  // namespace jmo::gpu
