#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace jmo {

// A fixed set of threads that share one queue, like XLA's thread pool.
class Pool {
 public:
  // A delayed pool starts no task until finish() is called.
  Pool(int64_t threads, bool delayed) : held_(delayed) {
    for (int64_t i = 0; i < threads; ++i) threads_.emplace_back([this] { serve(); });
  }

  ~Pool() { finish(); }

  void schedule(std::function<void()> task) {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(task));
    ++scheduled_;
    changed_.notify_one();
  }

  // Runs the remaining tasks, and returns the number of tasks that were ever scheduled.
  int64_t finish() {
    {
      std::lock_guard lock(mutex_);
      held_ = false;
      closing_ = true;
      changed_.notify_all();
    }
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    return scheduled_;
  }

 private:
  void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return closing_ || (!held_ && !queue_.empty()); });
      if (queue_.empty()) return;
      const std::function<void()> task = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::thread> threads_;
  int64_t scheduled_ = 0;
  bool held_;
  bool closing_ = false;
};

}  // namespace jmo
