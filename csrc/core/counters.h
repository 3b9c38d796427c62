// Counts events, such as "cuda/streamed", so that tests and reports can tell what really ran.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

namespace jmo {

struct Counters {
  std::mutex mutex;
  std::map<std::string, uint64_t> totals;
};

// This is never destroyed, because XLA's threads may still run a handler while the process exits.
inline Counters& counters = *new Counters;

inline void count(std::string_view implementation, std::string_view event) {
  const std::string key = std::string(implementation).append("/").append(event);
  std::lock_guard lock(counters.mutex);
  ++counters.totals[key];
}

inline std::map<std::string, uint64_t> counts() {
  std::lock_guard lock(counters.mutex);
  return counters.totals;
}

}  // namespace jmo
