// Declares each family's GPU planner, which turns a problem into launches. The problem must have a
// GPU kernel, and at least one element.
#pragma once

#include "csrc/families/all.h"
#include "csrc/gpu/launch.h"
#include "csrc/gpu/plan/tuning.h"

namespace jmo::gpu {

Plan plan(const SoftmaxProblem& problem, const Tuning& tuning);
Plan plan(const TangentProblem& problem, const Tuning& tuning);
Plan plan(const ReduceProblem& problem, const Tuning& tuning);
Plan plan(const SampleProblem& problem, const Tuning& tuning);
Plan plan(const TopKProblem& problem, const Tuning& tuning);
Plan plan(const FillProblem& problem, const Tuning& tuning);
Plan plan(const AttentionProblem& problem, const Tuning& tuning);
Plan plan(const AttentionGradientProblem& problem, const Tuning& tuning);
Plan plan(const PairwiseProblem& problem, const Tuning& tuning);

}  // namespace jmo::gpu
