// The code that the plans of attention's forward and backward passes share.
#pragma once

#include <algorithm>

#include "csrc/cpu/attention/tasks.h"
#include "csrc/cpu/workers.h"
#include "csrc/families/attention.h"

namespace jmo::cpu {

// A cut that changes the order of a sum must not depend on the size of the thread pool, so such a
// cut aims at this many tasks.
inline constexpr uint64_t kEnoughTasks = 64;

Elements elements_of(const Argument& argument);

// Describes a call for the kernels, without its functions. The plan must still choose `most_rows`.
Attention attention_of(const AttentionProblem& problem);

// Reads the operands that have one value for each batch entry.
class Entries {
 public:
  explicit Entries(const AttentionProblem& problem);

  Entry operator[](uint64_t index) const;

  // Returns how many threads the live keys are worth, in a pass that takes `products` matrix
  // products.
  uint64_t threads(const ThreadPool& pool, int products) const;

 private:
  const AttentionProblem& problem_;
  const float* scales_;
  const int32_t *query_lengths_, *key_lengths_, *offsets_;
  const float* sinks_;
  const uint32_t *dropout_, *dropout_starts_;
  const Fields query_fields_, key_fields_, tables_;
};

}  // namespace jmo::cpu
