// Each family's planner: from a problem that has at least one element, to a job.
#pragma once

#include "csrc/cpu/runtime.h"
#include "csrc/families/all.h"

namespace jmo::cpu {

// In traversal.cc.
Job plan(const SoftmaxProblem& problem);
Job plan(const TangentProblem& problem);
Job plan(const ReduceProblem& problem);

// In line_traversal.cc.
Job plan(const SampleProblem& problem);
Job plan(const FillProblem& problem);

// In top_k/plan.cc.
Job plan(const TopKProblem& problem);

// In attention/plan.cc and attention/gradient_plan.cc.
Job plan(const AttentionProblem& problem);
Job plan(const AttentionGradientProblem& problem);

}  // namespace jmo::cpu
