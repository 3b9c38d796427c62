// Plans and runs top-k on the CPU. Threads take whole rows, or parts of a row if the rows are few
// and long.
#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/planners.h"
#include "csrc/cpu/workers.h"

namespace jmo::cpu {
namespace {

// The next four constants count elements.

// This many repay handing a task to another thread.
constexpr uint64_t kTask = 64 << 10;
// Starting a row, and each result, takes as long as this many.
constexpr uint64_t kResultCost = 64;
// A part has at least this many, and at least kPartPerResult for each of the k results.
constexpr uint64_t kShortestPart = 256 << 10;
constexpr uint64_t kPartPerResult = 1024;

constexpr uint64_t kEnoughTasks = 16;

// Returns the selection of up to `count` rows, from the row `first` on.
Selection rows_of(Selection all, uint64_t first, uint64_t count) {
  const size_t bytes = info(all.dtype).bytes;
  all.input = static_cast<const char*>(all.input) + first * all.length * bytes;
  all.values = static_cast<char*>(all.values) + first * all.k * bytes;
  all.positions += first * all.k;
  all.rows = std::min(count, all.rows - first);
  return all;
}

// Runs the kernel on the selections task(0) to task(count - 1), which are cut from `all`.
template <class Task>
void run_tasks(const Selection& all, const ThreadPool& pool, uint64_t count, Task task) {
  const auto kernel = selectors().top_k;
  const uint64_t workers = concurrency(pool, count);
  const Slots scratch(workers, Selection::room(all.k) * (2 * info(all.dtype).bytes + 4));
  share_tasks(pool, workers, count, [&](uint64_t index, uint64_t worker) {
    Selection own = task(index);
    own.scratch = scratch[worker];
    kernel(own);
  });
}

void select_whole(const Selection& all, const ThreadPool& pool) {
  const uint64_t rows = kTask / (all.length + kResultCost * (all.k + 1)) + 1;
  run_tasks(all, pool, (all.rows - 1) / rows + 1,
            [&](uint64_t task) { return rows_of(all, task * rows, rows); });
}

// Selects from each part of a row, and then from the parts' results. Equal entries keep their order
// throughout.
void select_in_parts(const Selection& all, const ThreadPool& pool, uint64_t parts) {
  const size_t bytes = info(all.dtype).bytes, step = all.length / parts;
  std::vector<char> values(all.rows * parts * all.k * bytes);
  std::vector<int32_t> positions(all.rows * parts * all.k);
  run_tasks(all, pool, all.rows * parts, [&](uint64_t task) {
    const uint64_t start = task % parts * step;
    Selection part = rows_of(all, task / parts, 1);
    part.input = static_cast<const char*>(part.input) + start * bytes;
    part.length = task % parts + 1 < parts ? step : all.length - start;
    part.values = values.data() + task * all.k * bytes;
    part.positions = positions.data() + task * all.k;
    return part;
  });

  Selection finalists = all;
  finalists.input = values.data();
  finalists.length = parts * all.k;
  select_whole(finalists, pool);
  for (uint64_t i = 0; i < all.rows * all.k; ++i) {
    const uint64_t finalist = all.positions[i];
    all.positions[i] = finalist / all.k * step + positions[i / all.k * finalists.length + finalist];
  }
}

}  // namespace

Job plan(const TopKProblem& problem) {
  const Call& call = problem.call;
  const Selection all = {problem.input,
                         call["input"].data,
                         problem.geometry.lines(),
                         problem.geometry.line_length(),
                         problem.k,
                         call["values"].data,
                         call["positions"].as<int32_t>(),
                         nullptr};
  const uint64_t parts = std::min(kEnoughTasks / all.rows,
                                  all.length / std::max(kShortestPart, kPartPerResult * problem.k));
  if (parts < 2) return {"top_k", [all](auto& pool) { select_whole(all, pool); }};
  return {"split_top_k", [all, parts](auto& pool) { select_in_parts(all, pool, parts); }};
}

}  // namespace jmo::cpu
