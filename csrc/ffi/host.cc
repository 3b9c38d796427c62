#include "csrc/ffi/host.h"

#include <array>
#include <atomic>
#include <cstdio>

#include "csrc/ffi/backoff.h"
#include "csrc/gpu/metal/runtime.h"

namespace jmo {
namespace {

// For each op, the least size that goes to Metal. Each is stored inverted, so that 0 means never.
std::array<std::atomic<uint64_t>, std::size(kOps)> inverted_metal_sizes;

// A handler cannot take the GIL safely, so this is not a Python warning.
void warn_once(const std::exception& failure) {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  std::fprintf(stderr, "jax_metal_ops: warning: using the CPU kernels where Metal fails: %s\n",
               failure.what());
}

void run_on_metal(const Work& work) {
  gpu::metal::run(work.planner(gpu::Maker::kApple), work.buffers());
}

// Returns whether Metal gave the results.
bool attempt_metal(const Work& work) {
  Backoff& backoff = Backoff::of(work);
  if (!backoff.allows_attempt()) return false;
  try {
    run_on_metal(work);
  } catch (const std::exception& failure) {
    backoff.note_failure();
    warn_once(failure);
    return false;
  }
  backoff.note_success();
  return true;
}

// The package emits "auto" only for calls that it has chosen Metal for, but programs exported
// before 0.3.0 hold it for calls of any size.
bool tries_metal(const Work& work) {
  if (work.implementation() != "auto" || !gpu::metal::is_built()) return false;
  const uint64_t least = ~inverted_metal_sizes[static_cast<size_t>(work.op)];
  return work.has_gpu_kernel && work.metal_size() >= least;
}

}  // namespace

void set_metal_size(Op op, uint64_t least) {
  inverted_metal_sizes[static_cast<size_t>(op)] = ~least;
}

void run_on_host(const Work& work, const cpu::ThreadPool& pool) {
  if (work.implementation() == "metal") return run_on_metal(work);
  if (tries_metal(work) && attempt_metal(work)) return;
  cpu::run(work.plan_for_cpu(), work.call, pool);
}

}  // namespace jmo
