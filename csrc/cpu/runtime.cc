#include "csrc/cpu/runtime.h"

#include <atomic>
#include <optional>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "csrc/core/counters.h"
#include "csrc/core/error.h"
#include "csrc/cpu/line_traversal.h"
#include "csrc/cpu/plan.h"
#include "csrc/cpu/processor.h"
#include "csrc/cpu/traversal.h"

namespace jmo::cpu {
namespace {

struct InstructionSet {
  const char* name;
  bool (*available)();
  Kernels (*select_kernels)(const Request&);
  FillKernel (*select_fill)(Op, DType);
  SampleKernel (*select_sample)(DType);
};

bool always() { return true; }

// Best first.
#if defined(__x86_64__)
constexpr InstructionSet kSets[] = {
    {"avx2", has_avx2, avx2::select_kernels, avx2::select_fill, avx2::select_sample},
    {"baseline", always, baseline::select_kernels, baseline::select_fill, baseline::select_sample}};
#elif defined(__aarch64__)
constexpr InstructionSet kSets[] = {
    {"neon", always, neon::select_kernels, neon::select_fill, neon::select_sample}};
#else
constexpr InstructionSet kSets[] = {
    {"baseline", always, baseline::select_kernels, baseline::select_fill, baseline::select_sample}};
#endif

const InstructionSet* find(const std::string& name) {
  for (const InstructionSet& set : kSets) {
    if (set.name == name && set.available()) return &set;
  }
  throw InvalidArgument("this processor has no instruction set named '" + name + "'");
}

std::atomic<const InstructionSet*>& chosen() {
  static std::atomic<const InstructionSet*> set{find(instruction_sets().front())};
  return set;
}

// Only the ops without settings have a plan.
std::optional<Plan> plan_for(const Problem& problem, const InstructionSet& set) {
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
  const InstructionSet& set = *chosen().load();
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
  return strategy(problem, plan_for(problem, *chosen().load()));
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : kSets) {
    if (set.available()) names.emplace_back(set.name);
  }
  return names;
}

void use_instruction_set(const std::string& name) { chosen() = find(name); }

}  // namespace jmo::cpu
