#include "csrc/cpu/line_traversal.h"

#include <algorithm>
#include <cstring>

#include "csrc/cpu/offsets.h"
#include "csrc/cpu/parallel.h"

namespace jmo::cpu {
namespace {

// Work that repays handing it to another thread.
constexpr uint64_t kTaskElements = 32 << 10;
constexpr uint64_t kTaskBytes = 512 << 10;  // for a fill that only moves bits
constexpr uint64_t kShortLine = 16;  // under this, starting a line costs more than its elements
constexpr uint64_t kRowCost = 64;    // starting a draw takes as long as this many elements

// Enough to even out the threads' work. With many more, threads would meet on each fresh huge page
// of the output, and the system would clear it once for each.
constexpr uint64_t kTasksPerThread = 4;

// Calls visit(begin, end) for ranges that cover `count`. All but the last have at least `least`.
template <class Visit>
void parallel_ranges(const ThreadPool& pool, uint64_t count, uint64_t least, Visit visit) {
  const uint64_t tasks = kTasksPerThread * concurrency(pool, count);
  const uint64_t step = ((count - 1) / tasks / least + 1) * least;
  parallel_for(pool, (count - 1) / step + 1,
               [&](uint64_t task) { visit(task * step, std::min(count, (task + 1) * step)); });
}

// Calls visit(line, settings) for the lines in [begin, end).
template <class Visit>
void for_each_line(const Problem& problem, const Buffers& buffers, uint64_t begin, uint64_t end,
                   Visit visit) {
  const auto* settings = static_cast<const uint32_t*>(buffers[kSettings].data);
  const size_t words = 2 * info(problem.op).fields;
  for_each_offset(problem.geometry.kept, begin, end - begin, [&](size_t i, const Offsets& offsets) {
    visit(begin + i, settings + offsets.settings * words);
  });
}

void fill_range(const Problem& problem, const Buffers& buffers, FillKernel kernel, uint64_t begin,
                uint64_t end) {
  const uint64_t length = problem.geometry.line_length();
  const uint64_t elements = problem.geometry.elements();
  const size_t bytes = info(problem.output).bytes;
  const auto* input = static_cast<const unsigned char*>(buffers[kInput].data);
  auto* output = static_cast<unsigned char*>(buffers[kOutput].data);

  uint64_t offset = begin;
  uint64_t position = begin % problem.period;
  const auto fill_line = [&](uint64_t line, const uint32_t* settings) {
    const uint64_t first = settings[0] | uint64_t{settings[1]} << 32;  // every op's first field
    for (const uint64_t stop = std::min(end, (line + 1) * length); offset < stop;) {
      const uint64_t index = first + position;
      const uint64_t count = std::min(stop - offset, until_carry(index));
      kernel({settings, index, count, output + offset * bytes,
              input ? input + offset * bytes : nullptr, elements - offset, problem.fused});
      offset += count;
      position += count;
    }
    if (position == problem.period) position = 0;  // a period is a whole number of lines
  };
  for_each_line(problem, buffers, begin / length, (end - 1) / length + 1, fill_line);
}

}  // namespace

void traverse_fill(const Problem& problem, const Buffers& buffers, FillKernel kernel,
                   const ThreadPool& pool) {
  const uint64_t elements = problem.geometry.elements();
  const size_t bytes = info(problem.output).bytes;
  if (problem.byte) {
    auto* output = static_cast<unsigned char*>(buffers[kOutput].data);
    return parallel_ranges(pool, elements * bytes, kTaskBytes, [&](uint64_t begin, uint64_t end) {
      std::memset(output + begin, *problem.byte, end - begin);
    });
  }
  const bool moves_bits = problem.op == Op::kFull || problem.op == Op::kSparsify;
  uint64_t step = moves_bits ? kTaskBytes / bytes : kTaskElements;
  if (problem.geometry.line_length() < kShortLine) step = kTaskElements / 4;
  parallel_ranges(pool, elements, step, [&](uint64_t begin, uint64_t end) {
    fill_range(problem, buffers, kernel, begin, end);
  });
}

void traverse_sample(const Problem& problem, const Buffers& buffers, SampleKernel kernel,
                     const ThreadPool& pool) {
  const uint64_t length = problem.geometry.line_length();
  const uint64_t pitch = length * info(problem.input).bytes;
  const auto* input = static_cast<const unsigned char*>(buffers[kInput].data);
  auto* values = static_cast<float*>(buffers[kOutput].data);
  auto* positions = static_cast<int32_t*>(buffers[kIndex].data);
  const auto draw = [&](uint64_t line, const uint32_t* settings) {
    const Drawn drawn = kernel({settings, input + line * pitch, length});
    values[2 * line] = drawn.peak;
    values[2 * line + 1] = drawn.cutoff;
    positions[line] = drawn.position;
  };
  parallel_ranges(
      pool, problem.geometry.lines(), kTaskElements / (length + kRowCost) + 1,
      [&](uint64_t begin, uint64_t end) { for_each_line(problem, buffers, begin, end, draw); });
}

}  // namespace jmo::cpu
