// Declares each family's CPU planner, which turns a problem into a job. The problem must have at
// least one element.
#pragma once

#include "csrc/cpu/runtime.h"
#include "csrc/families/all.h"

namespace jmo::cpu {

// These three are defined in traversal.cc.
Job plan(const SoftmaxProblem& problem);
Job plan(const TangentProblem& problem);
Job plan(const ReduceProblem& problem);

// These two are defined in line_traversal.cc.
Job plan(const SampleProblem& problem);
Job plan(const FillProblem& problem);

// This one is defined in top_k/plan.cc.
Job plan(const TopKProblem& problem);

// These two are defined in attention/plan.cc and attention/gradient_plan.cc.
Job plan(const AttentionProblem& problem);
Job plan(const AttentionGradientProblem& problem);

// This one is defined in pairwise/plan.cc.
Job plan(const PairwiseProblem& problem);

}  // namespace jmo::cpu
