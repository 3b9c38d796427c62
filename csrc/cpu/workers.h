// Runs tasks that need scratch memory, and gives each worker its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "csrc/cpu/kernels.h"
#include "csrc/cpu/parallel.h"

namespace jmo::cpu {

// Equal stretches of memory, each of which starts on a cache line. They are not cleared.
class Slots {
 public:
  Slots(uint64_t count, size_t bytes)
      : bytes_(bytes + -bytes % kCacheLine), memory_(new char[count * bytes_ + kCacheLine]) {}

  float* operator[](uint64_t slot) const {
    const size_t slack = -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine;
    return reinterpret_cast<float*>(memory_.get() + slack + slot * bytes_);
  }

 private:
  size_t bytes_;
  std::unique_ptr<char[]> memory_;
};

// Calls visit(task, worker) for each task. The tasks are handed out in order, and no two that run
// at once have the same worker.
template <class Visit>
void share_tasks(const ThreadPool& pool, uint64_t workers, uint64_t tasks, Visit visit) {
  constexpr uint64_t kRunsPerWorker = 64;
  // A worker takes a run of tasks, because neighbouring tasks share cache lines.
  const uint64_t run = tasks / (workers * kRunsPerWorker) + 1;
  std::atomic<uint64_t> next{0};
  parallel_for(pool, std::min(workers, tasks), [&](uint64_t worker) {
    for (uint64_t first; (first = next.fetch_add(run)) < tasks;) {
      for (uint64_t task = first; task < std::min(first + run, tasks); ++task) visit(task, worker);
    }
  });
}

}  // namespace jmo::cpu
