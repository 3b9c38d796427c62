#include "csrc/cpu/runtime.h"

#include <optional>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "csrc/core/counters.h"
#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/line_traversal.h"
#include "csrc/cpu/plan.h"
#include "csrc/cpu/traversal.h"

namespace jmo::cpu {
namespace {

// Only the ops without settings have a plan.
std::optional<Plan> plan_for(const Problem& problem, const Selectors& set) {
  if (info(problem.op).fields) return std::nullopt;
  return make_plan(problem, set.select_kernels);
}

const char* strategy(const Problem& problem, const std::optional<Plan>& plan) {
  if (!plan) return info(problem.op).family == Family::kFill ? "fill" : "sample";
  if (problem.geometry.rows) return plan->parts > 1 ? "split_rows" : "rows";
  return plan->parts > 1 ? "split_columns" : "columns";
}

// glibc maps an array this large afresh each time, and faulting in its small pages takes longer
// than most kernels do.
void ask_for_huge_pages([[maybe_unused]] const Buffer& output) {
#if defined(__linux__)
  if (output.bytes < 32 * kMiB) return;
  constexpr uintptr_t kPage = 2 * kMiB;
  const auto start = reinterpret_cast<uintptr_t>(output.data);
  const uintptr_t begin = (start + kPage - 1) / kPage * kPage;
  const uintptr_t end = (start + output.bytes) / kPage * kPage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only a hint
#endif
}

}  // namespace

void run(const Problem& problem, const Buffers& buffers, const ThreadPool& pool) {
  ask_for_huge_pages(buffers[kOutput]);
  const Selectors& set = selectors();
  const std::optional<Plan> plan = plan_for(problem, set);
  count("cpu", strategy(problem, plan));
  if (plan) {
    traverse(problem, buffers, *plan, pool);
  } else if (info(problem.op).family == Family::kFill) {
    traverse_fill(problem, buffers, set.select_fill(problem.op, problem.output), pool);
  } else {
    traverse_sample(problem, buffers, set.select_sample(problem.input), pool);
  }
}

std::string strategy_for(const Problem& problem) {
  return strategy(problem, plan_for(problem, selectors()));
}

}  // namespace jmo::cpu
