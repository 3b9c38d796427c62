// Measures a call, in the unit of the sizes from which Metal is used. The Python package holds
// those sizes, and docs/metal.md works them out.
#pragma once

#include <cstdint>
#include <type_traits>

#include "csrc/families/attention.h"
#include "csrc/families/pairwise.h"

namespace jmo {

// Most calls are measured by the bytes of their main array.
template <typename P, typename = std::enable_if_t<!std::is_base_of_v<AttentionProblem, P>>>
uint64_t metal_size(const P& problem) {
  return problem.bytes();
}

// Attention is measured by the time that Metal would save. The unit is the multiply-adds that would
// save as much time, if the GPU did no more of them than the CPU and wrapping the arrays were free.
uint64_t metal_size(const AttentionProblem& problem);

// A pairwise reduction is measured by its arithmetic, less what repays the wrapping of its arrays.
uint64_t metal_size(const PairwiseProblem& problem);

}  // namespace jmo
