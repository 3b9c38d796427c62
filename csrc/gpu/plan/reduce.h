// The parts of the reductions' planner that sampling uses too, since its last step is a reduction.
#pragma once

#include "csrc/gpu/plan/layout.h"

namespace jmo::gpu {

Layout reduction_layout(const Problem& problem, const Tuning& tuning, const char* file,
                        bool masked);

// Plans the launches of a reduction. The layout's teams must already be formed.
Plan launch_reduction(Layout& layout, const char* kernel);

}  // namespace jmo::gpu
