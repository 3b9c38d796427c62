#pragma once

#include <functional>

#include "csrc/core/call.h"

namespace jmo::cpu {

// XLA's thread pool, without XLA's headers. A scheduled task may start late, or only after the call
// that scheduled it has returned.
struct ThreadPool {
  int64_t threads = 0;
  std::function<void(std::function<void()>)> schedule;
};

// What a family's planner gives. It refers to the problem.
struct Job {
  const char* strategy;
  std::function<void(const ThreadPool&)> run;
};

void run(const Job& job, const Call& call, const ThreadPool& pool);

}  // namespace jmo::cpu
