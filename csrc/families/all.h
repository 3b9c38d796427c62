#pragma once

#include "csrc/families/attention.h"
#include "csrc/families/fill.h"
#include "csrc/families/pairwise.h"
#include "csrc/families/reduce.h"
#include "csrc/families/sample.h"
#include "csrc/families/softmax.h"
#include "csrc/families/top_k.h"

namespace jmo {

template <typename P>
struct Tag {
  using Problem = P;
};

// Calls visit(Tag<P>()) with each family's problem type P, in the order of Family.
template <typename Visit>
void for_each_family(Visit visit) {
  visit(Tag<SoftmaxProblem>());
  visit(Tag<TangentProblem>());
  visit(Tag<ReduceProblem>());
  visit(Tag<SampleProblem>());
  visit(Tag<TopKProblem>());
  visit(Tag<FillProblem>());
  visit(Tag<AttentionProblem>());
  visit(Tag<AttentionGradientProblem>());
  visit(Tag<PairwiseProblem>());
}

}  // namespace jmo
