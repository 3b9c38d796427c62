#pragma once

#include <functional>
#include <string>

#include "csrc/core/problem.h"

namespace jmo::cpu {

// XLA's thread pool, without XLA's headers. A scheduled task may start late, or only after the call
// that scheduled it has returned.
struct ThreadPool {
  int64_t threads = 0;
  std::function<void(std::function<void()>)> schedule;
};

// Runs a checked problem that has at least one element.
void run(const Problem& problem, const Buffers& buffers, const ThreadPool& pool);

// The name of the strategy that run() would take.
std::string strategy_for(const Problem& problem);

}  // namespace jmo::cpu
