// Keeps the default from paying for a Metal attempt on every call, where Metal keeps failing.
#pragma once

#include <cstdint>
#include <mutex>

#include "csrc/ffi/work.h"

namespace jmo {

// Counts the recent failures of calls that are alike. Any thread may use it.
class Backoff {
 public:
  // Calls are alike if they have one op, and their arrays' total bytes have the same leading power
  // of two. So an op or a size that Metal cannot take does not keep the others from it.
  static Backoff& of(const Work& work);

  // Returns false if this call is one of those that skip Metal.
  bool allows_attempt();

  // After a few failures in a row, each further one doubles the calls that skip Metal, up to a
  // limit. The attempts that remain let Metal come back once the cause has passed.
  void note_failure();
  void note_success();

 private:
  std::mutex mutex_;
  uint32_t failures_ = 0;
  uint32_t calls_to_skip_ = 0;
};

}  // namespace jmo
