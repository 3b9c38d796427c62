// The plan for a softmax or a reduction on the CPU. It cuts the problem into groups of lines, parts
// of lines, and tiles. The cuts decide the order of the arithmetic, so they depend on the problem
// alone, and never on the number of threads.
#pragma once

#include "csrc/families/problem.h"
#include "csrc/cpu/kernels.h"

namespace jmo::cpu {

// These constants size the arrays that a task keeps on its stack.

// The states of a group take at most this much.
inline constexpr size_t kStateBytes = 20 << 10;
// A copied tile takes at most this much.
inline constexpr size_t kStageBytes = 16 << 10;
// A group of rows has at most this many, unless they are short.
inline constexpr size_t kMaxRows = 64;
// A rearranged tile has at most this many lines, and this many steps.
inline constexpr size_t kMaxGathered = 256;

// Down a column, a single lane takes every step, so the spans are shorter than along a row.
inline constexpr uint64_t kColumnSpan = kSpan / 4;

// The ways in which elements can get into a tile.
enum class Access {
  kStrided,     // The elements already form a tile, though they may need widening.
  kTransposed,  // Short contiguous rows are transposed into columns.
  kUnzipped,    // A few adjacent columns are transposed into rows.
  kGathered,    // No dimension is long enough for vectors, so elements are copied one by one.
};

// The arrays of a traversal in tiles, besides its input. A family leaves out those that it lacks.
struct Arrays {
  static inline const Argument& kNone = *new Argument;

  const Argument& mask;
  const Argument& output;  // For a reduction, this holds the values.
  const Argument& positions = kNone;
  const Argument& scale = kNone;    // This is the first operand that has an entry for each line.
  const Argument& lengths = kNone;  // This is the second such operand.
  const Argument& tangent = kNone;
};

// A group is a run of lines that go through the kernels together.
struct Group {
  uint64_t first;
  size_t lines;
};

// A part is the positions [begin, end) of a group's lines.
struct Part {
  uint64_t begin;
  uint64_t end;
};

struct Plan {
  Kernels kernels;
  Transpose transpose_words;
  Access access;
  // The lines are rows in the tiles, which may differ from how they lie in the array.
  bool rows;
  // The rows are reduced by simd/short_rows.h, which gives each of them one lane of a state.
  bool short_rows;
  // The tiles have a mask.
  bool masked;
  // Tables of offsets say where the tiles' elements, or their mask, lie.
  bool tabled;
  // The function kernels.in_cache does all the work.
  bool in_cache;

  uint64_t unit;           // The cuts fall on multiples of this many lanes, or of a batch of them.
  uint64_t scratch_bytes;  // The call may allocate this much.
  uint64_t line_length;
  uint64_t tile_steps;  // A tile has at most this many steps.

  uint64_t run_lines;  // No group crosses a multiple of this many lines.
  uint64_t group_lines;
  uint64_t groups_per_run;
  uint64_t groups;
  uint64_t groups_per_task;  // This applies only if the lines are not split.

  uint64_t part_steps;
  uint64_t parts;

  uint64_t row_batch() const { return kBatch * unit; }
  Group group(uint64_t index) const;
  Part part(uint64_t index) const;

  // Returns how many states it takes to give each of `lines` lines a lane.
  size_t states(size_t lines) const;

  // Returns how much scratch kernels.in_cache could use.
  uint64_t stash_bytes() const;
};

Plan make_plan(const Problem& problem, const Arrays& arrays, const Selectors& selectors);

}  // namespace jmo::cpu
