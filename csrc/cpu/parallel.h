// A parallel loop on XLA's thread pool.
#pragma once

#include <cstdint>
#include <functional>

#include "csrc/cpu/runtime.h"

namespace jmo::cpu {

// Returns the most tasks, out of `count`, that parallel_for runs at once.
uint64_t concurrency(const ThreadPool& pool, uint64_t count);

// Calls task(0) to task(count - 1) in any order, and returns once all have finished. They run on
// the calling thread, and on whichever of the pool's threads start in time. A task must not throw.
void parallel_for(const ThreadPool& pool, uint64_t count,
                  const std::function<void(uint64_t)>& task);

}  // namespace jmo::cpu
