// Prepares attention's score and mask functions for the CPU kernels.
#pragma once

#include "csrc/cpu/attention/planning.h"
#include "csrc/cpu/formula/schedule.h"

namespace jmo::cpu {

// Owns the functions' code, and the spans of the mask function. It finds those in a pass of its
// own, which all the heads can share. A row whose keys have no holes then never needs that function
// again.
class FunctionPlan {
 public:
  FunctionPlan(const AttentionProblem& problem, const AttentionKernels& kernels,
               const ThreadPool& pool);

  // Describes the call, with its functions.
  Attention call() const;

 private:
  void find_spans(const AttentionKernels& kernels, const ThreadPool& pool);

  const AttentionProblem& problem_;
  const Code score_, mask_;
  const int span_heads_;
  std::unique_ptr<Span[]> spans_;
};

}  // namespace jmo::cpu
