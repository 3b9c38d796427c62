// The CPU runtime, which runs a planned job on XLA's thread pool.
#pragma once

#include <functional>

#include "csrc/core/call.h"

namespace jmo::cpu {

// Stands for XLA's thread pool, so that this folder needs none of XLA's headers. A scheduled task
// may start late, even after the call that scheduled it has returned.
struct ThreadPool {
  int64_t threads = 0;
  std::function<void(std::function<void()>)> schedule;
};

// A job is what a family's planner returns. It refers to the problem, which must outlive it.
struct Job {
  const char* strategy;
  std::function<void(const ThreadPool&)> run;
};

void run(const Job& job, const Call& call, const ThreadPool& pool);

}  // namespace jmo::cpu
