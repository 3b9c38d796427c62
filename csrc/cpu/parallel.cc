// Implements parallel_for. The caller takes tasks too, and waits only for tasks that have started,
// so a busy pool cannot deadlock it.
#include "csrc/cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace jmo::cpu {
namespace {

// The caller spins for about the length of a task before it sleeps. Going to sleep and waking up
// would cost as much again.
constexpr std::chrono::microseconds kSpin{100};

// The state of one loop, which the caller shares with the pool's threads. Those may arrive after
// the caller has returned. They then find no index to claim, and so never dereference `task_`.
class Loop {
 public:
  Loop(uint64_t count, const std::function<void(uint64_t)>& task) : count_(count), task_(&task) {
    std::fegetenv(&environment_);
  }

  void work() noexcept {
    uint64_t finished = 0;
    for (uint64_t index; (index = next_.fetch_add(1)) < count_; ++finished) (*task_)(index);
    if (finished > 0 && finished_.fetch_add(finished) + finished == count_) {
      std::lock_guard lock(mutex_);
      all_finished_.notify_one();
    }
  }

  // A pool thread works in the caller's floating-point environment, so that the treatment of
  // subnormals, and with it the result, does not depend on the thread.
  void help() noexcept {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    work();
    std::fesetenv(&own);
  }

  void wait() {
    const auto done = [this] { return finished_ == count_; };
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    while (!done() && std::chrono::steady_clock::now() < deadline) continue;
    if (done()) return;
    std::unique_lock lock(mutex_);
    all_finished_.wait(lock, done);
  }

 private:
  const uint64_t count_;
  const std::function<void(uint64_t)>* const task_;
  std::fenv_t environment_;
  std::atomic<uint64_t> next_{0};
  std::atomic<uint64_t> finished_{0};
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

}  // namespace

uint64_t concurrency(const ThreadPool& pool, uint64_t count) {
  return std::min<uint64_t>(count, std::max<int64_t>(pool.threads, 1));
}

void parallel_for(const ThreadPool& pool, uint64_t count,
                  const std::function<void(uint64_t)>& task) {
  const uint64_t threads = concurrency(pool, count);
  if (threads <= 1) {
    for (uint64_t index = 0; index < count; ++index) task(index);
    return;
  }
  const auto loop = std::make_shared<Loop>(count, task);
  std::exception_ptr failure;
  try {
    for (uint64_t i = 1; i < threads; ++i) pool.schedule([loop] { loop->help(); });
  } catch (...) {
    // The exception must wait, because the threads at work still need the caller's frame.
    failure = std::current_exception();
  }
  loop->work();
  loop->wait();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace jmo::cpu
