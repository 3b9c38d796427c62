#include "csrc/ffi/backoff.h"

#include <algorithm>
#include <array>
#include <iterator>

namespace jmo {
namespace {

constexpr uint32_t kFailuresBeforeSkipping = 3;
constexpr uint32_t kFewestSkipped = 16;
constexpr uint32_t kMostDoublings = 8;

}  // namespace

Backoff& Backoff::of(const Work& work) {
  // This is never destroyed, because XLA's threads may still run a handler while the process exits.
  static auto* all = new std::array<Backoff, 64>[std::size(kOps)];
  uint64_t bytes = 0;
  for (const Argument& argument : work.call.arguments) bytes += argument.bytes();
  size_t power = 0;
  while (bytes >>= 1) ++power;
  return all[static_cast<size_t>(work.op)][power];
}

bool Backoff::allows_attempt() {
  std::lock_guard lock(mutex_);
  if (calls_to_skip_ == 0) return true;
  --calls_to_skip_;
  return false;
}

void Backoff::note_failure() {
  std::lock_guard lock(mutex_);
  failures_ = std::min(failures_ + 1, kFailuresBeforeSkipping + kMostDoublings);
  if (failures_ < kFailuresBeforeSkipping) return;
  calls_to_skip_ = kFewestSkipped << (failures_ - kFailuresBeforeSkipping);
}

void Backoff::note_success() {
  std::lock_guard lock(mutex_);
  failures_ = calls_to_skip_ = 0;
}

}  // namespace jmo
