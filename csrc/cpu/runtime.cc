// Prepares a call's results in memory, counts its strategy, and runs its job.
#include "csrc/cpu/runtime.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "csrc/core/counters.h"

namespace jmo::cpu {
namespace {

// glibc maps fresh memory for every array this large, and faulting in its small pages takes longer
// than most kernels do.
void ask_for_huge_pages([[maybe_unused]] const Argument& output) {
#if defined(__linux__)
  if (output.bytes() < 32 << 20) return;
  constexpr uintptr_t kPage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(output.data);
  const uintptr_t begin = (start + kPage - 1) / kPage * kPage;
  const uintptr_t end = (start + output.bytes()) / kPage * kPage;
  // This is only a hint, so its failure is ignored.
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

void run(const Job& job, const Call& call, const ThreadPool& pool) {
  for (const Argument& argument : call.arguments) {
    if (argument && is_result(argument.declared->role)) ask_for_huge_pages(argument);
  }
  count("cpu", job.strategy);
  job.run(pool);
}

}  // namespace jmo::cpu
