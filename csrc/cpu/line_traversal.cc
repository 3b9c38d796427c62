// Plans and runs fills and sampling on the CPU. Their lines are contiguous, so the threads simply
// take ranges of elements or of rows.
#include <algorithm>
#include <cstring>

#include "csrc/cpu/isa/dispatch.h"
#include "csrc/cpu/offsets.h"
#include "csrc/cpu/parallel.h"
#include "csrc/cpu/planners.h"

namespace jmo::cpu {
namespace {

// These amounts of work repay handing a task to another thread.
constexpr uint64_t kTaskElements = 32 << 10;
// This one is for a fill that only moves bits.
constexpr uint64_t kTaskBytes = 512 << 10;
// Below this length, starting a line costs more than its elements do.
constexpr uint64_t kShortLine = 16;
// Starting a draw takes as long as this many elements.
constexpr uint64_t kRowCost = 64;

// This many tasks are enough to even out the threads' work. With many more, several threads would
// touch each fresh huge page of the output at once, and the system would clear it once for each.
constexpr uint64_t kTasksPerThread = 4;

// Calls visit(begin, end) in parallel, for ranges that cover [0, count). Every range but the last
// is at least `least` long.
template <class Visit>
void parallel_ranges(const ThreadPool& pool, uint64_t count, uint64_t least, Visit visit) {
  const uint64_t tasks = kTasksPerThread * concurrency(pool, count);
  const uint64_t step = ((count - 1) / tasks / least + 1) * least;
  parallel_for(pool, (count - 1) / step + 1,
               [&](uint64_t task) { visit(task * step, std::min(count, (task + 1) * step)); });
}

// Calls visit(line, settings) for each line in [begin, end).
template <class Visit>
void for_each_line(const Problem& problem, uint64_t begin, uint64_t end, Visit visit) {
  const auto* settings = problem.call["settings"].as<const uint32_t>();
  const size_t words = 2 * info(problem.op).fields;
  for_each_offset(problem.geometry.kept, begin, end - begin, [&](size_t i, const Offsets& offsets) {
    visit(begin + i, settings + offsets.line[0] * words);
  });
}

void fill_range(const FillProblem& problem, FillKernel kernel, uint64_t begin, uint64_t end) {
  const uint64_t length = problem.geometry.line_length();
  const uint64_t elements = problem.geometry.elements();
  const size_t bytes = info(problem.output).bytes;
  const auto* input = problem.call["input"].as<const unsigned char>();
  auto* output = problem.call["output"].as<unsigned char>();

  uint64_t offset = begin;
  uint64_t position = begin % problem.period;
  const auto fill_line = [&](uint64_t line, const uint32_t* settings) {
    // Every op's settings start with this field.
    const uint64_t first = settings[0] | uint64_t{settings[1]} << 32;
    for (const uint64_t stop = std::min(end, (line + 1) * length); offset < stop;) {
      const uint64_t index = first + position;
      const uint64_t count = std::min(stop - offset, until_carry(index));
      kernel({settings, index, count, output + offset * bytes,
              input ? input + offset * bytes : nullptr, elements - offset, problem.fused});
      offset += count;
      position += count;
    }
    // A period is a whole number of lines.
    if (position == problem.period) position = 0;
  };
  for_each_line(problem, begin / length, (end - 1) / length + 1, fill_line);
}

// Cuts the output into chunks for the threads, and each chunk into pieces for the kernel.
void traverse_fill(const FillProblem& problem, FillKernel kernel, const ThreadPool& pool) {
  const uint64_t elements = problem.geometry.elements();
  const size_t bytes = info(problem.output).bytes;
  if (problem.byte) {
    auto* output = problem.call["output"].as<unsigned char>();
    return parallel_ranges(pool, elements * bytes, kTaskBytes, [&](uint64_t begin, uint64_t end) {
      std::memset(output + begin, *problem.byte, end - begin);
    });
  }
  const bool moves_bits = info(problem.op).takes == Takes::kAny;
  uint64_t step = moves_bits ? kTaskBytes / bytes : kTaskElements;
  if (problem.geometry.line_length() < kShortLine) step = kTaskElements / 4;
  parallel_ranges(pool, elements, step,
                  [&](uint64_t begin, uint64_t end) { fill_range(problem, kernel, begin, end); });
}

// Shares the rows among the threads. Each row is sampled by one thread.
void traverse_sample(const Problem& problem, SampleKernel kernel, const ThreadPool& pool) {
  const uint64_t length = problem.geometry.line_length();
  const uint64_t pitch = length * info(problem.input).bytes;
  const auto* input = problem.call["input"].as<const unsigned char>();
  auto* values = problem.call["values"].as<float>();
  auto* positions = problem.call["positions"].as<int32_t>();
  const bool has_min_p = problem.op == Op::kSampleWithMinP;
  const auto draw = [&](uint64_t line, const uint32_t* settings) {
    const Drawn drawn = kernel({settings, input + line * pitch, length, has_min_p});
    values[2 * line] = drawn.row_max;
    values[2 * line + 1] = drawn.cutoff;
    positions[line] = drawn.position;
  };
  parallel_ranges(pool, problem.geometry.lines(), kTaskElements / (length + kRowCost) + 1,
                  [&](uint64_t begin, uint64_t end) { for_each_line(problem, begin, end, draw); });
}

}  // namespace

Job plan(const FillProblem& problem) {
  const FillKernel kernel = selectors().select_fill(problem.op, problem.output);
  return {"fill", [&problem, kernel](auto& pool) { traverse_fill(problem, kernel, pool); }};
}

Job plan(const SampleProblem& problem) {
  const SampleKernel kernel = selectors().select_sample(problem.input);
  return {"sample", [&problem, kernel](auto& pool) { traverse_sample(problem, kernel, pool); }};
}

}  // namespace jmo::cpu
