// What the plans of both passes share.
#pragma once

#include <algorithm>

#include "csrc/cpu/attention/tasks.h"
#include "csrc/cpu/workers.h"
#include "csrc/families/attention.h"

namespace jmo::cpu {

// Where a cut changes the order of a sum it cannot follow the pool, so it aims at this many tasks.
inline constexpr uint64_t kEnoughTasks = 64;

Elements elements_of(const Argument& argument);

// All but `most_rows`, which is the plan's to choose.
Attention attention_of(const AttentionProblem& problem);

// Reads the operands that have a value for each batch entry.
class Entries {
 public:
  explicit Entries(const AttentionProblem& problem);

  Entry operator[](uint64_t index) const;

  // How many threads the live keys are worth, for a pass of so many products.
  uint64_t threads(const ThreadPool& pool, int products) const;

 private:
  const AttentionProblem& problem_;
  const float* scales_;
  const int32_t *query_lengths_, *key_lengths_, *offsets_;
};

}  // namespace jmo::cpu
